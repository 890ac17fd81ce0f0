"""What a run on one GPU does when it runs out of memory although the plan said that it fits.

Several ranks cannot do this: the others are left in the middle of a collective.
"""

from collections.abc import Callable
from typing import TypeVar

import torch

from truetune.model.compiled import Compiled
from truetune.model.forward import recompute_blocks
from truetune.model.mirror import Mirror
from truetune.parallel.engine import Engine
from truetune.parallel.mesh import Mesh
from truetune.recipe.schema import Train
from truetune.training import memory

T = TypeVar("T")


def can_recover(mesh: Mesh) -> bool:
    return mesh.size == 1 and mesh.device.type == "cuda"


class Savings:
    """The changes that save memory and leave the result alone.

    Compilation goes first. Of the other settings, only those that the recipe leaves to `auto` change.
    """

    def __init__(
        self,
        engine: Engine,
        compiled: Compiled | None,
        asked: Train,
        resolved: Train,
        longest: int,
        note: Callable[[str], None],
    ) -> None:
        """`asked` is the recipe's section as the user gave it. `longest` is the length of the longest sample."""
        self._engine, self._compiled, self._note = engine, compiled, note
        self._least_tokens = longest if asked.micro_batch_tokens == "auto" else engine.micro_batch_tokens
        self._may_recompute = asked.activation_checkpointing == "auto" and not resolved.activation_checkpointing

    def retried(self, work: Callable[[], T]) -> T:
        """Return what `work` gives. Each time that it runs out of memory, make the next change and call it again."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                change = self._next_change() if can_recover(self._engine.mesh) else None
                if change is None:
                    raise
            # Only here, after the handler, are the failed pass's tensors free.
            self._engine.forget_gradients()
            memory.release()
            self._note(f"The GPU ran out of memory, so {change} from here on.")

    def _next_change(self) -> str | None:
        engine = self._engine
        if self._compiled and self._compiled.is_on:
            self._compiled.is_on = False
            return "compilation is off"
        failed = min(engine.micro_batch_tokens, engine.largest_batch)
        if failed > self._least_tokens:
            engine.micro_batch_tokens = max(self._least_tokens, failed // 2)
            return f"micro-batches hold up to {engine.micro_batch_tokens:,} tokens"
        if self._may_recompute:
            self._may_recompute = False
            recompute_blocks(engine.objective.model)
            return "activation checkpointing is on"
        return None


def on_host_if_short(work: Callable[[Mirror], T], mirror: Mirror, mesh: Mesh, note: Callable[[str], None]) -> T:
    """Return `work(mirror)`. If the GPU has no room for its fp32 passes, they run on the CPU."""
    try:
        return work(mirror)
    except torch.OutOfMemoryError:
        if not can_recover(mesh):
            raise
    memory.release()
    note("The GPU has no room for the fp32 reference pass, so that runs on the CPU, which is slower.")
    return work(mirror.on_host())
