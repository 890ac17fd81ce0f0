"""An adapter names its run's own base by the full path, which is wrong once the run has been moved or copied."""

from dataclasses import dataclass
from pathlib import Path

from truetune.checkpoint.run import BASE, MARKER, run_around
from truetune.errors import BadInput
from truetune.model.loading.source import Source


@dataclass(frozen=True)
class MovedBase:
    named: Path  # missing, or in another run
    own: Path


def moved_base(folder: Path) -> MovedBase | None:
    """None unless `folder` is the export of such a run. A base that the user has put elsewhere and named is theirs."""
    run = run_around(folder)
    if run is None or not (own := run.path / BASE).is_dir():
        return None
    try:
        config = Source(str(folder), folder, None).read_json("adapter_config.json")
    except BadInput:  # whoever loads the adapter reports that
        return None
    named = Path(str(config.get("base_model_name_or_path")))
    if not named.is_absolute() or named.name != BASE or named.resolve() == own.resolve():
        return None
    return MovedBase(named, own) if not named.is_dir() or named.with_name(MARKER).is_file() else None
