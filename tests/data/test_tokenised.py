"""Rows that arrive as tokens: every mask and boundary is obeyed, or the row is refused."""

from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.data import load
from truetune import BadInput

IDS = [40, 41, 42, 50, 51]
X = -100
END = 2
PAD = 3


@pytest.fixture(scope="module")
def padding():
    """Return a tokenizer with a token that only pads."""
    tokenizer = tiny.tokenizer(controls=["<pad>"])
    tokenizer.pad_token = "<pad>"
    return tokenizer


def samples(rows, tokenizer=None, **keys):
    """Return the tokens of each sample, and its labels after the first."""
    train = load(rows, tokenizer, **keys).train
    return [(train[n].input_ids.tolist(), train[n].labels[1:].tolist()) for n in range(len(train))]


@pytest.mark.parametrize(
    "marks",
    [
        {"attention_mask": [1, 1, 1, 2, 2]},
        {"seq_lengths": [3, 2], "attention_mask": [1] * 5},
        {"seq_lens": "[3, 2]"},
        {"position_ids": [0, 1, 2, 0, 1]},
        {"cu_seqlens": [0, 3, 5], "position_ids": [0, 1, 2, 0, 1]},
        {"cu_seq_lens_q": [0, 3, 5]},
        {"seq_start_id": [0, 3]},
        {"segmentIds": [0, 0, 0, 1, 1]},
        {"document_ids": [9, 9, 9, 4, 4]},
    ],
    ids=str,
)
def test_a_packed_row_is_split_into_its_samples(marks):
    assert samples([{"input_ids": IDS, **marks}]) == [([40, 41, 42], [41, 42]), ([50, 51], [51])]
    assert "not used" not in load("rows.jsonl").readings()[0]


def test_packed_samples_are_judged_one_by_one():
    row = {"input_ids": IDS, "seq_lengths": [3, 2], "labels": [X, X, X, 50, 51]}
    assert samples([row], max_length=3) == [([50, 51], [51])]
    assert "packed samples are dropped: they have no target" in load([row]).remarks()[0]


@pytest.mark.parametrize(
    "second", ["assistant_masks", "loss_mask", "Loss Mask", "assistant_tokens_mask", "response_mask", "loss_weights"]
)
def test_every_mask_applies(second):
    row = {"input_ids": IDS, "labels": [*IDS[:4], X], "completion_mask": [0, 0, 1, 1, 1], second: [1.0, 1, 0, 1, True]}
    assert samples([row]) == [(IDS, [X, X, 50, X])]


@pytest.mark.parametrize(
    "harmless",
    [
        {"id": 7, "label": "moss", "split": "train", "loss": 2.3, "weight": 1},
        {"length": 5, "seq_lengths": [5], "position_ids": [0, 1, 2, 3, 4], "document_ids": ["a", "b"]},
        {"special_tokens_mask": [1, 0, 0, 0, 1], "token_type_ids": [0, 0, 1, 1, 1], "padding_mask": [0] * 5},
        {"offsets": [[0, 1]] * 5, "label_names": ["a"] * 5, "label": 0},
    ],
    ids=str,
)
def test_other_columns_change_nothing(harmless):
    assert samples([{"input_ids": IDS, **harmless}]) == [(IDS, IDS[1:])]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"labels": ""}, "its labels is empty or null"),
        ({"labels": None}, "its labels is empty or null"),
        ({"labels": IDS, "completion_mask": None}, "its completion_mask is empty or null"),
        ({"loss_mask": []}, "0 values in loss_mask"),
        ({"loss_weights": [0, 0, 0.5, 1, 1]}, "only 0 and 1"),
        ({"weight": 0}, "not to be trained"),
        ({"sample_weight": 0.3}, "must be 0 or 1"),
        ({"seq_lengths": [3, 3]}, "do not add up"),
        ({"seq_lengths": [2, 3], "position_ids": [0, 1, 2, 0, 1]}, "disagree"),
        ({"position_ids": [0, 1, 7, 8, 9]}, "neither count up nor start again"),
        ({"attention_mask": [1, 2, 1, 2, 2]}, "a number comes back"),
    ],
    ids=str,
)
def test_a_row_whose_marks_cannot_be_obeyed_is_invalid(columns, message):
    with pytest.raises(BadInput, match=f"line 1: .*{message}"):
        load([{"input_ids": IDS, **columns}])


def test_an_empty_cell_is_no_labels_but_a_null_beside_a_mask_is_harmless():
    Path("d.csv").write_text('input_ids,labels\n"[40, 41]","[-100, 41]"\n"[50, 51]",\n')
    with pytest.raises(BadInput, match="line 3: its labels is empty"):
        load("d.csv")
    assert samples([{"input_ids": IDS, "labels": None, "loss_mask": [0, 0, 0, 0, 1]}]) == [(IDS, [X, X, X, 51])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"labels": [X, 42, 50, 51, END]}, "shifted already: each is the id of the next"),
        ({"labels": [41, 42, END, 51, X], "seq_lengths": [3, 2]}, "shifted already"),
        ({"labels": [X, 40, 41, 42, 50]}, "shifted already: each is the id of the previous"),
        ({"mask": [1, 1, 0, 0, 0]}, "its column mask may say which tokens to train"),
        ({"prompt_mask": [1, 1, 0, 0, 0]}, "its column prompt_mask"),
        ({"target_ids": [X, X, 42, 50, 51]}, "its column target_ids"),
        ({"prompt_length": 2}, "marks a prompt"),
        ({"input_ids": [40, 41, END, PAD, PAD]}, "ends in padding .* 2 of those"),
        ({"input_ids": [40, 41, 42, PAD]}, "ends in padding"),
        ({"input_ids": [40, 41, END, END, END]}, "ends in padding .* 2 of those"),
        ({"input_ids": [40, 41, END, 0, 0]}, "ends in padding"),
        ({"input_ids": [PAD, 40, 41], "labels": [X, X, 41]}, "begins with padding"),
    ],
    ids=str,
)
def test_rows_that_were_made_for_another_trainer_are_refused_whatever_is_dropped(padding, row, message):
    with pytest.raises(BadInput, match=f"line 2: .*{message}") as caught:
        load([{"input_ids": IDS}, {"input_ids": IDS, **row}], padding, invalid="drop")
    assert "data.invalid" not in str(caught.value)


def test_an_end_token_and_padding_that_is_no_target_are_fine(padding):
    rows = [{"input_ids": [40, END, 41, END]}, {"input_ids": [40, END, PAD, PAD], "labels": [40, END, X, X]}]
    assert load([*rows, {"input_ids": [7] * 4}], padding).train.targets.tolist() == [3, 1, 3]
    assert len(load([{"input_ids": [END, END, 40, END, END]}], tiny.tokenizer(bos_token="<|im_end|>")).train) == 1


def test_segments_that_are_a_prompt_and_its_reply_stay_one_sample():
    row = {"input_ids": IDS, "labels": [X, X, X, 50, 51], "segment_ids": [0, 0, 0, 1, 1]}
    assert samples([row]) == [(IDS, [X, X, 50, 51])]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"labels": [0, 0, 0, 1, 1]}, "labels contain 0 or 1 in the place of other tokens"),
        ({"labels": [0, 0, 0, 50, 51]}, "labels contain 0 or 1 in the place of other tokens"),
        ({"response_length": 2}, "response_length marks a prompt"),
        ({"prompt_ids": IDS[:3]}, "prompt_ids marks a prompt"),
        ({"exclude_from_training": True}, "exclude_from_training says that it is not to be trained"),
    ],
)
def test_other_ways_to_spare_tokens_are_not_overlooked(columns, message):
    with pytest.raises(BadInput, match=message):
        load([{"input_ids": IDS, **columns}])
