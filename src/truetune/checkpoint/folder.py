"""Choosing, locking and setting up a run folder, without ever overwriting files that are not this run's."""

import errno
import fcntl
import hashlib
import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from truetune.checkpoint import manifest, owned, upgrade
from truetune.checkpoint.given_rows import keep_rows
from truetune.checkpoint.identity import Identity
from truetune.checkpoint.names import default_folder
from truetune.checkpoint.quantising_cost import QuantisingCost
from truetune.checkpoint.run import (
    CHECKPOINTS,
    ENDING,
    METRICS,
    RECIPE,
    REFERENCE_LOGPROBS,
    RUN_INFO,
    SLURM,
    WATCH,
    Run,
    StoredRecipe,
    is_intact,
    read_versioned,
    sealed,
)
from truetune.checkpoint.standing import Standing
from truetune.errors import BadInput, join_names
from truetune.files.durable import write_atomically, write_json, writing
from truetune.model.loading.token_changes import TokenChanges
from truetune.recipe import syntax
from truetune.recipe.given_rows import FILE_NAME, ROWS, find_rows_in
from truetune.recipe.schema import Recipe, as_written
from truetune.recipe.training_settings import chosen_training_settings

FORMAT = 2  # of run.json, and so of the folder as a whole
LOCK = ".lock"
# What a file system or our own interrupted start leaves in a folder that is otherwise empty.
_NOT_CONTENT = {
    LOCK,
    f".{RUN_INFO}.partial",
    REFERENCE_LOGPROBS,
    f".{REFERENCE_LOGPROBS}.partial",
    "lost+found",
    ".DS_Store",
}
# Folders that truetune may create before run.json, each with a pattern for the names in it.
_EARLY_FOLDERS = {WATCH: r"\d{4,}", SLURM: r"job-.*", ROWS: rf"\.?{FILE_NAME.pattern}(\.partial)?"}
NOTHING_TO_GO_ON_WITH = (
    "--accept-changes has no effect, and this run starts at step 1: other settings or data have another default "
    "folder. To go on with an earlier run, give its folder as --output."
)


@dataclass(frozen=True)
class EarlyEnd:
    """Where and why a run ended before its last planned step."""

    step: int
    cause: Literal["patience", "on_step"]


@dataclass(frozen=True)
class RunInfo:
    """The content of run.json."""

    recipe: StoredRecipe  # as it was trained, whatever becomes of recipe.yaml
    identity: Identity
    steps: int  # as planned
    finished: bool  # the export and the reference outputs in probes/ are those of `exported_step`
    accepted: list[dict[str, Any]]  # for each resume with --accept-changes, its `step` and the `changes`
    asked_warmup: int | str | None = None  # optimizer.warmup_steps before it was resolved
    predates_own_balance: bool = False  # it began when train.balancing_loss defaulted to 0, not to the model's own
    quantising_cost: QuantisingCost | None = None  # with model.quantize
    tokens: TokenChanges = field(default_factory=TokenChanges)
    working_directory: str | None = None  # where the recipe's relative paths start
    exported_step: int | None = None  # once it has finished: the last step, or the best one
    early_end: EarlyEnd | None = None
    standing: Standing | None = None  # the final one once it has finished. `best.standing_of` works at any time.

    @property
    def last_step(self) -> int:
        """Return the step at which training has ended, or is planned to."""
        return self.early_end.step if self.early_end else self.steps

    @staticmethod
    def of(run: Run) -> "RunInfo | None":
        """Read the run's run.json, or return None if there is none. Raises BadInput if it is damaged."""
        path = run.path / RUN_INFO
        if not path.is_file():
            return None
        content = read_versioned(path, FORMAT)
        if is_intact(content):
            find_rows_in(run.path, content.get("recipe"))
            with suppress(ValidationError):
                return TypeAdapter(RunInfo).validate_python(upgrade.run_info(content))
        raise BadInput(f"{path} is damaged, or was not written by truetune.")

    def write(self, run: Run) -> None:
        """Write run.json with its own checksum."""
        fields = TypeAdapter(RunInfo).dump_python(self)
        write_json(run.path / RUN_INFO, sealed({"format": FORMAT, **fields}))


def require_run(run: Run) -> RunInfo:
    """Return the content of run.json, or raise BadInput if the folder has none."""
    run_info = RunInfo.of(run)
    if run_info is None:
        raise BadInput(f"{run.path} is not a run folder.")
    return run_info


def default_output(recipe: Recipe, data_digest: str) -> str:
    """Return the default run folder, which has a readable name and a hash of the settings and the data."""
    settings_and_data = json.dumps([chosen_training_settings(recipe), data_digest], sort_keys=True)
    digest = hashlib.sha256(settings_and_data.encode()).hexdigest()
    return default_folder(recipe, digest[:8])


def require_ours(path: Path) -> None:
    """Raise BadInput unless the folder is new, empty, or a run folder. This changes nothing on the disk."""
    try:
        if RunInfo.of(Run(path)):
            return
        if not path.exists():
            return
        if names := sorted(entry.name for entry in path.iterdir() if _is_content(entry)):
            raise BadInput(f"output: {path} holds other files ({join_names(names, 3)}). Name a new or empty folder.")
    except OSError as error:
        raise BadInput(f"output: cannot use {path} as a folder: {error.strerror}.") from None


def _is_content(entry: Path) -> bool:
    """Return whether the entry keeps its folder from counting as empty."""
    if entry.name in _EARLY_FOLDERS and entry.is_dir():
        return not all(re.fullmatch(_EARLY_FOLDERS[entry.name], inner.name) for inner in entry.iterdir())
    return entry.name not in _NOT_CONTENT


@contextmanager
def locked(run: Run, note: Callable[[str], None]) -> Iterator[None]:
    """Create the folder and keep other jobs out of it. The lock ends with this process, however that ends."""
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        file = (run.path / LOCK).open("a")
    except OSError as error:
        raise BadInput(f"output: cannot write to {run.path}: {error.strerror}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # some cluster file systems
                raise BadInput(f"output: another job is writing to {run.path}.") from None
            note(f"The file system of {run.path} has no locks, so nothing keeps a second job out of it.")
        require_ours(run.path)
        yield


def begin(run: Run, run_info: RunInfo, done: int, note: Callable[[str], None]) -> None:
    """Set up the folder for training from the step after `done`.

    Any later checkpoint was found to be damaged, so it is renamed to `damaged-step-N`. Later lines of metrics are
    dropped.
    """
    run_info = replace(run_info, recipe=keep_rows(run, run_info.recipe, note))
    run_info.write(run)
    owned.replace_text(run, RECIPE, syntax.dump(as_written(run_info.recipe)), note)
    with writing(run.path):
        (run.path / ENDING).unlink(missing_ok=True)
        for step in (step for step in manifest.saved_steps(run) if step > done):
            damaged = manifest.checkpoint_path(run, step)
            names = (damaged.with_name("damaged-" * times + damaged.name) for times in itertools.count(1))
            damaged.rename(next(name for name in names if not name.exists()))
        for leftover in (run.path / CHECKPOINTS).glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        if not done and (run.path / METRICS).is_file() and (run.path / METRICS).stat().st_size:
            kept = owned.set_aside(run.path / METRICS)
            note(f"There is no checkpoint, so training starts from step 1. The earlier metrics are kept in {kept}.")
        write_atomically(run.path / METRICS, "".join(_metrics_up_to(run, done)))


def _metrics_up_to(run: Run, done: int) -> Iterator[str]:
    """Yield the lines of metrics.jsonl up to step `done`."""
    if done and (run.path / METRICS).exists():
        for line in (run.path / METRICS).read_text(errors="replace").splitlines():
            try:
                if json.loads(line)["step"] <= done:
                    yield line + "\n"
            except (ValueError, KeyError, TypeError):
                continue  # cut short by a kill, so it came after the checkpoint
