"""Opens a model's weight files lazily, so that a tensor is read from disk one slice at a time."""

import os
import pickle
import weakref
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from truetune.errors import BadInput, one_line

_REMAP_AFTER_BYTES = 32 << 20  # a file is mapped anew once this much has been read from it
Part = tuple[slice, ...]  # a slice for each leading dimension of a tensor; () is the full tensor


@dataclass(frozen=True)
class Stored:
    """A tensor in a model's weight files. Its shape and dtype are known without reading its data."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    data: Any  # anything that returns a tensor when it is sliced, usually a memory map

    def read(self, part: Part = ()) -> torch.Tensor:
        """Return a part of the tensor, or all of it."""
        return self.data[part or ...]

    def meta(self) -> torch.Tensor:
        """Return a meta tensor of the same shape and dtype."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    @staticmethod
    def of(tensor: torch.Tensor) -> "Stored":
        """Wrap a tensor that is already loaded or mapped."""
        return Stored(tuple(tensor.shape), tensor.dtype, tensor)


class _File:
    """An open safetensors file.

    Pages that were read count towards the process's memory for as long as their memory map exists. So the file is
    mapped again after every `_REMAP_AFTER_BYTES`, and the old map is freed once no tensor refers to it.
    """

    def __init__(self, path: Path) -> None:
        # Later maps are opened through this descriptor, so they read the same file even if `path` has been replaced.
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._map = safe_open(path, "pt")
        self._bytes_read = 0

    def tensors(self) -> Iterator[tuple[str, Stored]]:
        """Yield each tensor of the file with its name."""
        for name in self._map.keys():  # noqa: SIM118
            data = self._map.get_slice(name)
            shape = tuple(data.get_shape())
            dtype = (data[:0] if shape else data[...]).dtype  # an empty slice reads no data
            yield name, Stored(shape, dtype, _LazyTensor(self, name))

    def read(self, name: str, part: Any) -> torch.Tensor:
        """Return a slice of the tensor `name`."""
        tensor = self._map.get_slice(name)[part]
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _REMAP_AFTER_BYTES:
            path = f"/dev/fd/{self._descriptor}"
            if Path(path).exists():
                self._map = safe_open(path, "pt")
                self._bytes_read = 0
        return tensor


@dataclass(frozen=True)
class _LazyTensor:
    """One tensor of a `_File`. Indexing it reads that slice from the file."""

    file: _File
    name: str

    def __getitem__(self, part: Any) -> Any:
        return self.file.read(self.name, part)


def open_weights(files: Iterable[Path]) -> dict[str, Stored]:
    """Return the tensors in the weight files by name, reading only the headers.

    A file in the format of torch before 1.6 cannot be mapped, so it is read in full.
    """
    tensors: dict[str, Stored] = {}
    for path in files:
        try:
            if path.suffix == ".safetensors":
                tensors.update(_File(path).tensors())
            else:
                state = torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
                tensors |= {name: Stored.of(tensor) for name, tensor in state.items()}
        except Exception as error:
            # With `weights_only`, torch reports a pickled class or function as an unsupported "GLOBAL".
            if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                raise BadInput(
                    f"{path} contains Python objects beside its tensors, and loading those could run code. "
                    "Save the model's state_dict alone, best as model.safetensors."
                ) from None
            raise BadInput(f"Cannot read the weights in {path}; is the file complete? {one_line(error)}") from None
    return tensors
