"""A checkpoint as its manifest describes it, and whether its files are still those."""

import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config

from truetune.checkpoint import upgrade
from truetune.checkpoint.identity import Identity
from truetune.checkpoint.run import CHECKPOINTS, Run, StoredRecipe, is_intact, sealed
from truetune.errors import BadInput, RunFailed
from truetune.files.durable import write_atomically
from truetune.files.hashing import file_sha256

FORMAT = 1
MANIFEST = "manifest.json"
RECORDED_OUTPUTS = "probes.json"
_OTHER_KEYS = ("format", "defaults", "files", "checksum")  # in manifest.json, beside the fields of Manifest
THREADS = 8  # with which one rank writes or hashes its files


class Damaged(Exception):
    """The message is a clause that says how."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Manifest:
    """What a checkpoint records about its run. The field names are keys of manifest.json."""

    step: int
    steps: int  # of the whole run, as planned then
    ranks: int
    recipe: StoredRecipe  # every value resolved
    identity: Identity
    template: str | None  # the chat template, if it is not the model's own
    stop_ids: list[int]  # the tokens that end what was trained
    habits: dict[str, Any]  # how the training prompts were written
    tokenizer_files: dict[str, str]  # the digest of each, with `model.tokenizer`


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest
    files: dict[str, dict[str, Any]]  # the `bytes` and `sha256` of each

    @property
    def is_checked(self) -> bool:
        """Whether it records what the live model computed."""
        return RECORDED_OUTPUTS in self.files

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
    """Return the file's entry in a manifest: its checksum and its size. Raises OSError."""
    return {"sha256": file_sha256(path), "bytes": path.stat().st_size}


def describe_files(folder: Path, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return the size and checksum of each file, hashing several at once. Raises OSError."""
    names = sorted(names)
    with ThreadPoolExecutor(THREADS) as pool:
        descriptions = pool.map(describe_file, [folder / name for name in names])
        return dict(zip(names, descriptions, strict=True))


def write(folder: Path, manifest: Manifest, files: dict[str, dict[str, Any]]) -> None:
    """Write manifest.json with its own checksum. `files` is the result of `describe_files`."""
    fields = TypeAdapter(Manifest).dump_python(manifest)
    content = {"format": FORMAT, "defaults": upgrade.DEFAULTS_VERSION, **fields, "files": files}
    write_atomically(folder / MANIFEST, json.dumps(sealed(content), indent=2) + "\n")


def read(run: Run, step: int) -> Checkpoint:
    """Read the manifest of that step, or raise Damaged. The checkpoint's other files are not checked."""
    folder = place(run, step)
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if not is_intact(content):
            raise Damaged(f"{MANIFEST} does not match its checksum")
        version = content["format"]
        if version > FORMAT:
            raise BadInput(f"{folder} has format {version}, from a later truetune. This one reads up to {FORMAT}.")
        files = dict(content["files"])
        _require_inside(files)
        fields = {key: value for key, value in upgrade.manifest(content).items() if key not in _OTHER_KEYS}
        manifest = TypeAdapter(Manifest).validate_python(fields)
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
