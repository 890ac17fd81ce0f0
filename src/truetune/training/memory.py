"""A rank's memory: how much it has, how it is given back, and what to do when it runs out."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from truetune.errors import RunFailed, brief
from truetune.parallel.footprint import ENOUGH_TOKENS
from truetune.parallel.mesh import world
from truetune.private import torch as private_torch
from truetune.recipe.schema import Recipe, Train
from truetune.standalone import host
from truetune.training import heap

_TRIAL_BYTES = 32 << 20


def available(device: torch.device, neighbours: int | None = None) -> int:
    """Return the bytes for one of so many ranks on this machine; by default, of those that run.

    On a GPU that is what is free, since other programs may share it.
    """
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return host.total_memory() // (neighbours or int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def expand_segments(device: torch.device) -> None:
    """Let CUDA's allocator grow its segments, unless the user has chosen. Rows vary in size, which leaves holes."""
    if device.type != "cuda" or _is_allocator_chosen():
        return
    private_torch.configure_allocator("expandable_segments:True")
    try:
        torch.empty(_TRIAL_BYTES, dtype=torch.uint8, device=device)
    except RuntimeError:  # virtual GPUs may lack the driver calls for it
        private_torch.configure_allocator("expandable_segments:False")


def stop_expanding_segments() -> None:
    """Undo `expand_segments`, for a program that goes on after the run."""
    if not _is_allocator_chosen():
        private_torch.configure_allocator("expandable_segments:False")


def _is_allocator_chosen() -> bool:
    return any(map(os.environ.get, ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")))


def tune_for_loading(device: torch.device) -> None:
    """Set up the host's allocator before a rank builds its model."""
    if device.type == "cpu" and world()[1] > 1:
        heap.tune_for_shards()


def tune_for_steps(device: torch.device, train: Train) -> None:
    """Set up the host's allocator before a rank's first step. `train` has its memory settings resolved."""
    if device.type == "cpu" and world()[1] == 1:
        heap.tune_for_steps(train, ENOUGH_TOKENS["cpu"])


def release() -> None:
    """For what comes after the steps, which repeats too little to gain from kept blocks."""
    gc.collect()
    torch.cuda.empty_cache()
    heap.give_back()


@contextmanager
def naming_the_cure(recipe: Recipe, rank: int, longest: int) -> Iterator[None]:
    """`longest` is the number of tokens in the longest sample."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if private_torch.ran_out(error):
            raise RunFailed(f"Rank {rank} ran out of memory. {advice(recipe, longest)}\n{brief(error)}") from None
        raise


def advice(recipe: Recipe, longest: int) -> str:
    """Only what these settings leave to try, the cheapest first."""
    train, parallel = recipe.train, recipe.parallel
    tokens = 2 * longest + 2 if train.micro_batch_tokens == "auto" else train.micro_batch_tokens
    cures = {
        f"--train.micro_batch_tokens {max(longest, tokens // 2)}": tokens > longest,
        "--train.activation_checkpointing true": train.activation_checkpointing is not True,
        "--parallel.reshard_after_forward true, on several ranks": parallel.reshard_after_forward is not True,
        "--parallel.replicas 1": parallel.replicas > 1,
        "more ranks: `truetune plan --world N` lists the layouts that fit": True,
        f"a lower data.max_length (changes the result; the longest sample has {longest:,} tokens)": True,
        "--lora.rank 16 (changes the result)": not recipe.lora,
    }
    return "Try, in this order:" + "".join(f"\n  {cure}" for cure, is_left in cures.items() if is_left)
