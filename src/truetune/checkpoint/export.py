"""Writing the live model as a transformers folder or a PEFT adapter. Every rank calls; the leader writes."""

import copy
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from truetune.checkpoint.run import write_json
from truetune.errors import RunFailed
from truetune.model import lora, structure
from truetune.model.mirror import whole
from truetune.model.structure import Model
from truetune.model.weights import WeightMap
from truetune.private import transformers as private_transformers

SHARD_BYTES = 2 << 30
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export_types(model: Model, weights: WeightMap, dtype: str) -> dict[str, torch.dtype]:
    """The type of each floating-point parameter in a full export. `model` has no adapters."""
    types = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.is_floating_point() and name in weights:
            is_kept = dtype == "source" or private_transformers.needs_fp32(model, name, DTYPES[dtype])
            types[name] = weights.stored_dtype(name) if is_kept else DTYPES[dtype]
    for group in structure.ties(model):
        types |= dict.fromkeys(group, next(types[name] for name in group if name in types))
    return types


@contextmanager
def published(folder: Path, is_leader: bool) -> Iterator[Path | None]:
    """A folder to fill, for the leader alone. It gets its name only once it is complete and on disk."""
    if not is_leader:
        yield None
        return
    aside = folder.with_name(f".{folder.name}.partial")
    try:
        shutil.rmtree(aside, ignore_errors=True)
        aside.mkdir()
        yield aside
        readable = aside.stat().st_mode & 0o666  # safetensors makes its files private
        for path in filter(Path.is_file, aside.rglob("*")):
            path.chmod(readable)
            with path.open("rb") as file:
                os.fsync(file.fileno())
        shutil.rmtree(folder, ignore_errors=True)
        aside.rename(folder)
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"Cannot write {folder}: {error}") from None


def write_weights(folder: Path | None, model: Model, weights: WeightMap, types: Mapping[str, torch.dtype]) -> None:
    """Under the source's names. Tensors that the model never loaded are carried over as they are."""
    live = structure.tensors(model)

    def gather(name: str) -> torch.Tensor:
        return whole(live[name]).to(types.get(name) or weights.stored_dtype(name))

    def stream() -> Iterator[tuple[str, torch.Tensor]]:
        for link in weights.links:
            yield from weights.as_stored(link, gather).items()
        if folder:
            yield from ((name, weights.stored[name].read()) for name in weights.unused)

    if folder:
        _write_shards(folder, stream())
    else:
        for _ in stream():
            pass


def write_adapter(folder: Path | None, model: Model, config: Any, base: str, revision: str | None) -> None:
    adapters = {name: tensor for name, tensor in structure.tensors(model).items() if lora.is_adapter(name)}
    gathered = {f"base_model.model.{name}": _on_host(whole(tensor)) for name, tensor in adapters.items()}
    if folder:
        save_file(gathered, folder / "adapter_model.safetensors", {"format": "pt"})
        config = copy.deepcopy(config)
        config.base_model_name_or_path, config.revision, config.inference_mode = base, revision, True
        config.target_modules = sorted(config.target_modules)
        config.save_pretrained(folder)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of its own, since safetensors refuses tensors that share memory."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _write_shards(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Holds one shard in memory at a time."""
    shards: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    total = filled = 0

    def flush() -> None:
        save_file(pending, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and filled + tensor.nbytes > SHARD_BYTES:
            flush()
            filled = 0
        pending[name] = _on_host(tensor)
        filled += tensor.nbytes
        total += tensor.nbytes
    flush()
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(number)).rename(folder / file)
        places |= dict.fromkeys(names, file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})
