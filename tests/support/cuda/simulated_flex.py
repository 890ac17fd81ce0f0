"""Compiled FlexAttention on the simulated GPU: one launch, no matrix in memory, and only the blocks that are listed.

torch's own dense implementation does the arithmetic, while the counters stand still.
"""

from contextlib import contextmanager

import torch
from simulated_cuda import state
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops.flex_attention import (
    flex_attention,
    flex_attention_backward,
    sdpa_dense,
    sdpa_dense_backward,
)


def _with_kernels(graph, _):
    kernels = {flex_attention: _forward, flex_attention_backward: _backward}
    for node in graph.graph.nodes:
        if node.op == "call_function":
            node.target = kernels.get(node.target, node.target)
    graph.recompile()
    return make_boxed_func(graph)


backend = aot_autograd(fw_compiler=_with_kernels, partition_fn=min_cut_rematerialization_partition)


def _forward(query, key, value, score_mod, mask, *others):
    if min(query.shape[-1], value.shape[-1]) < 16:
        raise NotImplementedError("The embedding dimension of the query, key, and value must be at least 16")
    output = query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
    results = (output, *(query.new_empty(query.shape[:3], dtype=torch.float32) for _ in range(2)))
    with _one_launch() as computes:
        if computes:
            _fill(results, sdpa_dense(query, key, value, score_mod, _listed(mask), *others))
    return results


def _backward(query, key, value, output, sums, upstream, of_sums, score_mod, joint, mask, *others):
    if upstream is None:
        raise NotImplementedError("Inductor in torch 2.11 cannot compile this for an output that is unused")
    results = tuple(torch.empty_like(own) for own in (query, key, value))
    with _one_launch() as computes:
        if computes:
            inputs = (query, key, value, output, sums, upstream, of_sums, score_mod, joint)
            _fill(results, sdpa_dense_backward(*inputs, _listed(mask), *others)[:3])
    return *results, tuple(None for _ in others[2])


def _fill(results, values):
    for result, value in zip(results, values, strict=True):
        result.copy_(value)


def _listed(mask):
    """Return the mask with a rule that acts as the kernel does: it skips a block, masks it, or takes it whole."""

    def dense(counts, blocks):
        is_listed = torch.arange(blocks.shape[-1], device=blocks.device) < counts[0, 0, :, None]
        return torch.zeros_like(is_listed).scatter_(1, blocks[0, 0].long(), is_listed)

    is_partial, is_full, partial_by_key, full_by_key = (dense(*mask[n : n + 2]) for n in (2, 4, 6, 8))
    if not (is_partial.equal(partial_by_key.T) and is_full.equal(full_by_key.T)):
        raise RuntimeError("The tables by query and by key disagree, so a GPU would give the keys wrong gradients")
    if (is_partial & is_full).any():
        raise RuntimeError("A block is listed twice, so a GPU would count its keys twice")
    *_, rows, columns, rule = mask

    def is_seen(batch, head, query, key, *buffers):
        block = (query // rows, key // columns)
        return is_full[block] | (is_partial[block] & rule(batch, head, query, key, *buffers))

    return (*mask[:-1], is_seen)


@contextmanager
def _one_launch():
    """Count the block as one launch that takes no memory, and yield whether to compute."""
    kept = {name: getattr(state, name) for name, _ in state._fields_ if name != "allocated"}
    computes = not state.is_dry
    state.capacity, state.sync_mode = 1 << 62, 0
    try:
        yield computes
    finally:
        for name, value in kept.items():
            setattr(state, name, value)
        state.launches += 1
