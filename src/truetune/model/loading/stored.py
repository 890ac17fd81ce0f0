"""Tensors on disk, read a part at a time."""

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

_MAPPED_BYTES = 32 << 20
Part = tuple[slice, ...]  # of a tensor: a range for each leading dimension; () is all of it


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype
    data: Any  # a memory map that can be sliced

    def read(self, part: Part = ()) -> torch.Tensor:
        return self.data[part or ...]

    def meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    @staticmethod
    def of(tensor: torch.Tensor) -> "Stored":
        return Stored(tuple(tensor.shape), tensor.dtype, tensor)


class _File:
    """A safetensors file. What was read through a memory map stays in memory with it, so the map is renewed."""

    def __init__(self, path: Path) -> None:
        self._held = os.open(path, os.O_RDONLY)  # so that it is the same file each time
        weakref.finalize(self, os.close, self._held)
        self._map, self._read = safe_open(path, "pt"), 0

    def tensors(self) -> Iterator[tuple[str, Stored]]:
        for name in self._map.keys():  # noqa: SIM118
            data = self._map.get_slice(name)
            shape = tuple(data.get_shape())
            yield name, Stored(shape, (data[:0] if shape else data[...]).dtype, _Slices(self, name))

    def read(self, name: str, part: Any) -> torch.Tensor:
        tensor = self._map.get_slice(name)[part]
        self._read += tensor.nbytes
        if self._read > _MAPPED_BYTES and Path(again := f"/dev/fd/{self._held}").exists():
            self._map, self._read = safe_open(again, "pt"), 0
        return tensor


@dataclass(frozen=True)
class _Slices:
    file: _File
    name: str

    def __getitem__(self, part: Any) -> Any:
        return self.file.read(self.name, part)


def open_weights(files: Iterable[Path]) -> dict[str, Stored]:
    """Reads the headers only. A file in the format of torch before 1.6 cannot be mapped, so it is read whole."""
    tensors: dict[str, Stored] = {}
    for path in files:
        try:
            if path.suffix == ".safetensors":
                tensors.update(_File(path).tensors())
            else:
                state = torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
                tensors |= {name: Stored.of(tensor) for name, tensor in state.items()}
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                raise BadInput(
                    f"{path} holds Python objects beside its tensors, and loading those could run code. "
                    "Save the model's state_dict alone, best as model.safetensors."
                ) from None
            raise BadInput(f"Cannot read the weights in {path}; is the file complete? {one_line(error)}") from None
    return tensors
