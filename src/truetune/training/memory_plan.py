"""A run's memory settings: choosing them, applying them, changing them when memory runs out, and advice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import torch

from truetune.errors import RunFailed, one_line
from truetune.estimate import advice
from truetune.estimate.footprint import MARGIN, MemorySettings, fits_with_margin
from truetune.estimate.planner import OFFLOADING_DEVICES, Planner
from truetune.estimate.sizing import Sizing
from truetune.model.forward.compiled import Compiled
from truetune.model.forward.forward import recompute_blocks
from truetune.model.forward.fused import fusion, merging
from truetune.model.forward.offload import offload_block_inputs
from truetune.model.forward.tiles import Tiles
from truetune.model.structure import Model
from truetune.parallel.engine import Engine
from truetune.parallel.mesh import Mesh
from truetune.private import torch as private_torch
from truetune.training import memory
from truetune.training.job import Job
from truetune.training.offloaded_adam import OffloadableAdam

# Where a run that was estimated to fit runs out of memory, advice has to save this share of what a pass needs.
_SAVED_SHARE = 0.25
T = TypeVar("T")


def size_job(job: Job, meta_model: Model) -> Sizing:
    """Estimate a job. `meta_model` has its adapters and fused modules."""
    spec = job.spec
    second = job.second_model
    second_base, second_four_bit = (second.base, second.four_bit_names) if second else (None, [])
    return Sizing.of(
        meta_model, spec.dtype, job.data, job.sampler, job.recipe, second_base, spec.four_bit_names, second_four_bit
    )


def size_job_on_the_host(job: Job) -> Sizing:
    """Estimate a job as `truetune plan` does, without the device and without a collective."""
    model, _ = job.spec.build()
    fusion.fuse_experts(model, torch.device("cpu"), lambda _: None)
    fusion.fuse(model, torch.device("cpu"), lambda _: None)
    return size_job(job, model)


def choose(job: Job, sizing: Sizing, mesh: Mesh, note: Callable[[str], None]) -> tuple[Planner, MemorySettings]:
    """Return a planner for the rank with the least memory, and its settings. Every rank must call this.

    If the run may not fit, this warns and names the changes with which it does.
    """
    free = mesh.all_gather_object((memory.available(mesh.device), memory.available_on_the_host()))
    available, on_the_host = map(min, zip(*free, strict=True))
    device_type = mesh.device.type
    planner = Planner(job.recipe, sizing.memory_profile, mesh.layout, sizing.work, device_type, available, on_the_host)
    planner.require_supported()
    settings = mesh.on_rank_zero(planner.fit)

    for key in ("offload_activations", "offload_optimizer"):
        if getattr(job.recipe.train, key) is True and device_type not in OFFLOADING_DEVICES:
            note(f"train.{key} has no effect on a CPU, whose tensors are in the host's memory anyway.")
    if (offloaded := planner.host_bytes(settings)) > on_the_host:
        note(f"A rank will offload about {offloaded / 1e9:.3g} GB, and the host has {on_the_host / 1e9:.3g} GB for it.")
    sizes = planner.footprint(settings)
    needed = sum(sizes.values())
    if needed > available or (device_type == "cuda" and not fits_with_margin(sizes, device_type, available)):
        margin = "" if needed > available else ", which leaves little for fragmentation"
        note(
            f"A rank will need about {needed / 1e9:.3g} GB, and has {available / 1e9:.3g} GB{margin}. "
            f"{advice.describe(advice.smallest_changes(planner))}"
        )
    return planner, settings


class OomRecovery:
    """Applies the memory settings, and retries work that ran out of GPU memory with settings that need less.

    Compilation is turned off first. Of the other settings, only those that the recipe leaves to `auto` change.
    """

    def __init__(
        self,
        planner: Planner,
        settings: MemorySettings,
        engine: Engine,
        optimizer: torch.optim.Optimizer,
        compiled: Compiled | None,
        note: Callable[[str], None],
    ) -> None:
        """Apply those of the `settings` that `place_model` has left: all but the recomputation of whole blocks."""
        self.planner = planner
        self.settings = MemorySettings(settings.tokens, settings.recompute is True, settings.reshard)
        self._engine = engine
        self._optimizer = optimizer
        self._compiled = compiled
        self._note = note
        self._tiles: Tiles | None = None
        self._apply(settings)

    def run(self, work: Callable[[], T]) -> T:
        """Return `work()`. Each time that it runs out of memory, take the next settings and call it again."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                change = self._lower_memory_use() if memory.can_recover(self._engine.mesh) else None
                if change is None:
                    raise
            # Only here, after the handler, are the failed pass's tensors free.
            self._engine.clear_gradients()
            merging.after_failed_pass(self._engine.sharded_model)
            memory.release()
            self._note(f"The GPU ran out of memory, so {change} from here on.")

    def _lower_memory_use(self) -> str | None:
        """Change the next setting and describe the change, or return None if none is left."""
        engine = self._engine
        if self._compiled and self._compiled.is_on:
            self._compiled.is_on = False
            return "compilation is off"
        failed_tokens = min(engine.batcher.micro_batch_tokens, engine.largest_batch)
        longest = self.planner.work.longest
        if self.planner.recipe.train.micro_batch_tokens == "auto" and failed_tokens > longest:
            engine.batcher.micro_batch_tokens = max(longest, failed_tokens // 2)
            self.settings = replace(self.settings, tokens=engine.batcher.micro_batch_tokens)
            return f"micro-batches hold up to {engine.batcher.micro_batch_tokens:,} tokens"
        failed = replace(self.settings, tokens=max(longest, failed_tokens))
        if settings := self.planner.more_frugal(failed):
            added = [phrase for phrase in settings.savings() if phrase not in failed.savings()]
            self._apply(replace(settings, tokens=self.settings.tokens))
            return f"it uses {' and '.join(added)}"
        return None

    def _apply(self, settings: MemorySettings) -> None:
        """Turn on what `settings` have and the current ones lack."""
        sharded_model = self._engine.sharded_model
        model = sharded_model.model
        if settings.recompute is True and self.settings.recompute is not True:
            recompute_blocks(model)
        if settings.offload_activations and not self.settings.offload_activations:
            offload_block_inputs(model, self._engine.mesh.device)
        if self._tiles is None and (settings.tile or settings.recompute == "mlp"):
            self._tiles = Tiles(model, self.planner.profile.mlps)
        if self._tiles:
            self._tiles.tokens = settings.tile or None
            self._tiles.always_recomputes = settings.recompute == "mlp"
        if settings.tile and (head := sharded_model.paths.head):
            sharded_model.paths = replace(sharded_model.paths, head=replace(head, most_targets=settings.tile))
        if settings.offload_optimizer and not self.settings.offload_optimizer:
            assert isinstance(self._optimizer, OffloadableAdam)
            self._optimizer.offload()
        self.settings = settings


@contextmanager
def advise_on_oom(job: Job, mesh: Mesh, recovery: OomRecovery | None = None) -> Iterator[None]:
    """Turn an out-of-memory error into one that names the changes with which the run fits.

    Without `recovery`, enter this before the model is loaded, since it measures the free memory.
    """
    free = (memory.available(mesh.device), memory.available_on_the_host())
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not private_torch.is_out_of_memory(error):
            raise
        planner = recovery.planner if recovery else _planner(job, mesh, *free)
        failed = recovery.settings if recovery else planner.fit()
        if memory.can_recover(mesh):  # A check would have gone on without the GPU.
            planner = replace(planner, counts_checks=False)
        sizes = planner.footprint(replace(failed, tokens=min(failed.tokens, planner.work.step)))
        limit = (1 - MARGIN[planner.device_type]) * planner.memory
        if sum(sizes.values()) <= limit:
            limit = sum(sizes.values()) - _SAVED_SHARE * (sizes["activations"] + sizes["loss"] + sizes["checks"])
        changes = advice.describe(advice.smallest_changes(planner, limit))
        raise RunFailed(f"Rank {mesh.rank} ran out of memory. {changes}\n{one_line(error)}") from None


def planned_bytes(job: Job, mesh: Mesh, available: int) -> int:
    """Return what a CPU rank needs with the settings that it would choose for `available` bytes."""
    planner = _planner(job, mesh, available, available)
    return sum(planner.footprint(planner.fit()).values())


def _planner(job: Job, mesh: Mesh, available: int, on_the_host: int) -> Planner:
    sizing = size_job_on_the_host(job)
    return Planner(
        job.recipe, sizing.memory_profile, mesh.layout, sizing.work, mesh.device.type, available, on_the_host
    )
