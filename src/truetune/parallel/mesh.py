"""The ranks of a run and how they are arranged. One process is a mesh of one, with no process group."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from truetune.errors import BadInput, TruetuneError, count
from truetune.recipe.schema import Parallel

T = TypeVar("T")


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    rank: int = 0
    size: int = 1
    shards: int = 1  # over how many ranks one copy of the weights is spread
    weights: DeviceMesh | None = None  # as FSDP2 takes it: [shard] or [replicate, shard]
    patient: dist.ProcessGroup | None = None  # for waiting on a rank that works alone
    background: dist.ProcessGroup | None = None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def for_background(self) -> "Mesh":
        """For one other thread, whose `collect` must not meet that of the main one."""
        return replace(self, patient=self.background, background=None)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raises it."""
        if self.size == 1:
            return list(flags)
        return self.sum(torch.tensor(flags, dtype=torch.int32, device=self.device)).bool().tolist()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def collect(self, value: T) -> list[T]:
        """Every rank's value, on every rank. Waits for as long as the slowest needs."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.patient)
        return values

    def wait(self) -> None:
        """After slow work, such as on the disk, so that it does not count against the timeout of a step."""
        self.collect(None)

    def agree(self, objection: str | None) -> str | None:
        """The first rank's objection, if any has one."""
        return next(filter(None, self.collect(objection)), None)

    def on_leader(self, work: Callable[[], T]) -> T:
        """Do `work` on one rank. All get its result, or its error."""
        outcome: T | TruetuneError | None = None
        if self.is_leader:
            try:
                outcome = work()
            except TruetuneError as error:
                outcome = error
        outcome = self.collect(outcome)[0]
        if isinstance(outcome, TruetuneError):
            raise outcome
        return outcome  # type: ignore[return-value]


def world() -> tuple[int, int]:
    """This process's rank and the number of ranks, as torchrun gives them."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def own_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, present = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", index + 1))) > present:
        raise BadInput(f"This machine has {count(present, 'GPU')} for {ranks} ranks. Each rank needs its own.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def check_layout(parallel: Parallel, ranks: int) -> None:
    if ranks % parallel.replicas:
        divisors = ", ".join(str(number) for number in range(1, ranks + 1) if ranks % number == 0)
        raise BadInput(
            f"parallel.replicas is {parallel.replicas}, but with {count(ranks, 'rank')} it can be {divisors}."
        )


@contextmanager
def join(parallel: Parallel, device: torch.device) -> Iterator[Mesh]:
    """Form the mesh with the other ranks. A process group that the caller has made is used and left in place."""
    rank, size = world()
    if size == 1:
        yield Mesh(device)
        return
    timeout = timedelta(seconds=parallel.timeout_seconds)
    is_ours = not dist.is_initialized()
    if is_ours:
        on_gpu = device.type == "cuda"
        # Ranks may arrive far apart, after downloading and tokenising. The recipe's limit applies once all are here.
        dist.init_process_group("nccl" if on_gpu else "gloo", timeout=_PATIENCE, device_id=device if on_gpu else None)
    patient, background = (dist.new_group(backend="gloo", timeout=_PATIENCE) for _ in range(2))
    shards = size // parallel.replicas
    if parallel.replicas == 1:
        weights = init_device_mesh(device.type, (shards,), mesh_dim_names=("shard",))
    else:
        weights = init_device_mesh(device.type, (parallel.replicas, shards), mesh_dim_names=("replicate", "shard"))
    assert dist.group.WORLD is not None
    for group in (dist.group.WORLD, *weights.get_all_groups()):
        group.set_timeout(timeout)  # a sub-group would otherwise wait 30 minutes, whatever the world does
    yield Mesh(device, rank, size, shards, weights, patient, background)
    # Not after an error: the peers may be inside a collective, and the launcher ends them.
    if is_ours:
        dist.barrier(patient)
        dist.destroy_process_group()


_PATIENCE = timedelta(hours=12)
