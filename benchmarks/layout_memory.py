"""Measures the memory of the fullest rank under each parallel axis, in MB. Linux only.

python -m benchmarks.layout_memory

Activations are the tensors kept for the backward pass at their peak, for micro-batches of 512 tokens: twice the
difference from 256 tokens, so that weights do not count. Loading and exporting are the peaks of the process's own
memory above that before assembly, without gradients and optimizer state.
"""

import os
import re
import tempfile
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", HF_HUB_DISABLE_PROGRESS_BARS="1")  # so that freed memory shows

import torch

from tests.layouts.matrix import layout_keys
from tests.support import live, tiny
from tests.support.ranks import on_ranks
from truetune import Recipe
from truetune.data.samples import Sample
from truetune.export import tensor_files
from truetune.model.values import local
from truetune.parallel.engine import Engine

_COMMON = {"hidden_size": 512, "num_hidden_layers": 16, "num_attention_heads": 8, "num_key_value_heads": 4}
_COMMON |= {"head_dim": 64, "vocab_size": 4096, "max_position_embeddings": 512, "tie_word_embeddings": False}
MODELS = {
    "llama": {**_COMMON, "intermediate_size": 1536},
    "mixtral": {**_COMMON, "intermediate_size": 384, "num_local_experts": 8},
}
LAYOUTS = [
    ("llama", 1, ""),
    ("llama", 4, ""),
    ("llama", 2, "tensor=2"),
    ("llama", 4, "tensor=4"),
    ("llama", 4, "tensor=4 sequence=1"),
    ("llama", 2, "pipeline=2"),
    ("llama", 4, "pipeline=4"),
    ("llama", 2, "context=2"),
    ("llama", 4, "context=4"),
    ("mixtral", 1, ""),
    ("mixtral", 2, "expert=2"),
    ("mixtral", 4, "expert=4"),
]


def own_memory() -> int:
    """Return this process's anonymous resident memory in bytes."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def peak(found: dict[str, int], name: str, baseline: int) -> Iterator[None]:
    """Record in `found[name]` the most memory above `baseline` that the process uses inside the block."""
    done = threading.Event()

    def watch() -> None:
        while not done.is_set():
            found[name] = max(found.get(name, 0), own_memory() - baseline)
            time.sleep(0.002)

    thread = threading.Thread(target=watch)
    thread.start()
    yield
    done.set()
    thread.join()


def kept_for_backward(engine: Engine, sample: Sample, tokens: int) -> int:
    """Return the peak bytes of the tensors saved for the backward pass, for micro-batches of `tokens` tokens."""
    holders = Counter()
    sizes = {}
    most = 0

    class Kept:
        def __init__(self, tensor: torch.Tensor) -> None:
            nonlocal most
            self.tensor = tensor.detach()
            storage = local(tensor).untyped_storage()
            holders[storage.data_ptr()] += 1
            sizes[storage.data_ptr()] = storage.nbytes()
            weakref.finalize(self, holders.subtract, [storage.data_ptr()])
            most = max(most, sum(sizes[place] for place in +holders))

    batch = engine.sharded_model.collate([Sample(sample.input_ids[:tokens], sample.input_ids[:tokens])])
    with torch.autograd.graph.saved_tensors_hooks(Kept, lambda kept: kept.tensor):
        engine.forward_backward([batch] * engine.mesh.pipeline.size, tokens)
    return most


def measure(recipe: Recipe, out: Path) -> list[int]:
    """Return this rank's bytes for parameters, optimizer state, activations, loading and exporting."""
    found = {}
    baseline = own_memory()
    with peak(found, "loading", baseline):
        assembled = live.assembled(recipe)
        job, trainer, _ = assembled.__enter__()
    engine = trainer.engine
    with peak(found, "exporting", baseline):
        folder = Path(tempfile.mkdtemp(dir=out)) if engine.mesh.is_rank_zero else None
        tensor_files.write_weights(folder, job.spec.base, trainer.reference_model.values, job.spec.weights, {})
    short, long = (kept_for_backward(engine, job.data.train[0], tokens) for tokens in (256, 512))
    trainer.optimizer.step()
    states = [tensor for state in trainer.optimizer.state.values() for tensor in state.values()]
    assembled.__exit__(None, None, None)
    held = [sum(local(tensor).nbytes for tensor in tensors) for tensors in (engine.parameters, states)]
    return [*held, 2 * (long - short), found["loading"], found["exporting"]]


def main(folder: Path) -> None:
    os.environ["TRUETUNE_CACHE"] = str(folder / "cache")
    data = tiny.write_jsonl(folder / "rows.jsonl", tiny.token_rows([512, 16]))
    for kind, sizes in MODELS.items():
        tiny.save(folder / kind, kind, **sizes)
    print(
        "| Model | Ranks | Layout | Parameters | Optimizer | Activations | Loading | Exporting |\n" + "|---" * 8 + "|"
    )
    for kind, ranks, layout in LAYOUTS:
        keys = {"train__activation_checkpointing": False, "parallel__reshard_after_forward": True}
        recipe = live.recipe(folder / kind, data, **keys, **layout_keys(layout))
        results = on_ranks(ranks, measure, recipe, folder, apart=True)
        cells = [f"{max(column) / 1e6:.0f}" for column in zip(*results, strict=True)]
        name = layout.replace("=1", "").replace(" ", ", ").replace("=", " ") or ("FSDP2" if ranks > 1 else "")
        print(f"| {' | '.join([kind, str(ranks), name, *cells])} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
