"""List and download the files that `datasets` finds for each split of a data set, on the hub or in a folder."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import DatasetCard, constants

from truetune.data.read.columnar import cannot_load, private_cache_dir
from truetune.data.read.sources import DataFile, Part, format_inside, format_of
from truetune.errors import BadInput

# The CSV options of a data set card that truetune's reader obeys, or detects by itself.
_UNDERSTOOD = ("name", "version", "data_dir", "data_files", "description", "features", "sep", "delimiter", "encoding")


class Listing(NamedTuple):
    """The files of a data set, and what its card says about reading them."""

    files: dict[str, list[str]]  # paths or addresses, by split
    reader: str  # the one that `datasets` would use, such as csv, json or parquet
    encoding: str | None = None
    rows_key: str | None = None
    has_options: bool = False  # the card says how to parse its CSV files, in terms that only pandas knows


def listing(data_file: DataFile) -> Listing:
    """Return the files that `datasets` finds for each split, without downloading them."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(
            data_file.path, data_file.subset, cache_dir=private_cache_dir(data_file)
        )
    except Exception as error:
        raise cannot_load(data_file, error) from None
    if builder.config.data_files:
        return _builder_listing(builder)
    if builder.info.builder_name in ("csv", "json"):
        return _offline_listing(data_file, builder)
    return Listing({}, builder.info.builder_name)


def fetch_parts(data_file: DataFile, split: str, file: str) -> list[Part]:
    """Download and unpack one file of a data set, and return its parts: one for each file in an archive."""
    import datasets

    manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(cache_dir=private_cache_dir(data_file)))
    try:
        path = manager.download(file) if "://" in file else file
        if not format_of(file) and _is_compressed(file):
            path = manager.extract(path)
    except Exception as error:
        raise cannot_load(data_file, error) from None
    if Path(path).is_dir():
        names_by_path = {member: member for member in manager.iter_files(path)}
    else:
        names_by_path = {str(path): file}
    parts = []
    for local_path, name in names_by_path.items():
        file_format = data_file.stated_format or format_inside(name) or "jsonl"
        parts.append(Part(split, local_path, file_format, Path(name).name))
    return parts


def _is_compressed(file: str) -> bool:
    """Return whether a file that truetune cannot read directly is one that `datasets` can unpack."""
    return bool(format_inside(file)) or file.lower().endswith(".zip")


def _builder_listing(builder: Any) -> Listing:
    config = builder.config
    reader = builder.info.builder_name
    defaults = type(config)()
    options = [field.name for field in dataclasses.fields(config) if field.name not in _UNDERSTOOD]
    encoding = getattr(config, "encoding", None)
    return Listing(
        {str(split): [str(file) for file in files] for split, files in config.data_files.items()},
        reader,
        encoding if encoding != "utf-8" else None,
        getattr(config, "field", None),
        reader == "csv" and any(getattr(config, name) != getattr(defaults, name) for name in options),
    )


def _offline_listing(data_file: DataFile, cached: Any) -> Listing:
    """List the original files in the hub's cache. Offline, `datasets` offers only its converted copy."""
    import datasets

    snapshot = Path(constants.HF_HUB_CACHE, f"datasets--{data_file.path.replace('/', '--')}", "snapshots", cached.hash)
    try:
        # The other subsets were never downloaded, so `datasets` must not look for their files.
        readme = snapshot / "README.md"
        card = DatasetCard.load(readme).data.to_dict() if readme.exists() else {}
        matching = [config for config in card.get("configs", ()) if config["config_name"] == cached.config.name]
        (config,) = matching or [{}]
        locations = {key: config[key] for key in ("data_files", "data_dir") if key in config}
        builder = datasets.load_dataset_builder(str(snapshot), config.get("config_name"), **locations)
        listed = _builder_listing(builder)
        size = sum(Path(file).stat().st_size for files in listed.files.values() for file in files)
        if size >= (cached.info.download_size or 0):
            return listed
    except (OSError, ValueError):
        pass
    raise BadInput(
        f"data.{data_file.purpose}: the hub cannot be reached, and its cache lacks files of {data_file.path}. "
        f"Where it can, run `hf download --repo-type dataset {data_file.path} --revision {cached.hash}`."
    )
