"""`truetune train --help` and `--help-all` list the recipe's keys, without importing torch."""

import re
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from truetune.cli.main import app
from truetune.recipe import keys, read
from truetune.recipe.schema import DataSource


def help_text(*words):
    result = CliRunner().invoke(app, ["train", *words])
    assert result.exit_code == 0, result.output
    return result.output


def entries(text):
    """Return the unwrapped text of each flag, by its name."""
    found = re.findall(r"^  --([\w.]+) (.*(?:\n   .*)*)", text, re.MULTILINE)
    return {name: " ".join(rest.split()) for name, rest in found}


def test_help_lists_the_common_keys_with_their_defaults():
    listed = entries(help_text("--help"))
    assert listed["train.batch_size"].endswith("[default: 16]")
    assert listed["seed"].endswith("[default: 0]")
    assert listed["data.overlong"].startswith("error|drop|truncate ")
    assert "2e-5" in listed["optimizer.lr"]
    assert "slurm.nodes" not in listed


def test_help_all_lists_every_key():
    text = help_text("--help-all")
    known = [key for key in keys.annotations() if not key.startswith(("data.train.", "data.validation."))]
    sections = {key.rpartition(".")[0] for key in known}
    assert set(entries(text)) - {"nproc"} == set(known) - sections
    for name in DataSource.model_fields:
        assert re.search(f"^  {name} [A-Za-z]", text.partition("Keys of a source")[2], re.MULTILINE)
    assert "](" not in text


@pytest.mark.parametrize("flag", ["--help", "--help-all"])
def test_help_ends_with_an_example_that_is_a_valid_recipe(flag):
    words = shlex.split(help_text("missing.yaml", flag).splitlines()[-1])
    assert words[:2] == ["truetune", "train"]
    assert read.from_arguments(words[2:]).lora.rank == 16


@pytest.mark.parametrize("flag", ["--help", "--help-all"])
def test_help_does_not_import_torch(flag):
    command = [sys.executable, "-X", "importtime", "-m", "truetune", "train", flag]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "truetune.recipe.schema" in imported
    assert not imported & {"torch", "transformers", "numpy"}
