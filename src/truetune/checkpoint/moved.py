"""Detecting an adapter whose run folder has been moved or copied.

An adapter names the run's copy of the base model by its absolute path, which is then wrong.
"""

from dataclasses import dataclass
from pathlib import Path

from truetune.checkpoint.run import BASE, RUN_INFO, run_around
from truetune.errors import BadInput
from truetune.model.loading.source import Source


@dataclass(frozen=True)
class MovedBase:
    """The base model that an adapter names, and the one that it should name."""

    named: Path  # the path in adapter_config.json, which is missing or belongs to another run
    own: Path  # the base model in the adapter's run folder


def moved_base(folder: Path) -> MovedBase | None:
    """Return both paths if `folder` is the export of a moved run, and else None.

    A base model that the user has put elsewhere and named in the adapter's config does not count as moved.
    """
    run = run_around(folder)
    if run is None:
        return None
    base_copy = run.path / BASE
    if not base_copy.is_dir():
        return None
    try:
        config = Source(str(folder), folder, None).read_json("adapter_config.json")
    except BadInput:  # whoever loads the adapter reports that
        return None
    named = Path(str(config.get("base_model_name_or_path")))
    if not named.is_absolute() or named.name != BASE or named.resolve() == base_copy.resolve():
        return None
    if not named.is_dir() or named.with_name(RUN_INFO).is_file():
        return MovedBase(named, base_copy)
    return None
