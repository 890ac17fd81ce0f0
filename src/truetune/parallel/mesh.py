"""The ranks of a run and how they are arranged. One process is a mesh of one, with no process group."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from truetune.errors import BadInput, TruetuneError, count
from truetune.parallel import gpus, interface
from truetune.parallel.activity import Activity
from truetune.parallel.axis import Axis
from truetune.parallel.layout import Layout
from truetune.parallel.meeting import connecting
from truetune.parallel.version import require_torch_for
from truetune.private import recorder
from truetune.recipe.schema import Parallel

T = TypeVar("T")
_PATIENCE = timedelta(hours=12)  # ending a hang is the watchdog's job
BACKGROUND = "background"


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    rank: int = 0
    layout: Layout = field(default_factory=Layout)
    weights: DeviceMesh | None = None  # as FSDP2 takes it: [shard] or [replicate, shard]
    tensor: Axis = field(default_factory=Axis)
    context: Axis = field(default_factory=Axis)
    pipeline: Axis = field(default_factory=Axis)
    wires: dist.ProcessGroup | None = None  # the pipeline's ranks again, for sending from one to the next
    ends: dist.ProcessGroup | None = None  # the first and the last rank of a pipeline that has more
    patient: dist.ProcessGroup | None = None  # for waiting on a rank that works alone
    background: dist.ProcessGroup | None = None
    views: dict[tuple[tuple[str, int], ...], DeviceMesh] = field(default_factory=dict)
    activity: Activity = field(default_factory=Activity)

    @property
    def size(self) -> int:
        return self.layout.ranks

    @property
    def data_rank(self) -> int:
        """Ranks with the same one work on the same samples."""
        return self.rank // (self.layout.tensor * self.layout.context) % self.layout.data

    @property
    def dropout_rank(self) -> int:
        """Ranks that compute the same activations have to drop the same of them."""
        return self.rank if self.layout.sequence else self.rank - self.tensor.rank

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def view(self, **sizes: int) -> DeviceMesh:
        """All ranks along those dimensions, of which the last joins neighbours. Every rank calls.

        A dimension of one is left out, except "shard" beside replicas: FSDP2 tells HSDP by its two.
        """
        needed = {"shard"} if sizes.get("replicate", 1) > 1 else set()
        key = tuple((name, size) for name, size in sizes.items() if size > 1 or name in needed)
        if key not in self.views:
            names, shape = zip(*key, strict=True)
            self.views[key] = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
            for group in self.views[key].get_all_groups() if dist.get_backend() != "fake" else ():
                group.set_timeout(_PATIENCE)  # a sub-group would otherwise wait 30 minutes, whatever the world does
        return self.views[key]

    def rearranged(self, layout: Layout) -> "Mesh":
        """The same ranks. Every rank calls."""
        if layout == self.layout:
            return self
        kept = {"patient": self.patient, "background": self.background, "activity": self.activity}
        return replace(arrange(layout, self.device), **kept)  # type: ignore[arg-type]

    @contextmanager
    def limited(self, seconds: float) -> Iterator[None]:
        """Meanwhile torch itself gives up on a collective after that long, on every axis."""
        viewed = [group for view in self.views.values() for group in view.get_all_groups()]
        groups = [dist.group.WORLD, self.wires, self.ends, *viewed] if self.size > 1 else []

        def limit(timeout: timedelta) -> None:
            for group in groups:
                if isinstance(group, dist.ProcessGroup):
                    group.set_timeout(timeout)

        limit(timedelta(seconds=seconds))
        yield
        limit(_PATIENCE)

    def for_background(self) -> "Mesh":
        """For one other thread, whose `collect` must not meet that of the main one."""
        return replace(self, patient=self.background, background=None)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raises it."""
        if self.size == 1:
            return list(flags)
        return self.sum(torch.tensor(flags, dtype=torch.int32, device=self.device)).bool().tolist()

    def largest(self, value: int) -> int:
        """Of all ranks' values."""
        if self.size == 1:
            return value
        dist.all_reduce(tensor := torch.tensor(value, device=self.device), dist.ReduceOp.MAX)
        return int(tensor)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, on every rank. Waits for as long as the slowest needs."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.patient)
        return values

    def barrier(self) -> None:
        """After slow work, such as on the disk, so that it does not count against the timeout of a step."""
        self.all_gather_object(None)

    def first_error(self, objection: str | None) -> str | None:
        """The first rank's objection, if any has one."""
        return next(filter(None, self.all_gather_object(objection)), None)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Do `work` on one rank. All get its result, or its error."""
        outcome: T | TruetuneError | None = None
        if self.is_rank_zero:
            try:
                outcome = work()
            except TruetuneError as error:
                outcome = error
        outcome = self.all_gather_object(outcome)[0]
        if isinstance(outcome, TruetuneError):
            raise outcome
        return outcome  # type: ignore[return-value]


def world() -> tuple[int, int]:
    """This process's rank and the number of ranks, as torchrun gives them."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def own_device() -> torch.device:
    """Return the device that this rank trains on. A GPU that is present but unusable is refused."""
    present = gpus.count_usable()
    if not present:
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", index + 1))) > present:
        raise BadInput(f"This machine has {count(present, 'GPU')} for {ranks} ranks. Each rank needs its own.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def within(view: DeviceMesh, *names: str) -> DeviceMesh | None:
    """This rank's group along those of the dimensions that `view` has."""
    present = tuple(name for name in names if name in (view.mesh_dim_names or ()))
    return view[present] if present else None


def arrange(layout: Layout, device: torch.device) -> Mesh:
    """The process group exists. Tensor ranks are neighbours, since they exchange the most, and stages are far apart."""
    mesh, stages = Mesh(device, dist.get_rank(), layout), layout.pipeline
    weights = mesh.view(pipeline=stages, replicate=layout.replicas, shard=layout.shards, tensor=layout.tensor)
    context = wires = ends = None
    if layout.context > 1:
        context = mesh.view(other=stages * layout.data, context=layout.context, tensor=layout.tensor)["context"]
    lines = [list(range(first, layout.ranks, layout.ranks // stages)) for first in range(layout.ranks // stages)]
    if stages > 1:  # a group counts sends among its collectives, and the middle stages send more often
        wires = dist.new_subgroups_by_enumeration(lines, _PATIENCE)[0]
    if stages > 2:
        ends = dist.new_subgroups_by_enumeration([[line[0], line[-1]] for line in lines], _PATIENCE)[0]
    return replace(
        mesh,
        weights=within(weights, "replicate", "shard"),
        tensor=Axis.of(within(weights, "tensor")),
        context=Axis.of(context),
        pipeline=Axis.of(within(weights, "pipeline")),
        wires=wires,
        ends=ends,
    )


@contextmanager
def join(parallel: Parallel, device: torch.device) -> Iterator[Mesh]:
    """Form the mesh with the other ranks. A process group that the caller has made is used and left in place."""
    size = world()[1]
    if size == 1:
        yield Mesh(device)
        return
    require_torch_for(size, torch.__version__)
    recorder.switch_on()
    is_ours = not dist.is_initialized()
    with connecting(_PATIENCE, parallel.timeout_seconds) if is_ours else nullcontext():
        if is_ours:
            backend, bound = ("nccl", device) if device.type == "cuda" else ("gloo", None)
            dist.init_process_group(backend, timeout=_PATIENCE, device_id=bound)
        else:
            interface.choose_within_group()
        patient, background = (
            dist.new_group(backend="gloo", timeout=_PATIENCE, group_desc=name) for name in (None, BACKGROUND)
        )
        mesh = arrange(Layout.of(parallel, size), device)
    assert dist.group.WORLD is not None
    dist.group.WORLD.set_timeout(_PATIENCE)
    yield replace(mesh, patient=patient, background=background)
    # Not after an error: the peers may be inside a collective, and the launcher ends them.
    if is_ours:
        dist.barrier(patient)
        dist.destroy_process_group()
