"""A checkpoint as its manifest describes it, and whether its files are still those."""

import hashlib
import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from truetune.checkpoint.identity import Identity
from truetune.checkpoint.run import CHECKPOINTS, Run, is_intact, sealed
from truetune.errors import BadInput, RunFailed
from truetune.files.durable import write_atomically
from truetune.recipe.schema import Recipe

FORMAT = 1
MANIFEST = "manifest.json"
WITNESS = "probes.json"
_DEFAULTS = 2  # counts the changes of defaults that a stored recipe cannot tell from the user's choice
THREADS = 8  # with which one rank writes or hashes its files


class Damaged(Exception):
    """The message is a clause that says how."""


@dataclass(frozen=True)
class Manifest:
    step: int
    steps: int  # of the whole run, as planned then
    ranks: int
    recipe: Recipe  # every value resolved
    identity: Identity
    template: str | None  # the chat template, if it is not the model's own
    stop_ids: list[int]  # the tokens that end what was trained
    habits: dict[str, Any] = field(default_factory=dict)  # of its prompts; not every checkpoint has them
    tokenizer_files: dict[str, str] = field(default_factory=dict)  # the digest of each, with `model.tokenizer`


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest
    files: dict[str, dict[str, Any]]  # the `bytes` and `sha256` of each

    @property
    def is_checked(self) -> bool:
        """Whether it records what the live model computed."""
        return WITNESS in self.files

    def require_whole(self, rank: int = 0, ranks: int = 1) -> None:
        """Raise Damaged unless the files match the manifest. Each of `ranks` reads its share of them."""
        names = sorted(self.files)[rank::ranks]
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(self._require_unchanged, names))

    def _require_unchanged(self, name: str) -> None:
        path, expected = self.path / name, self.files[name]
        try:
            size = path.stat().st_size
            if size != expected["bytes"]:
                raise Damaged(f"{name} has {size:,} bytes instead of {expected['bytes']:,}")
            if describe_file(path) != expected:
                raise Damaged(f"{name} does not match its checksum")
        except OSError as error:
            raise _unreadable(path, error) from None


def place(run: Run, step: int) -> Path:
    return run.path / CHECKPOINTS / f"step-{step:06d}"


def saved_steps(run: Run) -> list[int]:
    """Newest first."""
    names = (re.fullmatch(r"step-(\d{6,})", path.name) for path in (run.path / CHECKPOINTS).glob("step-*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "bytes": file.tell()}


def describe_files(folder: Path, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return the size and checksum of each file, hashing several at once. Raises OSError."""
    names = sorted(names)
    with ThreadPoolExecutor(THREADS) as pool:
        descriptions = pool.map(describe_file, [folder / name for name in names])
        return dict(zip(names, descriptions, strict=True))


def write(folder: Path, manifest: Manifest, files: dict[str, dict[str, Any]]) -> None:
    content = {"format": FORMAT, "defaults": _DEFAULTS, **asdict(manifest), "files": files}
    content["recipe"] = manifest.recipe.model_dump(mode="json")
    write_atomically(folder / MANIFEST, json.dumps(sealed(content), indent=2) + "\n")


def read(run: Run, step: int) -> Checkpoint:
    """Raises Damaged. Does not look at the other files."""
    folder = place(run, step)
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if not is_intact(content):
            raise Damaged(f"{MANIFEST} does not match its checksum")
        del content["checksum"]
        if (version := content.pop("format")) > FORMAT:
            raise BadInput(f"{folder} has format {version}, from a later truetune. This one reads up to {FORMAT}.")
        files = dict(content.pop("files"))
        _require_inside(files)
        if content.pop("defaults", 1) == 1 and content["recipe"]["export"]["dtype"] == "source":
            content["recipe"]["export"]["dtype"] = "auto"  # `source` was the default, and can lose the training
        parts = {"recipe": Recipe.model_validate(content["recipe"]), "identity": Identity(**content["identity"])}
        manifest = Manifest(**content | parts)
    except OSError as error:
        raise _unreadable(folder / MANIFEST, error) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"{MANIFEST} is incomplete or garbled") from None
    if manifest.step != step:
        raise Damaged(f"it holds step {manifest.step}")
    return Checkpoint(folder, manifest, files)


def _unreadable(path: Path, error: OSError) -> Exception:
    """Any error but a missing file may pass, and says nothing about the checkpoint."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Damaged(f"{path.name} is missing")
    return RunFailed(
        f"Cannot read {path}: {error.strerror}. If that lasts, move its folder away to use an earlier one."
    )


def _require_inside(names: Iterable[str]) -> None:
    if outside := [name for name in names if Path(name).name != name]:
        raise Damaged(f"{MANIFEST} names {outside[0]}, which is not in its folder")
