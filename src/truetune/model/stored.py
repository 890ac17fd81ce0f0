"""Tensors on disk, read a part at a time."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from truetune.errors import BadInput, brief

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


def open_weights(files: Iterable[Path]) -> dict[str, Stored]:
    """Reads the headers only."""
    tensors: dict[str, Stored] = {}
    for path in files:
        try:
            if path.suffix == ".safetensors":
                file = safe_open(path, "pt")
                for name in file.keys():  # noqa: SIM118
                    data = file.get_slice(name)
                    shape = tuple(data.get_shape())
                    tensors[name] = Stored(shape, (data[:0] if shape else data[...]).dtype, data)
            else:
                state = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
                tensors |= {name: Stored.of(tensor) for name, tensor in state.items()}
        except Exception as error:
            raise BadInput(f"Cannot read the weights in {path}; is the file complete? {brief(error)}") from None
    return tensors
