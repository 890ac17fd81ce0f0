"""Sharded safetensors, written a tensor at a time. The library's own writer needs a whole file's tensors at once."""

import json
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from huggingface_hub import StateDictSplit, constants, split_state_dict_into_shards_factory
from safetensors.torch import save

from truetune.errors import RunFailed, join_names
from truetune.files.durable import write_json

SHARD_BYTES = 4 << 30


def write_shards(
    folder: Path, headers: Mapping[str, torch.Tensor], tensors: Iterable[tuple[str, torch.Tensor]]
) -> None:
    """Write `tensors`, which may arrive in any order. `headers` has a meta tensor for each, and all must arrive."""
    split = split_into_shards(headers)
    pending: dict[str, tuple[str, int]] = {}  # the file and the offset of each tensor that is still to come
    for file, names in split.filename_to_tensors.items():
        for name, start in _write_header(folder / file, names, headers).items():
            pending[name] = (file, start)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / constants.SAFETENSORS_INDEX_FILE, index)

    for name, tensor in tensors:
        if name not in pending or (tensor.shape, tensor.dtype) != (headers[name].shape, headers[name].dtype):
            raise RunFailed(f"{name} is not the tensor that the export's header announced.")
        file, start = pending.pop(name)
        with (folder / file).open("r+b") as stream:
            stream.seek(start)
            stream.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    if pending:
        raise RunFailed(f"The export would lack {join_names(pending)}.")


def split_into_shards(headers: Mapping[str, torch.Tensor]) -> StateDictSplit:
    """Assign each tensor to a file of at most SHARD_BYTES, under the file names that transformers uses."""
    # `split_torch_state_dict_into_shards` measures storages, but a view is written as a tensor of its own size.
    return split_state_dict_into_shards_factory(
        dict(headers),
        get_storage_size=lambda header: header.nbytes,
        filename_pattern=constants.SAFETENSORS_WEIGHTS_FILE_PATTERN,
        max_shard_size=SHARD_BYTES,
    )


def _write_header(path: Path, names: list[str], headers: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Write a safetensors header, and return the offset in the file at which each tensor begins.

    The widest dtypes come first, so that every tensor is aligned.
    """
    dtype_names = {dtype: _safetensors_name(dtype) for dtype in {headers[name].dtype for name in names}}
    entries = {}
    starts = {}
    end = 0
    for name in sorted(names, key=lambda name: -headers[name].element_size()):
        starts[name] = end
        end += headers[name].nbytes
        shape = list(headers[name].shape)
        dtype = dtype_names[headers[name].dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    return {name: 8 + len(text) + start for name, start in starts.items()}


def _safetensors_name(dtype: torch.dtype) -> str:
    """Return the dtype's name in a safetensors header, by having the library write an empty tensor."""
    return json.loads(save({"any": torch.empty(0, dtype=dtype)})[8:])["any"]["dtype"]
