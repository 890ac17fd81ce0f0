"""Writes the file that an option names, without ever replacing a file of the user's."""

import io
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from truetune.errors import BadInput
from truetune.files.durable import sync, writing

_STDOUT = 1
_STDERR = 2


def print_file(text: str) -> None:
    """Print a recipe or a script in UTF-8, in which it will be read whatever the locale is."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    print(text, end="")


@dataclass(frozen=True)
class Output:
    """The destination that an option such as `--out` names.

    A file must be new, empty, or an unedited output of the same command. A pipe or a device is always accepted.
    """

    option: str
    path: Path
    is_own_output: Callable[[Path], bool]  # whether the command wrote the file, and nobody has edited it

    @property
    def is_stdout(self) -> bool:
        """Return whether the path leads to standard output."""
        return self._descriptor() == _STDOUT

    @property
    def is_stream(self) -> bool:
        """Return whether the path is standard output or error, a pipe or a device."""
        return self._descriptor() is not None or self.path.is_fifo() or self.path.is_char_device()

    @property
    def target(self) -> Path:
        """Return the file behind any symlinks. That file is replaced, and the links stay."""
        return Path(os.path.realpath(self.path))

    def require_free(self) -> None:
        """Refuse now what `replacing` would refuse after the work. Changes nothing."""
        try:
            if self.is_stream:
                return
            if self.path.is_dir():
                raise BadInput(f"{self.option} names the folder {self.path}. Name a file.")
            if self.target.is_symlink() or not self.target.parent.is_dir():
                raise BadInput(f"{self.option}: cannot write {self.path}, since its folder does not exist.")
            if self.path.exists() and not (self.path.is_file() and self._is_replaceable()):
                raise self.exists_error()
            if not all(os.access(path, os.W_OK) for path in (self.target, self.target.parent) if path.exists()):
                raise BadInput(f"{self.option}: cannot write {self.path}, since it or its folder is read-only.")
        except OSError as error:
            raise BadInput(f"{self.option}: cannot write {self.path}: {error.strerror}.") from None

    def require_no_input(self, inputs: Iterable[Path]) -> None:
        """Refuse a file that the command reads, under any name. `inputs` may contain folders."""
        if not os.path.isfile(self.path):  # noqa: PTH113 (it accepts a name of any length)
            return
        for path in inputs:
            files = path.rglob("*") if path.is_dir() else [path]
            for file in files:
                if file.is_file() and file.samefile(self.path):
                    raise BadInput(
                        f"{self.option} would overwrite {file}, which this command reads. Name another file."
                    )

    def exists_error(self) -> BadInput:
        """Return the error for a file that must not be replaced."""
        return BadInput(
            f"{self.option}: {self.path} exists, and this command did not write it as it is now. "
            "Name another file. If it is an earlier output that you no longer need, remove it."
        )

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield a temporary file to fill. It replaces the destination only once it is complete."""
        with writing(self.path):
            if self.is_stream:
                with tempfile.NamedTemporaryFile() as temporary:
                    yield Path(temporary.name)
                    self._send(Path(temporary.name))
                return
            draft = self.target.with_name(f".truetune-{uuid.uuid4().hex[:8]}.partial")
            try:
                draft.touch(exist_ok=False)
                if self.target.exists():
                    shutil.copymode(self.target, draft)  # a file from mktemp stays private
                yield draft
                sync(draft)
                self.require_free()  # the work may have taken long
                draft.replace(self.target)
            finally:
                draft.unlink(missing_ok=True)

    def write(self, text: str) -> None:
        """Write `text` to the destination."""
        with self.replacing() as draft:
            draft.write_text(text, "utf-8")

    def _is_replaceable(self) -> bool:
        return self.path.stat().st_size == 0 or self.is_own_output(self.target)

    def _descriptor(self) -> int | None:
        """Return the file descriptor of standard output or error if the path leads there, or else None.

        The path may be a regular file to which the shell has redirected the stream.
        """
        for descriptor in (_STDOUT, _STDERR):
            with suppress(OSError):
                if os.path.samestat(self.path.stat(), os.fstat(descriptor)):
                    return descriptor
        return None

    def _send(self, draft: Path) -> None:
        """Copy a finished file to the stream."""
        descriptor = self._descriptor()
        with (
            suppress(BrokenPipeError),  # as when `head` has read enough
            draft.open("rb") as source,
            self.path.open("ab") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as stream,
        ):
            shutil.copyfileobj(source, stream)
