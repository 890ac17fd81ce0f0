"""No template runs without end, and a long chat costs its length once wherever that gives the same result."""

import datetime
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.data import default_tokenizer, load, replies
from truetune import BadInput
from truetune.data.chat import encode, sandbox, turns
from truetune.data.chat.template import Template

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{%% set ns = namespace(x=%s) %%}{%% for _ in range(99) %%}{%% set ns.x = %s %%}{%% endfor %%}{{ ns.x }}"
RUNAWAYS = [
    LOOPS,
    "{% for a in range(99999) %}{% for b in range(99999) if not b %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(25) }}",
    "{% macro f(n) %}{{ f(n - 1, varargs, varargs) if n else varargs }}{% endmacro %}{{ f(60) }}",
    "{% set x = 'x' * 99999 %}{% for a in range(99999) %}{{ x ~ a }}{% endfor %}",
    DOUBLING % ("'x'", "ns.x + ns.x"),
    DOUBLING % ("'x'", "ns.x ~ ns.x"),
    DOUBLING % ("[1]", "ns.x + ns.x"),
    DOUBLING % ("1", "[ns.x, ns.x]"),
    DOUBLING % ("1", "dict(a=ns.x, b=ns.x)"),
    DOUBLING % ("3", "ns.x * ns.x"),
    DOUBLING % ("'xx'", "ns.x.replace('x', ns.x)"),
    DOUBLING % ("'xxx'", "ns.x | join(ns.x)"),
    "{{ 'x' * 10**9 }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ 'x' | center(1000000000) }}",
    "{{ 'x'.zfill(1000000000) }}",
    "{{ '%1000000000d' % 1 }}",
    "{{ '{:{}}'.format(1, 1000000000) }}",
    "{{ [1] | tojson(indent=1000000000) }}",
    "{{ range(99999) | map('center', 9999) | list }}",
    "{{ lipsum(1000000000) }}",
]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("text", RUNAWAYS)
def test_a_runaway_template_is_stopped_on_any_thread_before_it_fills_the_memory(text, monkeypatch):
    monkeypatch.setattr(sandbox, "ALLOWANCE", 1000 if "for b" in text or "~ f" in text else 200_000)
    arguments = text + tiny.CHATML, default_tokenizer(), datetime.date.today(), ()
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(1) as thread, pytest.raises(BadInput, match="The chat template was stopped"):
            thread.submit(Template, *arguments).result()
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_template_that_runs_away_on_one_row_ends_the_run_although_invalid_rows_may_be_dropped():
    template = "{% if messages[0].content == 'go' %}" + LOOPS + "{% endif %}" + tiny.CHATML
    start = time.process_time()
    with pytest.raises(BadInput, match=r"takes more than 1,\d+,\d+ steps"):
        load([tiny.chat("q", "a"), *[tiny.chat("go", "a")] * 50], chat_template=template, invalid="drop")
    assert time.process_time() - start < 10


def test_few_but_slow_steps_are_stopped_by_the_clock(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1)
    slow = "{% set x = 'x' * 500000 %}{% for a in range(99999) %}{% set y = x.upper() %}{% endfor %}"
    with pytest.raises(BadInput, match=r"runs for more than 0\.1 seconds"):
        load([tiny.chat("q", "a")], chat_template=slow + tiny.CHATML)


def test_the_limits_grow_with_the_chat_and_leave_transformers_alone(monkeypatch):
    monkeypatch.setattr(sandbox, "ALLOWANCE", 1000)
    assert load([tiny.chat("word " * 2000, "a")]).train[0].targets == 2
    assert len(default_tokenizer().apply_chat_template([{}], chat_template="{{ 'x' * 5000 }}", tokenize=False)) == 5000


def long_chat(length):
    return tiny.chat(*(text for n in range(length) for text in (f"what is {n}?", f"it is {n}")))


def with_header(header, before=""):
    """Return ChatML with `header` after the role of each user message, and `before` at the start."""
    return before + tiny.CHATML.replace(
        "{{ m.role }}", "{{ m.role }}{% if m.role == 'user' %}" + header + "{% endif %}\n"
    )


LAST_QUESTION = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)
LINEAR = [
    tiny.CHATML,
    with_header("{{ loop.index }}{{ '!' if loop.index0 == 22 }}{{ loop.previtem.content if not loop.first }}"),
    with_header("{{ messages[0].content }}{{ messages[loop.index0 - 1].role if loop.index0 }}"),
    with_header("{{ loud(m.content) }}", "{% macro loud(text) %}{{ text | upper }}{% endmacro %}"),
    with_header("{{ 'long' if is_long }}", "{% set is_long = messages | length > 20 %}"),
    tiny.CHATML.replace("in messages", "in messages if m.role != 'system'"),
]
# Each of these writes an earlier turn differently once the chat has grown. A prompt and its reply agree.
DEPENDENT = [
    with_header("{{ '!' if loop.index0 == ns.last }}", LAST_QUESTION),
    with_header("{{ (loop.revindex + 1) // 2 }}"),
    with_header("{{ (messages | length + 1) // 2 }}"),
    with_header("{{ messages[loop.index0 + 6].content if messages[loop.index0 + 6] }}"),
    with_header("{{ messages[-1].content.strip('?').split()[-1] }}"),
    with_header("{{ size() }}", "{% macro size() %}{{ (messages | length + 1) // 2 }}{% endmacro %}"),
    with_header("{% set ns.n = ns.n + 1 %}{{ ns.n }}", "{% set ns = namespace(n=0) %}"),
    with_header("{{ next.next() }}", "{% set next = cycler(1, 2, 3) %}"),
    with_header("{{ '!' if found }}", "{% set found = 'what is 12?' in messages | map(attribute='content') %}"),
]


@pytest.mark.parametrize("template", LINEAR + DEPENDENT)
def test_each_prompt_of_a_long_chat_is_the_one_that_transformers_writes(template):
    tokenizer = tiny.tokenizer(template)
    row = long_chat(16)
    found = replies(load([row], tokenizer).train)
    assert len(found) == 16
    for number, (prompt, reply) in enumerate(found):
        before = row["messages"][: 2 * number + 1]
        assert prompt == tokenizer.apply_chat_template(before, add_generation_prompt=True, return_dict=False)
        assert tokenizer.decode(reply) == f"it is {number}<|im_end|>"


@pytest.fixture
def work(monkeypatch):
    """Return a list that collects the numbers of template steps and of tokenised characters."""
    counted = []
    run = sandbox.Program.run
    encode_all = encode.Encoder.encode_all

    def counting_run(*arguments):
        counted.append(run(*arguments))
        return counted[-1]

    def counting_encode(self, texts):
        counted.append(sum(map(len, texts)))
        return encode_all(self, texts)

    monkeypatch.setattr(sandbox.Program, "run", counting_run)
    monkeypatch.setattr(encode.Encoder, "encode_all", counting_encode)
    return counted


@pytest.mark.parametrize("template", [*LINEAR, "plain"])
def test_the_work_grows_in_step_with_the_chat(template, work):
    totals = []
    for length in (50, 150):
        row = long_chat(length)
        if template == "plain":
            for message in row["messages"][::2]:
                message["content"] *= 30
        work.clear()
        load([row], chat_template=template)
        totals.append(sum(work))
    assert totals[1] < 3.5 * totals[0]


def test_a_chat_that_would_take_minutes_is_refused_at_once(work):
    with pytest.raises(BadInput, match=r"writes all the earlier turns again for each of its 2,000 replies.*\nSplit"):
        load([long_chat(2000)], chat_template=DEPENDENT[0])
    assert sum(work) < turns.MAX_STEPS / 20
    assert load([long_chat(2000)], chat_template=DEPENDENT[0], train_on="last").train


def test_the_samples_of_one_chat_have_a_limit_in_all(monkeypatch):
    monkeypatch.setattr(turns, "MAX_CHARACTERS", 5000)
    assert load([long_chat(20)]).train
    with pytest.raises(BadInput, match="need samples of their own, with more than 5,000 characters"):
        load([long_chat(20)], chat_template=DEPENDENT[0])
