"""A folder or a data set on the hub, as the files that hold its rows.

Our own readers read CSV and JSON wherever they lie. Those of `datasets` guess types, and would turn 007 into 7.
"""

from dataclasses import replace
from pathlib import Path

from truetune.data.read.columnar import is_saved
from truetune.data.read.formats import file_digest
from truetune.data.read.layout import may_be_a_topic, splits_of
from truetune.data.read.listing import Listing, fetched, listing
from truetune.data.read.slices import is_sliced, named_splits
from truetune.data.read.sources import DataFile, format_inside, format_of
from truetune.data.read.survey import Survey, card_keys, holds_rows, survey
from truetune.errors import BadInput, join_names


def as_files(origin: DataFile) -> list[DataFile]:
    """A whole split of a folder gives an origin for each file. Any other data set is one, with its files as parts."""
    if origin.format != "dataset" or is_saved(origin):
        return [origin]
    if Path(origin.path).is_dir():
        return _of_folder(origin)
    listed = listing(origin)
    if listed.has_options or not (origin.stated_format or listed.reader in ("csv", "json")):
        return [origin]
    return [_in_parts(_as_listed(origin, listed), listed.files, named_splits(origin, listed.files, is_local=False))]


def _of_folder(origin: DataFile) -> list[DataFile]:
    folder, found = Path(origin.path), survey(origin)
    if found.is_image_folder:
        return [origin]
    has_card = bool(origin.subset) or "configs" in card_keys(folder)
    if has_card or not found.formats:
        listed = _listing(origin, found)
        origin, splits = _as_listed(origin, listed), _within(folder, listed)
        if listed.has_options or not (has_card or listed.reader in ("csv", "json")):
            return [origin]
        if not has_card:  # the rows are in archives
            return [_in_parts(origin, listed.files, named_splits(origin, splits, is_local=True))]
    else:
        splits = splits_of(list(found.formats), found.documents)
        _require_plain_layout(origin, splits, found)
    names = named_splits(origin, splits, is_local=True)
    chosen = [file for name in names for file in splits[name]]
    if not all(origin.stated_format or format_inside(file) for file in chosen):
        return [origin]
    if not origin.subset:
        for file in sorted(found.formats.keys() - {file for files in splits.values() for file in files}):
            found.leave_out(file, "they belong to no split")
        if not (has_card or origin.split) and origin.purpose == "train" and any(map(may_be_a_topic, found.formats)):
            for file in sorted(found.formats.keys() - set(chosen)):
                found.leave_out(file, "their names say another split")
        origin = replace(origin, notes=(*origin.notes, *found.notes(origin.path)))

    is_packed = any(format_inside(file) and not format_of(file) for file in chosen)
    if not is_sliced(origin) and not is_packed:
        first, *others = (_file(origin, file) for file in chosen)
        return [first, *(replace(file, notes=()) for file in others)]
    is_listed = has_card or _datasets_agrees(origin, {name: splits[name] for name in names})
    has_no_types_to_guess = all(format_inside(file) in ("parquet", "arrow") or ".txt" in file for file in chosen)
    if is_listed and has_no_types_to_guess and not origin.stated_format:
        return [origin]
    paths = {name: [str(folder / file) for file in splits[name]] for name in names}
    return [_in_parts(replace(origin, is_listed=is_listed), paths, names)]


def _file(origin: DataFile, file: str) -> DataFile:
    kind = origin.stated_format or str(format_of(file))
    return replace(origin, path=str(Path(origin.path, file)), format=kind, subset=None, split=None)


def _in_parts(origin: DataFile, files: dict[str, list[str]], splits: list[str]) -> DataFile:
    parts = [part for split in splits for file in files[split] for part in fetched(origin, split, file)]
    return replace(origin, parts=tuple(part._replace(digest=file_digest(part.path).hex()) for part in parts))


def _as_listed(origin: DataFile, listed: Listing) -> DataFile:
    return replace(origin, encoding=origin.encoding or listed.encoding, rows_key=listed.rows_key, is_listed=True)


def _listing(origin: DataFile, found: Survey) -> Listing:
    try:
        return listing(origin)
    except BadInput:
        if found.formats:
            raise
        lines = [f"data.{origin.purpose}: {origin.path} holds no file that can be read.", *found.notes(origin.path)]
        raise BadInput("\n".join(lines)) from None


def _datasets_agrees(origin: DataFile, splits: dict[str, list[str]]) -> bool:
    try:
        listed = _within(Path(origin.path), listing(origin))
    except BadInput:
        return False
    return all(listed.get(name) == files for name, files in splits.items())


def _require_plain_layout(origin: DataFile, splits: dict[str, list[str]], found: Survey) -> None:
    """Beside test.jsonl the other files may be the training data, and among many topics train.jsonl may be one."""
    named = [file for files in splits.values() for file in files]
    others = sorted(found.formats.keys() - set(named))
    if origin.split:
        return
    has_the_split = "train" in splits or origin.purpose in splits
    if has_the_split and len(splits) == 1 and set(named).isdisjoint(found.documents):
        # Beside rows, notes and statistics are no data.
        others = [file for file in others if holds_rows(origin, file, found.formats[file])]
    if others and (not has_the_split or (len(splits) == 1 and len(others) > len(named))):
        raise BadInput(
            f"data.{origin.purpose}: it is not clear which files of {origin.path} to read. The name of "
            f"{join_names(named)} says a split, and that of {join_names(others)} does not. Name the files in a list or "
            "with a glob."
        )


def _within(folder: Path, listed: Listing) -> dict[str, list[str]]:
    """The listed files as paths within the folder."""

    def relative(file: Path) -> str:
        homes = [home for home in (folder.resolve(), folder.absolute()) if file.is_relative_to(home)]
        return (file.relative_to(homes[0]) if homes else file).as_posix()

    return {split: [relative(Path(file)) for file in files] for split, files in listed.files.items()}
