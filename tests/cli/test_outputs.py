"""No command replaces a file that it did not write as it is now."""

import json
import os
import shutil
import stat
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import live, tiny
from truetune.monitor import preview


@pytest.fixture(scope="module")
def trained(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = tiny.write_jsonl(folder / "tokens.jsonl", tiny.token_rows([5, 7]))
    return live.train(live.recipe(saved("llama"), data, output=str(folder / "run"), env={"THING": "private"})).path


@pytest.fixture
def data(saved, chats):
    """Return a function that runs `truetune data --jsonl OUT` and returns its exit code and output."""

    def run(out, *words, train=chats, model=None):
        return live.invoke(
            "data", "--model.name", model or saved("llama"), "--data.train", train, "--jsonl", out, *words
        )

    return run


@pytest.fixture(params=["data", "report", "suite"])
def write(request):
    """Return a function that runs a command with an output path and says if it wrote. Each `turn` has other content."""

    def run(out, turn=0):
        if request.param == "data":
            return request.getfixturevalue("data")(out, "--data.train.limit", turn + 1)[0] == 0
        if request.param == "report":
            return live.invoke("report", *[request.getfixturevalue("trained")] * (turn + 1), "--out", out)[0] == 0
        Path("suite.yaml").write_text(f"recipes: [{{name: entry{turn}, recipe: absent.yaml}}]")
        return live.invoke("suite", "suite.yaml", "--junit", out)[0] == 1

    return run


def test_a_file_of_the_users_is_kept_under_any_name(write, capsys):
    Path("mine").write_text("mine")
    Path("soft").symlink_to("mine")
    os.link("mine", "hard")
    Path("loop").symlink_to("loop")
    for name in ("mine", "soft", "hard", "loop", ".", "mine/inside", "x" * 300):
        assert not write(name)
    assert Path("soft").read_text() == Path("hard").read_text() == "mine"
    assert capsys.readouterr().err.count("error: ") == 7


def test_nobody_is_advised_to_remove_a_file_of_the_data(data, chats, capsys):
    Path("ds").mkdir()
    shutil.copy(chats, "ds/train.jsonl")
    assert data("ds/train.jsonl", train="ds")[0] == 2
    assert "ds/train.jsonl, which this command reads" in capsys.readouterr().err


def test_its_own_output_is_replaced_until_it_is_edited(write):
    assert write("out")
    first = Path("out").read_text()
    assert write("out", turn=1)
    second = Path("out").read_text()
    assert second != first
    for edited in (second + "mine\n", second.replace("1", "2"), second.partition("\n")[2]):
        Path("out").write_text(edited)
        assert not write("out", turn=1)
        assert Path("out").read_text() == edited


def test_an_empty_file_is_filled_through_its_link_and_stays_private(write):
    Path("empty").touch(0o600)
    Path("link").symlink_to("empty")
    assert write("link") and write("link", turn=1)
    assert Path("link").is_symlink() and Path("empty").read_text()
    assert stat.S_IMODE(Path("empty").stat().st_mode) == 0o600
    assert not list(Path().glob(".*.partial"))


def test_streams_are_written_to_and_stay_what_they_are(write, capfd):
    os.write(1, b"before\n")
    assert write("/dev/stdout")
    before, _, text = capfd.readouterr().out.partition("\n")
    assert before == "before"
    assert sum(text.count(start) for start in ("<!doctype", "<?xml", '{"source"')) == 1
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    try:
        assert write("pipe")
        assert os.read(reader, 9) == text.encode()[:9]
    finally:
        os.close(reader)
    assert Path("pipe").is_fifo()


def test_the_tokens_replace_no_data_recipe_or_weights(data, saved):
    Path("ds").mkdir()
    tiny.write_jsonl(Path("ds/train.jsonl"), tiny.sums(2))
    Path("recipe.yaml").write_text("seed: 1")
    model = shutil.copytree(saved("llama"), "model")
    for name in ("ds/train.jsonl", "recipe.yaml", "model/model.safetensors"):
        before = Path(name).read_bytes()
        assert data(name, "recipe.yaml", train="ds", model=model)[0] == 2
        assert Path(name).read_bytes() == before


@pytest.mark.parametrize("source", ["ds", "ds/*.jsonl", "ds/train.jsonl"])
def test_tokens_that_have_become_the_data_are_kept(data, source, capsys):
    Path("ds").mkdir()
    assert data("ds/train.jsonl")[0] == 0
    before = Path("ds/train.jsonl").read_text()
    assert data("ds/train.jsonl", train=source)[0] == 2
    assert "which this command reads" in capsys.readouterr().err
    assert Path("ds/train.jsonl").read_text() == before


def test_the_same_tokens_are_written_again_without_the_cache(data, monkeypatch, tmp_path):
    assert data("out.jsonl")[0] == 0
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "other"))
    assert data("out.jsonl")[0] == 0


def test_a_failure_half_way_keeps_the_earlier_tokens(data, monkeypatch):
    def fail(_, path):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    assert data("out.jsonl")[0] == 0
    before = sorted(Path().iterdir())
    monkeypatch.setattr(preview, "write_jsonl", fail)
    assert data("out.jsonl")[0] == 1
    assert len([json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]) == 12
    assert sorted(Path().iterdir()) == before


def test_a_sealed_junit_report_is_legal_xml():
    Path("suite.yaml").write_text("recipes: [{name: a, recipe: absent.yaml}]")
    assert live.invoke("suite", "suite.yaml", "--junit", "new/report.xml")[0] == 1
    assert ElementTree.parse("new/report.xml").find(".//failure").get("type") == "bad input"


def test_a_runs_own_report_keeps_edits_and_has_no_value_of_env(trained):
    report = shutil.copytree(trained, Path("copy")) / "report.html"
    assert live.invoke("report", "copy")[0] == 0
    assert "THING" in report.read_text() and "private" not in report.read_text()
    edited = report.read_text().replace("<body>", "<body>mine")
    report.write_text(edited)
    assert live.invoke("report", "copy")[0] == 2
    assert live.invoke("verify", "copy")[0] == 0
    assert Path("copy/earlier-report-1.html").read_text() == edited != report.read_text()
