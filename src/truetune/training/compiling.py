"""Whether a run compiles its blocks: only if that gives the same gradients and, for `auto`, saves time."""

import time
from collections.abc import Callable, Sequence

import torch

from truetune.data.batch import MicroBatch
from truetune.errors import brief
from truetune.model.compiled import Compiled
from truetune.model.noise import noisy
from truetune.model.values import local
from truetune.parallel.engine import Engine
from truetune.parallel.mesh import Mesh

# Compiling takes a minute or two. This much work on each rank keeps a current GPU busy for about a quarter of an hour.
_WORTHWHILE_FLOPS = 3e17
_COMPARED = 1024  # values of each gradient
_NOISE_FACTOR = {torch.float32: 20, torch.bfloat16: 5}


def may_pay(run_flops: int, mesh: Mesh) -> bool:
    """On a CPU it gains nothing over the fused modules. Collectives within a block cut it into small graphs."""
    return mesh.device.type == "cuda" and not mesh.layout.cuts_blocks and run_flops / mesh.size > _WORTHWHILE_FLOPS


def switch_on(
    compiled: Compiled,
    engine: Engine,
    batches: Sequence[MicroBatch],
    dtype: torch.dtype,
    must_pay: bool,
    note: Callable[[str], None],
) -> None:
    """Tried on the first of a step's micro-batches. Every rank calls."""
    mesh, batches = engine.mesh, batches[: engine.mesh.pipeline.size]

    def run() -> tuple[list[torch.Tensor], float]:
        started = time.perf_counter()
        engine.forward_backward(batches, 1, dropout=not engine.has_dropout)
        gradients = [local(p.grad).flatten() for p in engine.parameters if p.grad is not None]
        some = [own[:: 1 + len(own) // _COMPARED].to("cpu", copy=True) for own in gradients]
        engine.forget_gradients()
        return some, time.perf_counter() - started

    exact, _ = run()
    with noisy(engine.objective, dtype, mesh.device):
        limit = _NOISE_FACTOR[dtype] * max(mesh.collect(_distance(run()[0], exact)))
    plain_seconds, fault = run()[1], None
    compiled.is_on = True
    try:
        if not (error := _distance(run()[0], exact)) <= limit:
            fault = f"a gradient is off by {error:.1e}, and rounding explains {limit:.1e}"
    except (torch.OutOfMemoryError, torch.distributed.DistError):
        raise
    except Exception as failure:
        fault = f"it fails with {brief(failure)}"
        engine.forget_gradients()
    if not (fault := mesh.agree(fault)) and must_pay:
        fault = mesh.agree("it is no faster" if run()[1] >= plain_seconds and mesh.is_leader else None)
    if fault:
        compiled.is_on = False
        note(f"Compilation is off: {fault}.")


def _distance(found: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> float:
    """The worst of any gradient, relative to its size. Some are zero but for rounding, so sizes have a floor."""
    if not exact:
        return 0.0
    sizes = torch.stack([gradient.norm() for gradient in exact])
    errors = torch.stack([(ours - theirs).norm() for ours, theirs in zip(found, exact, strict=True)])
    return (errors / sizes.clamp(min=max(1e-2 * sizes.norm().item(), 1e-30))).max().item()
