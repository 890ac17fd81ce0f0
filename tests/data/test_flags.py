"""A key that speaks of the loss is obeyed or refused wherever it stands, and no other key is."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.support import tiny
from tests.support.data import load, texts
from truetune import BadInput

TOKENIZER = tiny.tokenizer(
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}[{{ c.function.name }}]{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def targets(rows, **keys):
    """Return the trained replies without their stop token."""
    return [reply.removesuffix("<|im_end|>") for _, reply in texts(rows, TOKENIZER, **keys)]


def chat(*middle, user=None):
    """Return a row with a question, the messages under test, and a last exchange whose reply is `right`."""
    messages = tiny.chat("q", "unused", "again", "right")["messages"]
    return {"messages": [messages[0] | (user or {}), *middle, *messages[2:]]}


def said(content="wrong", **keys):
    """Return an assistant message with extra keys."""
    return {"role": "assistant", "content": content, **keys}


def part(text, **keys):
    return {"type": "text", "text": text, **keys}


def call(name, **keys):
    """Return a tool call that is a message of its own."""
    return {"role": "tool_call", "content": json.dumps({"name": name, "arguments": {}}), **keys}


def listed(name, arguments=None, **keys):
    """Return a tool call for the `tool_calls` of a message."""
    return {"function": {"name": name, "arguments": arguments or {}}, **keys}


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("loss_mask", 0, 1),
        ("step_loss_mask", 0, 1),
        ("lossWeight", 0.0, 1.0),
        ("loss_scale", "0", "1"),
        ("trainable", False, True),
        ("Train-On", "false", "yes"),
        ("masked", True, False),
        ("mask_loss", True, False),
        ("no_loss", 1, 0),
        ("exclude_from_training", True, False),
        ("skip", True, False),
        ("ignore", 1, "0"),
        ("metadata", json.dumps({"weight": 0}), json.dumps({"weight": 1})),
        ("metadata", {"weight": 0}, {"weight": 1}),
    ],
)
def test_a_switch_is_obeyed_in_any_spelling_on_a_message_a_part_and_a_call(key, off, on):
    def rows(value):
        own = {key: value}
        return [
            chat(said(**own)),
            chat(said([part("wrong", **own)])),
            chat(said(None, tool_calls=[listed("f", **own)])),
        ]

    assert targets(rows(off)) == ["right"] * 3
    assert targets(rows(on)) == ["wrong", "right", "wrong", "right", "[f]{}", "right"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(said(train_detail=[{"begin_offset": 0, "train": False}])), "train_detail says what to train"),
        (chat(said(loss_mask=[0, 1])), "loss_mask says what to train"),
        (chat(said(mask=1)), "mask "),
        (chat(said(rl_weight=0)), "rl_weight says what to train"),
        (chat(said(loss_scale=2)), "loss_scale must be 0 or 1"),
        (chat(said(train_on_eos=False)), "train_on_eos asks for other targets"),
        (chat(said(weight=1, masked=True)), "flags disagree"),
        (chat(said([part("wrong", train=False), part("fine")])), "train leaves only a part"),
        (chat(said([part("wrong", weight=1)], weight=0)), "flags disagree"),
        (chat(said("text", tool_calls=[listed("f", weight=0)])), "weight leaves only a part"),
        (chat(said(weight=0), call("f", weight=1)), "message 3: the key weight"),
        (chat(said(), call("f", weight=0)), "message 3: the key weight"),
        (chat(call("f"), call("g", weight=0)), "message 3: the key weight"),
        (chat(said(), user={"train": True}), "train asks to train a user message"),
        (chat(said(), user={"content": [part("q", loss=True)]}), "loss asks to train a user message"),
        (chat(call("f"), {"role": "tool", "content": "r", "masked": False}), "masked asks to train a tool message"),
        (chat(said()) | {"weight": 0.5}, "weight must be 0 or 1"),
        (chat(said()) | {"loss_mask": [0, 0, 0, 1]}, "loss_mask says what to train"),
        (chat(said()) | {"cleared_for_training": False}, "cleared_for_training says what to train"),
        (chat(said()) | {"mask": "System,Assistant"}, "mask says what to train"),
        (chat(said()) | {"train_on_inputs": True}, "train_on_inputs asks for other targets"),
        ({"prompt": "q", "completion": "a", "curriculum_weight": 0.2}, "curriculum_weight says what to train"),
        ({"text": "a b", "info": {"loss_weight": 3}}, "info.loss_weight must be 0 or 1"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_its_key(row, message):
    with pytest.raises(BadInput, match=r"line 1: .*" + message) as caught:
        targets([row])
    assert "data.invalid" not in str(caught.value)


@pytest.mark.parametrize("row", [tiny.chat("q", "a"), {"prompt": "q", "completion": "a"}, {"text": "b a"}])
def test_a_row_that_a_column_switches_off_is_never_trained(row):
    rows = [tiny.chat("q", "right") | {"weight": 1}, row | {"Sample Weight": "0"}]
    with pytest.raises(BadInput, match="line 2: its column Sample Weight says that it is not to be trained"):
        targets(rows)
    assert targets(rows, invalid="drop") == ["right"]


def test_harmless_keys_change_nothing():
    columns = {"weight_kg": 0.5, "train_station": "Oslo", "train_index": 0, "birth_weight": 3.2, "hair_loss": True}
    columns |= {"weight": "heavy", "training": None, "train_on_inputs": False, "label": "sport", "constraint": 0}
    columns |= {"parcel": {"weight": 12}, "loss_mask": [0, 1, 0, 1], "target": 0, "gradient": 0.1}
    columns |= {"mask": "User,System", "loss": 1.73, "nll_loss": 0.3}
    rows = [
        chat(said()) | columns,
        chat(
            said(id=7, value=0.9, label=0, weight_kg=0, training_set="v2", weight=None),
            user={"weight": 0, "masked": True},
        ),
        chat(said([part("wr", weight=1), part("ong", train=None)])),
    ]
    assert targets(rows) == ["wrong", "right"] * 3
    tools = [{"name": "f", "parameters": {"properties": {"weight": {"default": 0}}}}]
    result = {"role": "tool", "content": {"weight": 0}}
    row = chat(said(None, tool_calls=[listed("f", {"weight": 0})]), result) | {"tools": tools}
    assert targets([row]) == ['[f]{"weight": 0}', "right"]


@pytest.mark.parametrize(
    "row",
    [
        chat(said()) | {"Weight": 72.5},
        chat(said()) | {"Weight": 0},
        chat(said()) | {"label": False},
        {"messages": chat(said())["messages"][:-1], "answer": "notes"},
        {"input_ids": [40, 41], "edge_mask": [1, 0]},
    ],
)
def test_a_column_that_means_something_else_can_be_ignored_as_the_error_says(row):
    with pytest.raises(BadInput, match=r"list it in data\.ignore_columns"):
        load([row])
    assert len(load([row], ignore_columns=["weight", "label", "answer", "edge_mask"]).train) == 1


def test_the_nulls_of_parquet_are_no_flags():
    rows = [chat(said(weight=0)) | {"weight": 1}, chat(said(), user={"train": False})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "d.parquet")
    assert targets("d.parquet") == ["right", "wrong", "right"]


def test_flags_are_judged_against_what_the_recipe_trains():
    assert load([chat(said(), user={"train": True})], train_on="all").train[0].labels.min() >= 0
    assert load([{"prompt": tiny.chat("q")["messages"], "completion": "a"}], train_on="all").train
    with pytest.raises(BadInput, match=r"its weight says not to train it, but data\.train_on is all"):
        load([chat(said(), user={"weight": 0})], train_on="all")


def test_joining_a_turn_loses_nothing():
    assert targets([chat(said("text"), call("f", reasoning_content="why"))])[0] == "(why)text[f]{}"
    assert targets([chat(said("text", thinking="a"), call("f", thinking="b"))])[0] == "(a\n\nb)text[f]{}"
    assert targets([chat(said(weight=0), call("f", weight=0))]) == ["right"]
    assert targets([chat(said(""), call("f", weight=0))]) == ["right"]
