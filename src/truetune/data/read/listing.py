"""The files that `datasets` finds for each split of a data set, on the hub or in a folder."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import DatasetCard, constants

from truetune.data.read.columnar import cannot_load, own_cache
from truetune.data.read.sources import DataFile, Part, format_inside, format_of
from truetune.errors import BadInput

# What a card may say about CSV files that our reader finds out by itself, or obeys.
_UNDERSTOOD = ("name", "version", "data_dir", "data_files", "description", "features", "sep", "delimiter", "encoding")


class Listing(NamedTuple):
    files: dict[str, list[str]]  # paths or addresses, by split
    reader: str  # the one that `datasets` would use, such as csv, json or parquet
    encoding: str | None = None
    rows_key: str | None = None
    has_options: bool = False  # the card says how to parse its CSV files, in terms that only pandas knows


def listing(origin: DataFile) -> Listing:
    import datasets

    try:
        builder = datasets.load_dataset_builder(origin.path, origin.subset, cache_dir=own_cache(origin))
    except Exception as error:
        raise cannot_load(origin, error) from None
    if builder.config.data_files:
        return _of(builder)
    if builder.info.builder_name in ("csv", "json"):
        return _offline(origin, builder)
    return Listing({}, builder.info.builder_name)


def fetched(origin: DataFile, split: str, file: str) -> list[Part]:
    """The file on this machine, downloaded and unpacked. An archive gives all the files in it."""
    import datasets

    manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(cache_dir=own_cache(origin)))
    try:
        path = manager.download(file) if "://" in file else file
        path = path if format_of(file) or not _is_packed(file) else manager.extract(path)
    except Exception as error:
        raise cannot_load(origin, error) from None
    paths = {own: own for own in manager.iter_files(path)} if Path(path).is_dir() else {str(path): file}
    return [
        Part(split, own, origin.stated_format or format_inside(name) or "jsonl", Path(name).name)
        for own, name in paths.items()
    ]


def _is_packed(file: str) -> bool:
    return bool(format_inside(file)) or file.lower().endswith(".zip")


def _of(builder: Any) -> Listing:
    config, reader = builder.config, builder.info.builder_name
    usual = type(config)()
    options = [field.name for field in dataclasses.fields(config) if field.name not in _UNDERSTOOD]
    encoding = getattr(config, "encoding", None)
    return Listing(
        {str(split): [str(file) for file in files] for split, files in config.data_files.items()},
        reader,
        encoding if encoding != "utf-8" else None,
        getattr(config, "field", None),
        reader == "csv" and any(getattr(config, name) != getattr(usual, name) for name in options),
    )


def _offline(origin: DataFile, cached: Any) -> Listing:
    """Without the hub, `datasets` offers only its converted copy. The files as written are in the hub's own cache."""
    import datasets

    snapshot = Path(constants.HF_HUB_CACHE, f"datasets--{origin.path.replace('/', '--')}", "snapshots", cached.hash)
    try:
        # The other subsets were never downloaded, so `datasets` must not look for their files.
        card = DatasetCard.load(snapshot / "README.md").data.to_dict() if (snapshot / "README.md").exists() else {}
        (config,) = [own for own in card.get("configs", ()) if own["config_name"] == cached.config.name] or [{}]
        places = {key: config[key] for key in ("data_files", "data_dir") if key in config}
        builder = datasets.load_dataset_builder(str(snapshot), config.get("config_name"), **places)
        found = _of(builder)
        size = sum(Path(file).stat().st_size for files in found.files.values() for file in files)
        if size >= (cached.info.download_size or 0):
            return found
    except (OSError, ValueError):
        pass
    raise BadInput(
        f"data.{origin.purpose}: the hub cannot be reached, and its cache lacks files of {origin.path}. "
        f"Where it can, run `hf download --repo-type dataset {origin.path} --revision {cached.hash}`."
    )
