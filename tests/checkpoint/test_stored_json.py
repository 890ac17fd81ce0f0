"""The JSON files of a run keep their values, and those of older runs are brought up to date."""

import json
import math
import os

import pytest

from truetune import BadInput, Recipe, Run
from truetune.checkpoint import manifest
from truetune.checkpoint.folder import RunInfo
from truetune.checkpoint.identity import Identity
from truetune.checkpoint.run import RUN_INFO, sealed
from truetune.verification.recording import RecordedOutputs

RECIPE = Recipe(model={"name": "m"}, data={"train": "d", "date": "2026-01-31"}, export={"dtype": "source"})
NOT_UTF_8 = os.fsdecode(b"caf\xe9")
IDENTITY = Identity([["d", "0"]], "1", "m", None, {"config.json": "2"})


def rewrite(path, without=(), **changes):
    """Remove and change keys of a JSON file, and seal it again."""
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(sealed(content | changes)))


def saved_manifest(run, identity=IDENTITY):
    written = manifest.Manifest(1, 2, 1, RECIPE, identity, None, [2], {"system": "Hi"}, {"vocab.json": "3"})
    manifest.checkpoint_path(run, 1).mkdir(parents=True)
    manifest.write(manifest.checkpoint_path(run, 1), written, {})
    return written


def test_a_manifest_keeps_a_file_name_that_is_not_utf_8(tmp_path):
    identity = Identity([[NOT_UTF_8, "0"]], "1", NOT_UTF_8, None, {NOT_UTF_8: "2"})
    written = saved_manifest(Run(tmp_path), identity)
    assert manifest.read(Run(tmp_path), 1).manifest == written


def test_an_old_manifest_gets_the_fields_and_the_default_that_came_later(tmp_path):
    run = Run(tmp_path)
    saved_manifest(run)
    rewrite(manifest.checkpoint_path(run, 1) / manifest.MANIFEST, without=("defaults", "habits", "tokenizer_files"))
    found = manifest.read(run, 1).manifest
    assert (found.prompt_stats, found.tokenizer_files, found.recipe.export.dtype) == ({}, {}, "auto")


def test_an_old_run_info_predates_the_models_own_balancing_loss(tmp_path):
    run = Run(tmp_path)
    written = RunInfo(RECIPE, IDENTITY, 2, False, [{"step": 1, "changes": ["seed"]}], "auto", False)
    written.write(run)
    assert RunInfo.of(run) == written
    rewrite(tmp_path / RUN_INFO, without=("asked_warmup", "predates_own_balance"))
    assert (RunInfo.of(run).asked_warmup, RunInfo.of(run).predates_own_balance) == (None, True)


def test_a_run_info_with_a_wrong_type_is_damaged(tmp_path):
    RunInfo(RECIPE, IDENTITY, 2, False, []).write(Run(tmp_path))
    rewrite(tmp_path / RUN_INFO, steps="many")
    with pytest.raises(BadInput, match="is damaged"):
        RunInfo.of(Run(tmp_path))


def test_recorded_outputs_keep_infinite_values_and_need_no_pictures():
    written = RecordedOutputs([[1, 2, 3]], [0.1], [[4]], [[-math.inf]], [[[0, 1], -math.inf, 1]], [None])
    content = json.loads(json.dumps(written.as_json()))
    assert list(content) == ["samples", "losses", "likeliest", "log_probabilities", "close_calls", "pictures"]
    del content["pictures"]
    assert RecordedOutputs.from_json(content, None) == written
