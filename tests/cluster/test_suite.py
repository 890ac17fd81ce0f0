"""`truetune suite`. `make recipes` runs it on the shipped recipes."""

import signal
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from tests.cluster.cluster import until
from tests.support import live
from truetune import BadInput
from truetune.cli.suite import run_suite
from truetune.recipe import syntax
from truetune.suite.entries import chosen, read_suite
from truetune.suite.results import Result, as_junit


def suite_of(text):
    path = Path("suite.yaml")
    path.write_text(text)
    return read_suite(path)


def cases(path="report.xml"):
    """Return the failure types of each test case in a JUnit report."""
    found = ElementTree.parse(path).iter("testcase")
    return {case.get("name"): [child.get("type") for child in case if child.tag != "system-out"] for case in found}


def test_an_entry_goes_over_the_defaults_and_both_over_the_recipe():
    Path("r.yaml").write_text("{model: {name: m}, data: {train: d}, train: {batch_size: 3}, env: {A: r, B: r}}")
    first, second = suite_of("""
        defaults: {overrides: {train: {steps: 5}, seed: 1}, env: {B: 1.10}, time_limit_seconds: 9}
        recipes:
          - {name: a, recipe: r.yaml, overrides: {train.steps: 6}, env: {C: 007}, tags: [big]}
          - {name: b, recipe: r.yaml, time_limit_seconds: 4}
    """)
    recipe = first.load()
    assert (recipe.train.steps, recipe.train.batch_size, recipe.seed) == (6, 3, 1)
    assert recipe.env == {"A": "r", "B": "1.10", "C": "007"}
    assert (first.seconds, second.seconds, second.load().train.steps) == (9, 4, 5)
    assert [chosen([first, second], only) for only in (["big"], ["b"], ["b,a"])] == [[first], [second], [first, second]]
    with pytest.raises(BadInput, match="no entry has the name or tag 'bigg'"):
        chosen([first, second], ["bigg"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "recipes is required"),
        ("recipes: []", "recipes must not be empty"),
        ("recipes: [r.yaml]", "entry 1 must hold keys and values"),
        ("recipes: [{name: ../a, recipe: r}]", "entry 1, name may have"),
        ("recipes: [{name: a, recipe: r, override: {}}]", "Did you mean overrides"),
        ("recipes: [{name: a, recipe: r}, {name: A, recipe: r}]", "a is given twice"),
        ("recipes: [{name: a, recipe: r, overrides: {train.steps: 1, train: {steps: 2}}}]", "steps is given twice"),
        ("recipes: [{name: a, recipe: r, overrides: {env.A: b}, env: {A: c}}]", "env.A is given twice"),
    ],
)
def test_an_invalid_file_is_refused_with_the_place(text, message):
    with pytest.raises(BadInput, match=message):
        suite_of(text)


def test_any_output_gives_legal_xml():
    (entry,) = suite_of("recipes: [{name: a, recipe: r}]")
    Path("report.xml").write_text(as_junit("s", [Result(entry, 1, 1, "<a>\x1b\udc80", "]]>\0\uffff&")]))
    assert ElementTree.parse("report.xml").find(".//failure").get("message").startswith("<a>\\x1b")


@pytest.mark.parametrize(
    ("code", "log", "outcome"),
    [
        (0, "Rehearsed: 6 checks passed.", "pass"),
        (0, "0: \x1b[33mRehearsed: 5 checks passed; 1 could not run.\x1b[0m", "pass"),
        (0, "Comparing gradients with a plain loop", "failed"),
        (0, "", "failed"),
        (-11, "Comparing gradients with a plain loop", "failed"),
        (3, "FAIL     the gradients   1   0\nerror: The rehearsal failed.", "check failed"),
    ],
)
def test_an_entry_passes_only_if_its_checks_came_to_an_end(code, log, outcome):
    (entry,) = suite_of("recipes: [{name: a, recipe: r}]")
    Path("a.log").write_text(log + "\n")
    result = Result.of(entry, code, 1, Path("a.log"))
    Path("report.xml").write_text(as_junit("s", [result]))
    failures = [] if outcome == "pass" else [outcome]
    assert (result.outcome, cases()["a"]) == (outcome, failures)


@pytest.fixture
def mixed(saved, tokens):
    """Write a suite of a hang, two kinds of bad input and a valid recipe."""
    Path("r.yaml").write_text(syntax.dump({"model": {"name": str(saved("llama"))}, "data": {"train": str(tokens)}}))
    Path("hang").mkdir()
    Path("hang/sitecustomize.py").write_text(
        "import os, signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "if not os.fork():\n    os.setsid()\n    open('orphan', 'w').write(str(os.getpid()))\ntime.sleep(300)"
    )
    entries = [
        {"name": "hang", "env": {"PYTHONPATH": str(Path("hang").absolute())}, "time_limit_seconds": 3},
        {"name": "typo", "overrides": {"train.stepz": 1}},
        {"name": "no-data", "overrides": {"data.train": "absent.jsonl"}},
        {"name": "sound"},
    ]
    Path("suite.yaml").write_text(syntax.dump({"recipes": [{"recipe": "r.yaml", **entry} for entry in entries]}))


@pytest.mark.long
def test_a_hang_or_a_failure_does_not_stop_the_rest(mixed):
    done = live.command("suite", "suite.yaml", "--only", "hang,typo,no-data", "--junit", "report.xml")
    assert (done.returncode, done.stderr) == (1, "error: 3 of 3 recipes did not pass.\n")
    assert cases() == {"hang": ["timed out"], "typo": ["bad input"], "no-data": ["bad input"]}
    assert "train.stepz is not a recipe key" in done.stdout
    assert orphan_is_gone()


def orphan_is_gone():
    orphan = int(Path("orphan").read_text())
    return not psutil.pid_exists(orphan) or psutil.Process(orphan).status() == psutil.STATUS_ZOMBIE


@pytest.mark.long
def test_a_closed_terminal_ends_the_entry_too(mixed):
    ignoring = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    with live.start("suite", "suite.yaml") as suite:
        signal.signal(signal.SIGHUP, ignoring)
        until(Path("orphan").exists)
        suite.send_signal(signal.SIGHUP)
        assert "Stopped by SIGHUP" in suite.communicate()[1]
    assert orphan_is_gone()


def test_a_folder_is_no_report(mixed):
    with pytest.raises(BadInput, match="names the folder"):
        run_suite(Path("suite.yaml"), [], False, None, Path())


@pytest.mark.long
def test_on_slurm_each_entry_is_a_job(cluster, mixed):
    done = live.command("suite", "suite.yaml", "--slurm", "--junit", "report.xml")
    assert done.returncode == 1
    assert cases() == {"hang": ["timed out"], "typo": ["bad input"], "no-data": ["bad input"], "sound": []}, done.stdout
    assert not cluster.jobs()
