"""A fast path that would change the result is switched off with one line, and the result is the reference loop's."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.parallel.test_gradients import assert_plain
from tests.support import live, tiny
from truetune import BadInput
from truetune.model.forward import attention


def step_with(folder, tmp_path, lengths, **keys):
    """Return the first step on samples of these lengths, after comparing it with the reference loop."""
    rows = tiny.token_rows(lengths)
    step = live.first_step(live.recipe(folder, tiny.write_jsonl(tmp_path / "d.jsonl", rows), **keys))
    assert_plain(step, folder, rows)
    return step


def test_a_model_without_traps_gets_every_path_in_silence(saved, tmp_path):
    step = step_with(saved("llama"), tmp_path, [9, 30])
    assert (step.paths.packed, step.paths.head is not None, step.notes) == (True, True, [])


def test_the_heads_scale_and_cap_are_measured(saved, tmp_path):
    assert step_with(saved("granite"), tmp_path, [9]).paths.head.scale == pytest.approx(1 / 1.7)
    assert step_with(saved("gemma2"), tmp_path, [9]).paths.head.cap == pytest.approx(2.5)


def test_a_leak_turns_packing_off_or_is_refused(saved, tmp_path):
    assert step_with(saved("lfm2"), tmp_path, [9, 30]).notes == [
        "Packing is off, so samples of similar length are padded to one batch: a sample would see the one before it."
    ]
    with pytest.raises(BadInput, match=r"data\.packing is true, but"):
        step_with(saved("lfm2"), tmp_path, [9, 30], data__packing=True)


@pytest.mark.parametrize(("longest", "packed"), [(32, True), (33, False), (90, False)])
def test_a_switch_of_rotary_scaling_counts_once_the_data_reaches_it(saved, tmp_path, longest, packed):
    paths = step_with(saved("phi3"), tmp_path, [9, 30, longest, 14]).paths
    assert paths.batching == ("packed" if packed else "single")


def test_a_model_that_leaks_gets_samples_of_similar_length_in_one_batch(saved, tmp_path):
    step = step_with(saved("mamba"), tmp_path, [40, 9, 38, 10, 35, 9, 37])
    assert (step.paths.batching, step.micro_batches) == ("padded", 2)


def test_a_threshold_on_the_place_in_the_row_counts_too(saved, tmp_path):
    folder = saved("llama4_text", floor_scale=100)
    assert step_with(folder, tmp_path, [9] * 8).paths.packed
    assert not step_with(folder, tmp_path, [9] * 16).paths.packed


def test_a_fault_in_our_attention_beyond_the_window_is_caught(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(attention.Mask, "_allows", lambda _, queries, keys: keys <= queries)
    assert step_with(saved("mistral"), tmp_path, [9, 20]).paths.packed
    assert not step_with(saved("mistral"), tmp_path, [9, 50]).paths.packed


@pytest.mark.parametrize("finish", [lambda logits: logits.clamp(-30, 30), lambda logits: logits.roll(1, -1)])
def test_an_unusual_head_keeps_its_own_logits(saved, tmp_path, monkeypatch, finish):
    forward = modeling_llama.LlamaForCausalLM.forward

    def unusual(self, **inputs):
        output = forward(self, **inputs)
        output.logits = finish(output.logits)
        return output

    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", unusual)
    step = step_with(saved("llama"), tmp_path, [9, 30])
    assert step.paths.head is None
    assert [note.partition(",")[0] for note in step.notes] == ["The chunked loss is off"]


def test_a_model_that_sees_ahead_is_refused(saved, tokens):
    with pytest.raises(BadInput, match="not causal"):
        live.first_step(live.recipe(saved("bert", is_decoder=False), tokens))


def test_an_invalid_fused_optimizer_is_not_used(saved, tokens, monkeypatch):
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *args, **kwargs: None)
    with live.assembled(live.recipe(saved("llama"), tokens)) as (_, trainer, notes):
        assert not trainer.optimizer.defaults["fused"]
        assert notes[0].startswith("Fused AdamW is off")
