import pytest

from tests.support import live, tiny
from truetune import BadInput
from truetune.data.prepare import prepare


def load(tmp_path, rows, **keys):
    path = tiny.write_jsonl(tmp_path / "d.jsonl", rows)
    return prepare(live.recipe("m", path, **keys), tiny.tokenizer(), tiny.VOCABULARY, print)


def test_only_replies_and_their_end_tokens_are_targets_although_pad_is_eos(tmp_path):
    sample = load(tmp_path, [tiny.chat("a?", "one", "b?", "two")]).train[0]
    assert tiny.tokenizer().decode(sample.labels[sample.labels != -100]) == "one<|im_end|>two<|im_end|>"


def test_tokenised_rows_are_trained_as_given(tmp_path):
    data = load(tmp_path, [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 6, 7], "labels": [9, -100, 8]}]).train
    assert [data[n].labels.tolist() for n in range(2)] == [[5, 6, 7], [9, -100, 8]]
    assert data.targets.tolist() == [2, 1]


@pytest.mark.parametrize(
    "row", [{"input_ids": [5, 331]}, {"input_ids": [5, -1]}, {"input_ids": [5, 6], "labels": [5, 999]}]
)
def test_an_id_outside_the_vocabulary_names_its_line(tmp_path, row):
    with pytest.raises(BadInput, match=r"d.jsonl line 2.*outside the model's vocabulary"):
        load(tmp_path, [{"input_ids": [5, 6]}, row])
