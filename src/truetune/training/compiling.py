"""Whether a run compiles its blocks: only if that gives the same gradients and, for `auto`, saves time."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from truetune.data.batching.batch import MicroBatch
from truetune.errors import RunFailed, one_line
from truetune.model.forward.compiled import Compiled
from truetune.model.forward.fused import fusion
from truetune.model.noise import noisy
from truetune.model.values import local
from truetune.parallel.engine import Engine
from truetune.parallel.mesh import Mesh
from truetune.private import torch as private_torch

# Compiling takes a minute or two. This much work on each rank keeps a current GPU busy for about a quarter of an hour.
_WORTHWHILE_FLOPS = 3e17
_NUDGE = 0.02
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
    if not (fault := engine.mesh.first_error(_compiler_fault(engine.mesh.device))):
        with _without_zeros(engine.parameters):
            try:
                fault = _model_fault(compiled, engine, batches[: engine.mesh.pipeline.size], dtype, must_pay)
            except torch.OutOfMemoryError:
                if engine.mesh.size > 1:  # the other ranks are left in the middle of a pass
                    raise RunFailed(
                        f"Rank {engine.mesh.rank} ran out of memory while it tried compiled blocks. "
                        "Run it with --train.compile false."
                    ) from None
                fault = "the GPU has no room for it"
    if fault:
        compiled.is_on = False
        engine.forget_gradients()
        note(f"Compilation is off: {fault}.")


def _compiler_fault(device: torch.device) -> str | None:
    """Whether this machine compiles at all. Here a rank can fail without leaving the others in a collective."""
    try:
        torch.compile(lambda values: values.sin() * 2)(
            torch.ones(8, device=device, requires_grad=True)
        ).sum().backward()
    except Exception as error:
        return f"it fails with {one_line(error)}"
    return None


@contextmanager
def _without_zeros(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """Half of a new adapter is zero, and with it the other half's gradient, right or wrong."""
    zeros, draws = [p for p in parameters if not local(p).any()], torch.Generator().manual_seed(0)
    for parameter in zeros:
        local(parameter.detach()).copy_(_NUDGE * torch.randn(local(parameter).shape, generator=draws))
    yield
    for parameter in zeros:
        local(parameter.detach()).zero_()


def _model_fault(
    compiled: Compiled, engine: Engine, batches: Sequence[MicroBatch], dtype: torch.dtype, must_pay: bool
) -> str | None:
    def run(dropout: bool = not engine.has_dropout) -> tuple[list[torch.Tensor], float]:
        started = time.perf_counter()
        engine.forward_backward(batches, 1, dropout)
        gradients = [local(p.grad).flatten() for p in engine.parameters if p.grad is not None]
        some = [own[:: 1 + len(own) // _COMPARED].to("cpu", copy=True) for own in gradients]
        engine.forget_gradients()
        return some, time.perf_counter() - started

    mesh, exact = engine.mesh, run()[0]
    with noisy(engine.sharded_model, dtype, mesh.device, fusion.fused_adapters(engine.sharded_model)):
        limit = _NOISE_FACTOR[dtype] * max(mesh.all_gather_object(_distance(run()[0], exact)))
    plain_seconds, compiled.is_on = run()[1], True
    try:
        error = _distance(run()[0], exact)
        if engine.has_dropout:
            run(dropout=True)  # another graph
    except Exception as failure:
        private_torch.reraise_if_fatal(failure)
        if mesh.size > 1:  # sharded weights and the other ranks are left in the middle of a pass
            raise RunFailed(
                f"Rank {mesh.rank} cannot compile this model. Run it with --train.compile false.\n{one_line(failure)}"
            ) from None
        return f"it fails with {one_line(failure)}"
    if fault := mesh.first_error(
        None if error <= limit else f"a gradient is off by {error:.1e}, and rounding explains {limit:.1e}"
    ):
        return fault
    return mesh.first_error("it is no faster" if must_pay and run()[1] >= plain_seconds and mesh.is_rank_zero else None)


def _distance(found: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> float:
    """The worst of any gradient, relative to its size. Some are zero but for rounding, so sizes have a floor."""
    if not exact:
        return 0.0
    sizes = torch.stack([gradient.norm() for gradient in exact])
    errors = torch.stack([(ours - theirs).norm() for ours, theirs in zip(found, exact, strict=True)])
    return (errors / sizes.clamp(min=max(1e-2 * sizes.norm().item(), 1e-30))).max().item()
