"""Preference data is read as it is, and only its answers are targets."""

import json
from contextlib import nullcontext
from pathlib import Path

import pandas
import pytest

from tests.support import live, tiny
from tests.support.data import default_tokenizer, exchange, replies
from truetune.data.prepare import DataDigests, prepare
from truetune.data.render import Renderer
from truetune.data.samples import Preference

ASKED, GOOD = tiny.chat("q", "it is good")["messages"]
BAD = {"role": "assistant", "content": "it is bad"}
PAIR = {"prompt": "q", "chosen": "it is good", "rejected": "it is bad"}


def load(source, name="dpo", tokenizer=None, objective=None, **keys):
    """Prepare `source` for the objective `name`. `keys` are those of the data section."""
    if isinstance(source, list) and "path" not in source[0]:
        source = tiny.write_jsonl(Path("rows.jsonl"), source)
    keys = {f"data__{key}": value for key, value in {"train": source, **keys}.items()}
    keys |= {f"objective__{key}": value for key, value in {"name": name, **(objective or {})}.items()}
    recipe = live.recipe("model", "", **keys)
    tokenizer = tokenizer or default_tokenizer()
    renderer = Renderer(recipe.data, tokenizer, [tokenizer.eos_token_id])
    vocabulary = max(tiny.VOCABULARY, len(tokenizer))
    return prepare(recipe, DataDigests.of(recipe.data), renderer, vocabulary, lambda _: nullcontext(lambda _: None))


def texts(source, name="dpo", tokenizer=None, **keys):
    """Return the text before each run of targets, and its own text."""
    tokenizer = tokenizer or default_tokenizer()
    return [tuple(map(tokenizer.decode, pair)) for pair in replies(load(source, name, tokenizer, **keys).train)]


def as_csv(rows):
    pandas.DataFrame(rows).to_csv("d.csv", index=False)
    return "d.csv"


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


SHAPES = {
    "strings": PAIR,
    "lists": {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    "repeated prompt": {"prompt": [ASKED], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "implicit": {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "sharegpt": {"conversations": [sharegpt(ASKED)], "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
    "alpaca": {"instruction": "q", "input": "", "chosen": "it is good", "rejected": "it is bad"},
    "openai": {"input": {"messages": [ASKED], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "hh": {"chosen": "\n\nHuman: q\n\nAssistant: it is good", "rejected": "\n\nHuman: q\n\nAssistant: it is bad"},
    "orca": {"system": "", "question": "q", "chosen": "it is good", "rejected": "it is bad"},
    "ultrafeedback": {"prompt": "q", "prompt_id": "a1", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}
    | {"messages": [ASKED, GOOD], "score_chosen": 1.0, "score_rejected": 0.0},
    "other names": {"Prompt": "q", "Chosen Response": "it is good", "responseRejected": "it is bad"},
}
BOTH = [exchange("q", "it is good"), exchange("q", "it is bad")]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_pair(shape):
    row = SHAPES[shape]
    as_json = {name: value if isinstance(value, str) else json.dumps(value) for name, value in row.items()}
    assert texts([row]) == BOTH
    assert texts(as_csv([row])) == BOTH
    assert texts(as_csv([as_json])) == BOTH
    for name in ("dpo", "kto"):
        assert [sample.preference for sample in load([row], name).train] == [Preference.CHOSEN, Preference.REJECTED]


@pytest.mark.parametrize("labels", [(True, False), (1, 0), (1.0, 0.0), ("TRUE", "FALSE"), ("yes", "no"), (1, -1)])
def test_labels_are_read_as_tables_save_them(labels):
    answers = list(zip((GOOD, BAD), labels, strict=True))
    for rows in (
        [{"prompt": "q", "completion": answer["content"], "label": label} for answer, label in answers],
        [{"prompt": [ASKED], "completion": [answer], "label": label} for answer, label in answers],
        [{"messages": [ASKED, answer], "kto_tag": label} for answer, label in answers],
    ):
        for source in (rows, as_csv(rows)):
            assert load(source, "kto").train.is_chosen.tolist() == [True, False]
        assert texts(rows, "kto") == BOTH
