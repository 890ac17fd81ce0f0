"""A rank's memory: how much it has, how it is given back, and what to do when it runs out."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from truetune.errors import RunFailed, brief
from truetune.parallel.footprint import ENOUGH_TOKENS
from truetune.private import torch as private_torch
from truetune.recipe.schema import Recipe, Train
from truetune.standalone import host

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_LARGE, _HUGE = 1 << 20, 32 << 20  # bytes; glibc takes no higher threshold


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
    if device.type != "cuda" or any(map(os.environ.get, ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))):
        return
    private_torch.configure_allocator("expandable_segments:True")
    try:
        torch.empty(_HUGE, dtype=torch.uint8, device=device)
    except RuntimeError:  # virtual GPUs may lack the driver calls for it
        private_torch.configure_allocator("expandable_segments:False")


def tune_allocator(train: Train) -> None:
    """By default glibc unmaps large blocks, and every activation pays for its pages anew: a sixth of a step.

    Keeping them leaves holes in the heap. So the more the resolved settings save memory, the fewer are kept.
    """
    if train.activation_checkpointing:
        _map_blocks(_LARGE)
    else:
        _map_blocks(_HUGE if int(train.micro_batch_tokens) < ENOUGH_TOKENS["cpu"] else None)


def release() -> None:
    """For what comes after the steps, which repeats too little to gain from kept blocks."""
    gc.collect()
    torch.cuda.empty_cache()
    _map_blocks(_LARGE, spare=_HUGE)
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def _map_blocks(smallest: int | None, spare: int = -1) -> None:
    """Blocks from that size on go back to the system when they are freed. So does the heap's top beyond `spare`."""
    if _HAS_GLIBC:
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, spare)
        libc.mallopt(mmap_max, 1 << 20 if smallest else 0)
        libc.mallopt(mmap_threshold, smallest or _HUGE)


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
