"""With frozen norms, the backward kernel of a block's first norm also adds the gradient of the residual connection."""

import gc
from collections import Counter

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.parallel.test_gradients import assert_plain
from tests.support import live
from tests.training.test_compile import Backend
from truetune.model import structure
from truetune.model.forward.fused.gpu import functions

pytestmark = pytest.mark.gpu
LORA = {"lora__rank": 4, "train__micro_batch_tokens": 70}


def checked_step(folder, tokens, rows, monkeypatch, change=None, **keys):
    """Return step 1, which has the plain gradients, and the norms' forward and backward launches in a micro-batch."""
    calls, liger = Counter(), functions.liger()
    names = ("norm_forward", "residual_norm_backward")
    with live.assembled(live.recipe(folder, tokens, **LORA, **keys)) as parts:
        for name in names:
            launcher = getattr(liger, name)
            monkeypatch.setattr(liger, name, lambda *args, name=name, own=launcher: calls.update([name]) or own(*args))
        if change:
            change(structure.blocks(parts[1].engine.sharded_model))
        step = live.step_of(*parts)
    assert step.micro_batches > 1
    assert_plain(step, folder, rows)
    return step, tuple(calls[name] / step.micro_batches for name in names)


@pytest.mark.parametrize(
    ("keys", "launches"),
    [
        pytest.param({}, (1, 1), marks=pytest.mark.long),  # The first block's input needs no gradient.
        (
            {"train__activation_checkpointing": True, "train__offload_activations": True, "train__tile_tokens": 16},
            (2, 1),
        ),
    ],
    ids=["kept", "recomputed"],
)
def test_a_narrowed_last_block_uses_the_kernel(saved, tokens, rows, monkeypatch, keys, launches):
    step, calls = checked_step(saved("llama"), tokens, rows, monkeypatch, **keys)
    assert (step.notes, calls, bool(step.paths.last_block)) == ([], launches, True)


def test_a_norm_that_does_not_read_the_blocks_input_is_left_alone(saved, tokens, rows, monkeypatch):
    forward = modeling_llama.LlamaDecoderLayer.forward
    monkeypatch.setattr(
        modeling_llama.LlamaDecoderLayer, "forward", lambda self, states, **rest: forward(self, 2 * states, **rest)
    )
    assert checked_step(saved("llama"), tokens, rows, monkeypatch)[1] == (0, 0)


def test_a_norm_that_gets_another_tensor_than_in_the_trial_pass_computes_its_own(saved, tokens, rows, monkeypatch):
    def change(blocks):
        norm = blocks[1].input_layernorm
        norm.register_forward_pre_hook(lambda _, args: -args[0])
        norm.register_forward_hook(lambda *args: -args[-1])

    assert checked_step(saved("llama"), tokens, rows, monkeypatch, change)[1] == (1, 1)


def test_a_kernel_with_a_wrong_sum_is_off(saved, tokens, rows, monkeypatch):
    right = functions.liger().residual_norm_backward
    monkeypatch.setattr(functions.liger(), "residual_norm_backward", lambda a, b, *rest: right(a, b * 1.001, *rest))
    step, calls = checked_step(saved("llama"), tokens, rows, monkeypatch)
    assert calls == (0, 0)
    assert step.notes == [
        "Fused GPU kernels are off for residual gradients, which is slower: it returns different values."
    ]


@pytest.mark.long
def test_compiled_blocks_do_without(saved, tokens, rows, monkeypatch):
    Backend(monkeypatch)
    step, calls = checked_step(saved("llama"), tokens, rows, monkeypatch, train__compile=True)
    assert (step.notes, calls) == ([], (0, 0))


def test_a_pass_that_breaks_off_before_the_norm_leaves_nothing(saved, tokens, simulator):
    def run_out(*_):
        raise torch.OutOfMemoryError

    with live.assembled(live.recipe(saved("llama"), tokens, **LORA)) as (job, trainer, _):
        engine = trainer.engine
        batches = engine.batcher.rank_batches(job.data.train).batches
        structure.blocks(engine.sharded_model)[1].input_layernorm.register_forward_pre_hook(run_out)
        gc.collect()
        before = simulator.allocated
        with pytest.raises(torch.OutOfMemoryError):
            engine.forward_backward(batches, 1)
        gc.collect()
        assert simulator.allocated <= before
