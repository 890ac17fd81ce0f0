"""Each row format is detected and read, and an invalid row is reported with its line."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.support import tiny
from tests.support.data import exchange, load, texts
from truetune import BadInput

TOOLS = tiny.tokenizer(
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns]}


def calling(name, arguments):
    """Return a row whose reply is one tool call."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    }


@pytest.mark.parametrize(
    ("row", "row_format", "expected"),
    [
        (tiny.chat("q", "a") | {"system": "s"}, "OpenAI messages", exchange("q", "a", "s")),
        (tiny.chat([{"type": "text", "text": "q"}, {"type": "text", "text": "r"}], "a"), "OpenAI", exchange("qr", "a")),
        ({"messages": json.dumps(tiny.chat("q", "a")["messages"])}, "OpenAI messages", exchange("q", "a")),
        (sharegpt(("system", "s"), ("human", "q"), ("gpt", "a")), "ShareGPT", exchange("q", "a", "s")),
        ({"instruction": "q", "input": "i", "output": "a"}, "Alpaca", exchange("q\n\ni", "a")),
        ({"instruction": "q", "input": "", "output": "a", "system": "s"}, "Alpaca", exchange("q", "a", "s")),
        ({"prompt": "q", "completion": "a"}, "prompt and completion", exchange("q", "a")),
        ({"prompt": tiny.chat("q")["messages"], "completion": "a"}, "prompt and completion", exchange("q", "a")),
        ({"Question": "q", "Answer": 4, "id": 9}, "(Question, Answer); not used: id", exchange("q", "4")),
        ({"context": "c", "question": "q", "answers": {"text": ["a", "b"]}}, "SQuAD", exchange("c\n\nq", "a")),
        ({"ctx": "it", "endings": ["was", "is"], "label": "1"}, "HellaSwag", ("it", " is<|im_end|>")),
        ({"text": "a b"}, "plain text", ("a", " b<|im_end|>")),
    ],
)
def test_each_format_is_detected_and_named(row, row_format, expected):
    assert texts([row]) == [expected]
    assert row_format in load([row]).readings()[0]


@pytest.mark.parametrize("indent", [None, 1])
def test_squads_nested_file_gives_a_row_for_each_question(indent):
    paragraph = {"context": "c", "qas": [{"question": q, "answers": [{"text": q.upper()}]} for q in "ab"]}
    Path("d.json").write_text(json.dumps({"data": [{"paragraphs": [paragraph]}] * 2, "version": "1"}, indent=indent))
    assert texts("d.json") == [exchange("c\n\na", "A"), exchange("c\n\nb", "B")] * 2
    assert load("d.json").train.rows() == "d.json rows 1-4"


def test_alpaca_history_loses_no_turn():
    row = {"instruction": "c", "output": "C", "history": [["a", "A"], ["b", "B"]], "system": "s"}
    assert texts([row]) == texts([tiny.chat(*"aAbBcC") | {"system": "s"}])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "q", "output": "a", "text": "t"}, "{prompt: instruction, completion: output} or {text: text}"),
        ({"question": "q", "answer": "a", "solution": "s"}, "can be read in 2 ways"),
        (tiny.chat("q", "a") | {"input_ids": [3, 4]}, "{input_ids: input_ids} or {messages: messages}"),
        ({"a": "q", "b": "a"}, "no known format has the columns a, b"),
    ],
)
def test_where_the_columns_do_not_decide_the_key_is_asked_for(row, message):
    with pytest.raises(BadInput, match=r"data\.columns") as caught:
        load([row] * 20)
    assert str(caught.value).count(message) == 1


def test_columns_and_a_prompt_template_cover_the_rest():
    row = {"a": "q", "b": {"best": ["x"]}, "text": "{t}"}
    assert texts([row], columns={"prompt": "A", "completion": "b.best.0"}) == [exchange("q", "x")]
    keys = {"columns": {"completion": "a"}, "prompt_template": "{{{text}}} and {b.best.0}"}
    assert texts([row], **keys) == [exchange("{{t}} and x", "q")]
    with pytest.raises(BadInput, match=r"names the column txet, but the row has a, b, text\. Did you mean text\?"):
        load([row], columns={"text": "txet"})
    with pytest.raises(BadInput, match="match no row format"):
        load([row], columns={"prompt": "a"})


def test_each_source_may_have_columns_of_its_own():
    tiny.write_jsonl(Path("a.jsonl"), [{"x": "q", "y": "a"}])
    tiny.write_jsonl(Path("b.jsonl"), [tiny.chat("r", "b")])
    sources = [{"path": "a.jsonl", "columns": {"prompt": "x", "completion": "y"}}, "b.jsonl"]
    assert texts(sources) == [exchange("q", "a"), exchange("r", "b")]


def test_tool_calls_gain_no_nulls_and_keep_real_ones():
    found = texts([calling("f", {"a": 1, "z": None}), calling("g", {"b": "x"})], TOOLS)
    assert [reply for _, reply in found] == [
        '{"name": "f", "arguments": {"a": 1, "z": null}}<|im_end|>',
        '{"name": "g", "arguments": {"b": "x"}}<|im_end|>',
    ]


def test_parquets_filled_gaps_are_read_as_absent():
    rows = [calling("f", {"a": 1}), calling("g", {"b": "x"})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "d.parquet")
    assert texts("d.parquet", TOOLS) == texts(rows, TOOLS)


def test_tools_mean_the_same_as_strings_and_in_sharegpt():
    tools = [{"type": "function", "function": {"name": "f"}}]
    after = [{"role": "tool", "content": {"r": 2}}, {"role": "assistant", "content": "a"}]
    rows = [
        {"messages": calling("f", arguments)["messages"] + after, "tools": tools} for arguments in ({"a": 1}, '{"a":1}')
    ]
    turns = [("human", "q"), ("function_call", '{"name": "f", "arguments": {"a": 1}}'), ("observation", '{"r": 2}')]
    rows.append(sharegpt(*turns, ("gpt", "a")) | {"tools": json.dumps(tools)})
    first, second, third = (texts([row], TOOLS) for row in rows)
    assert first == second == third
    assert len(first) == 2


def test_tokenised_rows_are_trained_as_given():
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 6, 7], "labels": [9, -100, 8], "attention_mask": [1, 1, 1]}]
    data = load([*rows, {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}]).train
    assert [data[n].labels.tolist() for n in range(3)] == [[5, 6, 7], [9, -100, 8], [-100, -100, 7]]
    assert data.targets.tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 331]}, "token id 331 is outside the model's vocabulary"),
        ({"input_ids": [5, -1]}, "token id -1 is outside"),
        ({"input_ids": [5, 6], "labels": [5, 2**70]}, "is outside"),
        ({"input_ids": [5, 6], "labels": [5]}, "2 input_ids but 1 values in labels"),
        ({"input_ids": [5, 6.5]}, "whole numbers"),
        ({"input_ids": [5, 6], "labels": [5, -100]}, "no token is a target"),
        ({"input_ids": []}, "no token is a target"),
        ({"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}, "marks padding"),
        (tiny.chat("q", None), "message 2: the reply is empty or null"),
        (tiny.chat(None, "a"), "message 1: the user message is null"),
        (tiny.chat("q"), "no assistant message"),
        (tiny.chat([{"type": "audio"}], "a"), "content part of type audio"),
        (tiny.chat([{"type": "image_url"}], "a"), "it has an image, but the model takes none"),
        (tiny.chat("q", "<think>never closed"), "do not form one block"),
        (tiny.chat("q", "a<|im_end|>"), "spells <|im_end|>"),
        (sharegpt(("human", "q"), ("narrator", "a")), "the role 'narrator' is unknown"),
        (sharegpt(("gpt", "a")), "begins with a reply"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "must be 0 or 1"),
        (calling("f", "{broken"), "the arguments of f must be an object"),
        (calling("f", {}), "does not write tool calls"),
        ({"question": "q", "answer": None}, "the reply is empty or null"),
        ({"question": "q", "answer": ["a"]}, "answer must be text, not a list"),
        ({"context": "c", "question": "q", "answers": []}, "has no answer"),
        ({"ctx": "it", "endings": ["was"], "label": ""}, "is not the number of one of"),
    ],
)
def test_an_invalid_row_is_an_error_with_its_line_or_is_dropped_on_request(row, message):
    rows = [tiny.chat("q", "a"), row]
    with pytest.raises(BadInput, match=r"^rows\.jsonl line 2: ") as caught:
        load(rows)
    assert message in str(caught.value)
    ((remark, dropped),) = load(rows, invalid="drop").sources[0]["remarks"].items()
    assert (message in remark, dropped) == (True, [2])
