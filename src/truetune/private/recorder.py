"""torch's flight recorder, and what can be read from a stack about where in torch a thread is."""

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
    """Before the first process group. Timing costs one CUDA event for a collective, and shows a slow rank."""
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:  # its earlier name
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")


def entries(device: torch.device, with_stacks: bool = False) -> list[dict[str, Any]]:
    """Return the recent collectives of both backends, the oldest first."""
    found = [entry for dump in _dumps(device, True, with_stacks, False) for entry in dump.get("entries", ())]
    found.sort(key=lambda entry: entry["time_created_ns"])
    _update_batched(found)
    return found


def _update_batched(found: list[dict[str, Any]]) -> None:
    """Give each send and receive of a batch the batch's state. NCCL records that after them, and never updates them."""
    batches = {}
    for entry in reversed(found):
        key = entry["process_group"][0], entry["p2p_seq_id"]
        if entry["profiling_name"] == "nccl:coalesced":
            batches[key] = entry
        elif entry["is_p2p"] and key in batches:
            entry.update(state=batches[key]["state"], retired=batches[key]["retired"])


def is_done(entry: dict[str, Any]) -> bool:
    """Tell whether a collective has ended. NCCL's watchdog retires an entry only some time after that."""
    return entry["retired"] or entry["state"] == "completed"


def gpu_state(entry: dict[str, Any]) -> str | None:
    """Return "scheduled", "started" or "completed" under NCCL. gloo has no events, so its states say nothing."""
    return entry["state"] if entry["profiling_name"].startswith("nccl:") else None


def progress(device: torch.device) -> list[Any]:
    """Changes whenever a collective begins or ends. Cheap."""
    return [dump.get("pg_status") for dump in _dumps(device, False, False, False)]


def _dumps(device: torch.device, *options: bool) -> list[dict[str, Any]]:
    names = ["_dump_fr_trace", *["_dump_nccl_trace"] * (device.type == "cuda")]
    return [pickle.loads(getattr(_distributed_c10d, name)(*options)) for name in names]


def operation(entry: dict[str, Any]) -> str:
    """One spelling for `gloo:all_reduce`, `nccl:_all_gather_base` and the like."""
    name = entry["profiling_name"].partition(":")[2]
    return next((plain for part, plain in _OPERATIONS.items() if part in name.replace("_", "")), name)


def groups() -> dict[str, list[int]]:
    """The ranks of each group by its name. gloo's recorder does not know them."""
    known = list(distributed_c10d._world.pg_group_ranks.items())  # a number stands for the groups of other ranks
    return {group.group_name: sorted(ranks) for group, ranks in known if isinstance(group, dist.ProcessGroup)}


def frames() -> dict[int, FrameType]:
    return sys._current_frames()


def waits_for_peers(file: str, function: str) -> bool:
    """Whether a thread whose innermost Python frame is that one does."""
    return file in _WAITING or function == PIPELINE_WAIT


def is_of_pipeline(file: str) -> bool:
    return file.startswith(f"{_TORCH}distributed{os.sep}pipelining")


def is_of_torch(file: str) -> bool:
    return file.startswith(_TORCH)


def is_from_peer(error: BaseException) -> bool:
    """Whether a collective broke. gloo has no error type of its own."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "/gloo/transport/" in str(error))
