"""A checkpoint's tensors, through torch.distributed.checkpoint. Reading them runs no code from the files."""

import math
import pickle
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as dcp_metadata

from truetune.checkpoint.manifest import THREADS, Checkpoint
from truetune.errors import BadInput, RunFailed, join_names, one_line
from truetune.parallel.mesh import Mesh
from truetune.private import torch as private_torch

METADATA = ".metadata"
_BYTES_PER_THREAD = 256 << 20  # less than that is not worth another file
State = Mapping[str, torch.Tensor]


class Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)
        self.files: set[str] = set()  # this rank's

    def save(self, staged: State, mesh: Mesh) -> None:
        """Every rank calls, and every rank learns of any one's failure."""
        _allow_one_process()
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        try:
            dcp.save(
                dict(staged), storage_writer=self, planner=planner, process_group=mesh.patient, no_dist=mesh.size == 1
            )
        except dcp.CheckpointException as error:  # which is no Exception
            rank, (cause, _) = min(error.failures.items())
            where = f"rank {rank}: " if mesh.size > 1 else ""
            raise RunFailed(where + (getattr(cause, "strerror", None) or one_line(cause))) from None

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        """Write this rank's tensors to several files at once, which can then be hashed at once too.

        torch's own `thread_count` loses the errors of its threads, so a full disk would give an incomplete checkpoint.
        """
        with ThreadPoolExecutor(THREADS) as pool:
            written = pool.map(partial(self._write_file, planner=planner), _split(plan))
            results = [result for of_file in written for result in of_file]
        self.files = {result.storage_data.relative_path for result in results}
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(results)
        return future

    def _write_file(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> list[Any]:
        try:
            return super().write_data(plan, planner).wait()
        except RuntimeError as error:  # torch.save buries a full disk under an error of its own
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None

    def storage_meta(self) -> None:
        """It would record the folder's path."""


class Reader(dcp.FileSystemReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.path)
        try:
            with (checkpoint.path / METADATA).open("rb") as file:
                self._metadata = _MetadataUnpickler(file).load()
            entries = self._metadata.state_dict_metadata
            # Entries of any other kind would be unpickled without restraint.
            if not all(type(entry) is dcp.TensorStorageMetadata for entry in entries.values()):
                raise pickle.UnpicklingError("it holds values other than tensors")
            if not {place.relative_path for place in self._metadata.storage_data.values()} <= checkpoint.files.keys():
                raise pickle.UnpicklingError("it refers to files that the manifest does not list")
            self.headers = {
                name: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
                for name, entry in entries.items()
            }
        except Exception as error:
            raise BadInput(f"{checkpoint.path / METADATA} was not written by truetune: {one_line(error)}") from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def require_fit(self, shapes: Mapping[str, torch.Size]) -> None:
        stored = {name: header.shape for name, header in self.headers.items()}
        if odd := [name for name in sorted({*shapes, *stored}) if shapes.get(name) != stored.get(name)]:
            raise BadInput(
                f"{self.path} does not fit this recipe's model: one of them lacks {join_names(odd, 3)}, or gives "
                "another shape. Name a new output."
            )

    def fill(self, state: State) -> None:
        """Each rank reads the slices that it holds, whatever layout wrote them. No collective."""
        _allow_one_process()
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        try:
            dcp.load(dict(state), storage_reader=self, planner=planner, no_dist=True)
        except dcp.CheckpointException as error:
            raise RunFailed(f"Cannot read {self.path}: {one_line(min(error.failures.items())[1][0])}") from None

    def read(self, name: str) -> torch.Tensor:
        tensor = torch.empty_like(self.headers[name], device="cpu")
        self.fill({name: tensor})
        return tensor


class _MetadataUnpickler(pickle.Unpickler):
    """Knows the plain records that describe tensors, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        is_record = (
            module == dcp_metadata.__name__ and getattr(vars(dcp_metadata).get(name), "__module__", "") == module
        )
        is_type = module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype))
        if is_record or is_type or (module, name) in private_torch.CHECKPOINT_RECORDS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _split(plan: dcp.SavePlan) -> list[dcp.SavePlan]:
    """Divide a rank's plan into parts of similar size. Each is written to a file of its own."""
    wanted = math.ceil(sum(map(_bytes_of, plan.items)) / _BYTES_PER_THREAD)
    number = min(wanted, THREADS, len(plan.items))
    if number <= 1:
        return [plan]
    parts: list[list[dcp.WriteItem]] = [[] for _ in range(number)]
    sizes = [0] * number
    for item in sorted(plan.items, key=_bytes_of, reverse=True):
        smallest = sizes.index(min(sizes))
        parts[smallest].append(item)
        sizes[smallest] += _bytes_of(item)
    own = plan.storage_data  # its prefix starts the names of this rank's files
    return [
        replace(plan, items=items, storage_data=replace(own, prefix=f"{own.prefix}{index}_"))
        for index, items in enumerate(parts)
        if items
    ]


def _bytes_of(item: dcp.WriteItem) -> int:
    """Return the size of this rank's slice of a tensor."""
    data = item.tensor_data
    return data.chunk.sizes.numel() * data.properties.dtype.itemsize if data else 0


def _allow_one_process() -> None:
    # Not `catch_warnings`, which is unsafe beside another thread.
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
