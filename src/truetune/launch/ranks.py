"""Where a command's work runs: in this process, which may be one of torchrun's, or on ranks started for it."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from truetune.errors import BadInput, RunFailed, join_names
from truetune.launch.caller import torch_state_kept

T = TypeVar("T")


class Interrupted(RunFailed):
    """A signal ended the ranks, so their failure says nothing about their work."""


def is_rank() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def tell(note: str) -> None:
    """On standard error, and once among torchrun's ranks."""
    from truetune.monitor.terminal import Terminal

    Terminal(quiet=is_rank() and os.environ["RANK"] != "0", to_stderr=True).note(note)


def require_nproc(nproc: int | None) -> None:
    if nproc is not None and nproc < 1:
        raise BadInput(f"nproc must be at least 1, not {nproc}.")
    if nproc is not None and is_rank():
        raise BadInput("nproc starts ranks, but torchrun has started this one already. Use one or the other.")


def on_ranks(work: Callable[[], T], nproc: int | None, late: Sequence[str] = ()) -> T:
    """By default there is one rank per GPU, or one. `work` and its result can be pickled.

    `late` are variables that only a new process is sure to heed.
    """
    if is_rank() and late:
        from truetune.monitor.terminal import Terminal

        Terminal(quiet=os.environ["RANK"] != "0").note(
            f"env: {join_names(late)} may come too late, since this process has begun without. Call truetune.train "
            "before importing torch, or set that in the environment of torchrun."
        )
    from truetune.parallel import gpus
    from truetune.training import heap

    present = gpus.count_usable()  # also with `nproc`, so that a bad driver is refused before any rank starts
    ranks = nproc or present or 1
    if is_rank() and not present and os.environ["WORLD_SIZE"] != "1":
        heap.ask_for_huge_pages()
    if is_rank() or (ranks == 1 and not late):
        with torch_state_kept(present):
            return work()
    from truetune.launch.local import launch

    return launch(work, ranks)
