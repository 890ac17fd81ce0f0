"""A folder of text files as a data set. `datasets` says which files form the split, and our own readers read them:
its readers guess types, and would turn 007 into 7."""

from dataclasses import replace
from pathlib import Path

from truetune.data.read.columnar import choose_split, is_saved
from truetune.data.read.sources import TEXT_FORMATS, Origin, format_of
from truetune.errors import BadInput, brief, some


def as_files(origin: Origin) -> list[Origin]:
    """The origin itself, unless it is such a folder and names a whole split."""
    folder = Path(origin.path)
    is_whole = origin.shuffle_seed is None and not set(origin.split or "") & set("[+")
    if origin.format != "dataset" or not folder.is_dir() or is_saved(origin) or not is_whole:
        return [origin]
    import datasets

    try:
        splits = datasets.load_dataset_builder(origin.path, origin.subset).config.data_files
    except Exception as error:
        raise BadInput(f"data.{origin.purpose}: {origin.path} cannot be loaded: {brief(error)}") from None
    home = folder.resolve()
    names = {split: [_within(Path(file), folder) for file in files] for split, files in splits.items()}
    chosen = names[choose_split(origin, names)]
    if not all(format_of(name) in (*TEXT_FORMATS, "parquet", "arrow") for name in chosen):
        return [origin]
    found = [replace(origin, path=name, format=str(format_of(name)), subset=None, split=None) for name in chosen]
    known = {name for files in names.values() for name in files}
    present = (_within(path, folder) for path in sorted(home.rglob("*")) if format_of(path.name))
    others = [name for name in present if name not in known and Path(name).name != "README.md" and "/." not in name]
    if others and not origin.subset:
        found[0] = replace(found[0], note=f"{origin.path}: not read, as they belong to no split: {some(others)}.")
    return found


def _within(file: Path, folder: Path) -> str:
    """As the user spelt the folder."""
    homes = [home for home in (folder.resolve(), folder.absolute()) if file.is_relative_to(home)]
    return str(folder / file.relative_to(homes[0]) if homes else file)
