"""Sharded safetensors, written a tensor at a time. The library's own writer needs a whole file's tensors at once."""

import json
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save

from truetune.errors import RunFailed, some
from truetune.files.durable import write_json

SHARD_BYTES = 4 << 30


def write_shards(
    folder: Path, headers: Mapping[str, torch.Tensor], tensors: Iterable[tuple[str, torch.Tensor]]
) -> None:
    """`headers` gives the shape and type of each tensor to come. All must come, in any order."""
    shards = _split(headers)
    places: dict[str, tuple[str, int]] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        places |= {name: (file, start) for name, start in _write_header(folder / file, names, headers).items()}
    if len(shards) > 1:
        size, files = sum(header.nbytes for header in headers.values()), {n: file for n, (file, _) in places.items()}
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})

    for name, tensor in tensors:
        if name not in places or (tensor.shape, tensor.dtype) != (headers[name].shape, headers[name].dtype):
            raise RunFailed(f"{name} is not the tensor that the export's header announced.")
        file, start = places.pop(name)
        with (folder / file).open("r+b") as stream:
            stream.seek(start)
            stream.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    if places:
        raise RunFailed(f"The export would lack {some(places)}.")


def _split(headers: Mapping[str, torch.Tensor]) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    filled = 0
    for name, header in headers.items():
        if filled and filled + header.nbytes > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += header.nbytes
    return shards


def _write_header(path: Path, names: list[str], headers: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Returns where in the file each tensor begins. The widest types come first, so that all are aligned."""
    spellings = {dtype: _spelling(dtype) for dtype in {headers[name].dtype for name in names}}
    entries, starts, end = {}, {}, 0
    for name in sorted(names, key=lambda name: -headers[name].element_size()):
        starts[name], end = end, end + headers[name].nbytes
        shape, dtype = list(headers[name].shape), spellings[headers[name].dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    return {name: 8 + len(text) + start for name, start in starts.items()}


def _spelling(dtype: torch.dtype) -> str:
    return json.loads(save({"any": torch.empty(0, dtype=dtype)})[8:])["any"]["dtype"]
