"""Access to torch's flight recorder, and tests for which part of torch a stack frame is in."""

import os
import pickle
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d
from torch.distributed import _functional_collectives, distributed_c10d

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_WAITING = (distributed_c10d.__file__, _functional_collectives.__file__)
PIPELINE_WAIT = "_wait_batch_p2p"
COMPILER = f"{_TORCH}_dynamo{os.sep}convert_frame.py", f"{_TORCH}_inductor{os.sep}compile_fx.py"
_OPERATIONS = {"allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter"}


def switch_on() -> None:
    """Enable the flight recorder. Call this before the first process group is created.

    Timing costs one CUDA event for each collective, and reveals a slow rank.
    """
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:  # its earlier name
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")


def entries(device: torch.device, with_stacks: bool = False) -> list[dict[str, Any]]:
    """Return the recent collectives of both backends, the oldest first."""
    collectives = []
    for dump in _dumps(device, with_collectives=True, with_stacks=with_stacks):
        collectives.extend(dump.get("entries", ()))
    collectives.sort(key=lambda entry: entry["time_created_ns"])
    _update_batched(collectives)
    return collectives


def _update_batched(collectives: list[dict[str, Any]]) -> None:
    """Give each send and receive of a batch the batch's state. NCCL records that after them, and never updates them."""
    batches = {}
    for entry in reversed(collectives):
        key = entry["process_group"][0], entry["p2p_seq_id"]
        if entry["profiling_name"] == "nccl:coalesced":
            batches[key] = entry
        elif entry["is_p2p"] and key in batches:
            entry.update(state=batches[key]["state"], retired=batches[key]["retired"])


def is_done(entry: dict[str, Any]) -> bool:
    """Return whether a collective has ended. NCCL's watchdog retires an entry only some time after that."""
    return entry["retired"] or entry["state"] == "completed"


def gpu_state(entry: dict[str, Any]) -> str | None:
    """Return "scheduled", "started" or "completed" under NCCL. gloo has no events, so its states say nothing."""
    return entry["state"] if entry["profiling_name"].startswith("nccl:") else None


def progress(device: torch.device) -> list[Any]:
    """Return a value that changes whenever a collective begins or ends. This is cheap."""
    return [dump.get("pg_status") for dump in _dumps(device, with_collectives=False, with_stacks=False)]


def _dumps(device: torch.device, with_collectives: bool, with_stacks: bool) -> list[dict[str, Any]]:
    """Return the dump of gloo's recorder and, on a GPU, that of NCCL's."""
    names = ["_dump_fr_trace"]
    if device.type == "cuda":
        names.append("_dump_nccl_trace")
    only_active = False
    return [
        pickle.loads(getattr(_distributed_c10d, name)(with_collectives, with_stacks, only_active)) for name in names
    ]


def operation(entry: dict[str, Any]) -> str:
    """Return a collective's name in one spelling for all backends: `all_gather` for `nccl:_all_gather_base`."""
    name = entry["profiling_name"].partition(":")[2]
    return next((spelling for fragment, spelling in _OPERATIONS.items() if fragment in name.replace("_", "")), name)


def groups() -> dict[str, list[int]]:
    """Return the ranks of each process group by the group's name. gloo's recorder does not know them."""
    group_ranks = list(distributed_c10d._world.pg_group_ranks.items())  # a number stands for the groups of other ranks
    return {group.group_name: sorted(ranks) for group, ranks in group_ranks if isinstance(group, dist.ProcessGroup)}


def frames() -> dict[int, FrameType]:
    """Return the innermost Python frame of each thread, by thread id."""
    return sys._current_frames()


def waits_for_peers(file: str, function: str) -> bool:
    """Return whether a thread is waiting for other ranks, given its innermost Python frame."""
    return file in _WAITING or function == PIPELINE_WAIT


def is_pipelining_file(file: str) -> bool:
    """Return whether a source file belongs to `torch.distributed.pipelining`."""
    return file.startswith(f"{_TORCH}distributed{os.sep}pipelining")


def is_torch_file(file: str) -> bool:
    """Return whether a source file belongs to torch."""
    return file.startswith(_TORCH)


def is_from_peer(error: BaseException) -> bool:
    """Return whether `error` comes from a broken collective. gloo has no error type of its own."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "/gloo/transport/" in str(error))
