"""Inputs from which something could vanish, or change, without a word."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.support import tiny
from tests.support.data import exchange, load, texts
from truetune import BadInput
from truetune.data.chat import template


def file(name, text):
    """Write `text` to a file, as JSON unless it is a string, and return the name."""
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text if isinstance(text, str) else json.dumps(text, indent=1))
    return name


def test_the_files_of_a_folder_are_read_as_written_and_those_passed_over_are_named():
    file("set/train.csv", "question,answer\na,007\nb,3.10\n")
    file("set/extra.csv", "question,answer\nc,d\n")
    assert texts("set") == [exchange("a", "007"), exchange("b", "3.10")]
    assert "belong to no split: set/extra.csv" in load("set").remarks()[0]
    assert texts({"path": "set", "split": "train[:1]"}) == [exchange("a", "007")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.tsv", 'question\tanswer\nq1\t"To be\nq2\ta2\nq3\tit is 5"\nq4\ta4\n'),
        ("d.csv", 'question,answer\nq1,"To be\nq2,a2\nq3,a3\n'),
    ],
)
def test_a_stray_quotation_mark_swallows_no_rows(name, text):
    with pytest.raises(BadInput, match=r"line 2: a quotation mark .*, in a cell that runs on to line 4"):
        load(file(name, text), invalid="drop")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", "sentence,kind\nhello,text\nfoo,text\n", "the columns sentence, kind"),
        ("d.csv", "Export of FAQ\nFrage;Antwort\na;b\n", "the columns Frage, Antwort"),
        ("d.json", {"system": "S", "data": [{"question": "q", "answer": "a"}]}, "system stands beside the rows"),
        ("d.jsonl", '{"text": "T", "question": "Q", "answer": null}', "line 1: the reply is empty or null"),
        ("d.json", '{"question": "q"\n{"question": "q", "answer": "a"}\n', "line 1: not valid JSON"),
        ("d.txt", "abc\0de", "NUL"),
    ],
)
def test_what_could_be_misread_is_refused(name, content, message):
    with pytest.raises(BadInput, match=message):
        load(file(name, content))


def test_what_is_not_read_is_named():
    rows = [{"question": "q", "answer": "a"}]
    assert "Not read: licence" in load(file("d.json", {"licence": "MIT", "data": rows})).remarks()[0]
    assert texts(file("d.json", {"question": "Q", "answer": "A", "examples": rows})) == [exchange("Q", "A")]
    assert "not used: (column 2)" in load(file("d.csv", "question,,answer\na,lost,b\n")).readings()[0]
    assert "does not use thinkin" in load([rows[0] | {"chat_template_kwargs": {"thinkin": True}}]).remarks()[0]


def test_values_keep_their_meaning():
    assert texts(file("d.jsonl", json.dumps(tiny.chat("q", "a")["messages"]))) == [exchange("q", "a")]
    assert texts([tiny.chat("q", "Write </think> last.")]) == [exchange("q", "Write </think> last.")]
    pyarrow.parquet.write_table(
        pyarrow.table({"question": ["q"], "answer": pyarrow.array([0.1], "float")}), "d.parquet"
    )
    assert texts("d.parquet") == [exchange("q", "0.1")]
    squad = [{"q": "q", "answers": {"text": ["a"]}}]
    assert texts(squad, columns={"prompt": "q", "completion": "answers"}) == [exchange("q", "a")]


@pytest.mark.parametrize("flag", ["train", "loss"])
def test_other_trainers_flags_for_a_reply_that_is_only_context(flag):
    chat = tiny.chat("q", "a", "r", "b")
    chat["messages"][1][flag] = False
    assert [reply for _, reply in texts([chat])] == ["b<|im_end|>"]


def test_a_tool_call_keeps_its_arguments_under_any_name_or_is_refused():
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls))

    def chat(key):
        reply = {"role": "assistant", "tool_calls": [{"name": "f", key: {"x": 1}}]}
        return [{"messages": [{"role": "user", "content": "q"}, reply]}]

    assert texts(chat("args"), tokenizer) == texts(chat("input"), tokenizer) == [exchange("q", 'f{"x": 1}')]
    with pytest.raises(BadInput, match="has no arguments, but has kwargs"):
        load(chat("kwargs"), tokenizer)


def test_without_a_template_naming_the_columns_does_not_change_the_format():
    rows = [{"question": "Why?", "answer": "So"}]
    columns = {"prompt": "question", "completion": "answer"}
    assert texts(rows, tiny.tokenizer(None)) == texts(rows, tiny.tokenizer(None), columns=columns)
    assert texts(rows, tiny.tokenizer(None), chat_template="none") == [("Why?", "So<|im_end|>")]


def test_a_prompt_template_with_nothing_to_fill_in_is_an_error():
    with pytest.raises(BadInput, match=r"every column that data.prompt_template names is empty"):
        load([{"word": None, "answer": "a"}], prompt_template="Say {word}")


def test_a_huge_chat_is_refused_without_rendering_each_turn(monkeypatch):
    calls = []
    render = template.Template.render

    def counting_render(*args, **more):
        calls.append(1)
        return render(*args, **more)

    monkeypatch.setattr(template.Template, "render", counting_render)
    with pytest.raises(BadInput, match=r"line 1: its [\d,]+ characters are more tokens than data.max_length"):
        load([tiny.chat(*["word " * 25] * 4000)], max_length=256)
    assert len(calls) < 20
