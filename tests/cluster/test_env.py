"""The recipe's `env` in real processes."""

import os
from pathlib import Path

import pytest

import truetune
from tests.support import live
from truetune.launch import environment
from truetune.recipe.variables import resolved

# Python imports this in every process. It notes what a rank's environment holds when torch is first asked for.
SPY = """
import os, sys

class Spy:
    def find_spec(self, name, *_):
        if name != "torch" or "RANK" not in os.environ:
            return None
        path = "seen-" + os.environ["RANK"]
        if not os.path.exists(path):
            with open(path, "w") as file:
                file.write(" ".join(os.environ.get(name, "unset") for name in ("A_TOKEN", "GROWN", "GONE")))

sys.meta_path.insert(0, Spy())
"""
VARIABLES = {"A_TOKEN": "${MINE}", "GROWN": "${GROWN}:b", "GONE": None}
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"


@pytest.fixture
def seen(tmp_path, monkeypatch):
    """Return a function that lists the variables that each rank had when it imported torch."""
    (tmp_path / "spy").mkdir()
    (tmp_path / "spy/sitecustomize.py").write_text(SPY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "spy"), prepend=os.pathsep)
    for name, value in {"MINE": "private", "GROWN": "a", "GONE": "here"}.items():
        monkeypatch.setenv(name, value)
    return lambda: [path.read_text() for path in tmp_path.glob("seen-*")]


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["nproc", pytest.param("torchrun", marks=pytest.mark.long)])
def test_env_reaches_every_rank_before_torch(seen, tokens, launcher):
    words = ["train", "--model.name", "./absent", "--data.train", tokens, "--env", str(VARIABLES).replace("None", "~")]
    if launcher == "nproc":
        done = live.command(*words, "--nproc", 2)
    else:
        done = live.command(*words, launcher=[*TORCHRUN.split(), "--local-addr", "127.0.0.1"])
    assert "absent" in done.stderr
    assert seen() == ["private a:b unset"] * 2


@pytest.mark.long
def test_from_python_it_reaches_a_fresh_rank_and_is_undone(seen, saved, tokens):
    run = truetune.train(live.recipe(saved("llama"), tokens, env=VARIABLES))
    assert seen() == ["private a:b unset"]
    assert (os.environ["GROWN"], os.environ["GONE"], "A_TOKEN" in os.environ) == ("a", "here", False)
    assert run.recipe.env == VARIABLES
    assert not [file for file in Path(run.path).rglob("*.*") if file.is_file() and b"private" in file.read_bytes()]


def test_a_caller_s_environment_is_put_back(seen):
    before = dict(os.environ)
    with environment.applied(VARIABLES) as late, environment.applied(VARIABLES) as again:
        assert (late, again, os.environ["GROWN"]) == (list(VARIABLES), [], "a:b")
    assert os.environ == before


def test_references_and_their_escape():
    assert resolved({"A": "$B $${B} ${B}"}, {"B": "${C}"}) == {"A": "$B ${B} ${C}"}
    with pytest.raises(truetune.BadInput, match=r"env\.A refers to B, which is not set"):
        resolved({"A": "${B}"}, {})
