"""The diagnosis under NCCL, from flight recorder entries that are written here in the form of torch's."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from truetune.monitor.watchdog import snapshot
from truetune.monitor.watchdog.diagnosis import diagnose
from truetune.monitor.watchdog.evidence import Evidence
from truetune.parallel.activity import Activity
from truetune.private import recorder

MESH = SimpleNamespace(size=3, device=torch.device("cuda"), activity=Activity())
GROUPS = {"world": [0, 1, 2], "pair": [1, 2]}


def entry(state, number=1, name="nccl:all_reduce", group="world", p2p=0):
    return {
        "process_group": (group, "default_pg"),
        "profiling_name": name,
        "collective_seq_id": number,
        "p2p_seq_id": p2p,
        "is_p2p": bool(p2p),
        "input_dtypes": ["Float"],
        "input_sizes": [[5]],
        "frames": [{"filename": "engine.py", "line": 7, "name": "step"}],
        "state": state,
        "retired": False,
    }


def recorded(entries):
    """Return a patch under which the flight recorder contains these entries."""
    timed = [{**own, "time_created_ns": position} for position, own in enumerate(entries)]
    return mock.patch.multiple(recorder, _dumps=lambda *_, **__: [{"entries": timed}], groups=lambda: GROUPS)


@pytest.fixture
def diagnosis_of(tmp_path):
    """Return a function that diagnoses a hang from each rank's flight recorder entries."""

    def run(*of_ranks):
        evidence = Evidence(tmp_path)
        for rank, entries in enumerate(of_ranks):
            with recorded(entries):
                evidence.write_report(rank, snapshot.report(MESH, threading.get_ident()))
        return diagnose(evidence, {})

    return run


def test_the_gpu_that_has_not_started_a_collective_is_named(diagnosis_of):
    queued = [entry("scheduled", number) for number in range(3, 300)]  # more than a report keeps
    waiting = [entry("completed", 1), entry("started", 2), *queued]
    stuck = [entry("completed", 1), entry("scheduled", 2), *queued]
    verdict, details = diagnosis_of(waiting, stuck, waiting).split("\n", 1)
    assert verdict.startswith("the GPU of rank 1 is stuck ")
    assert verdict.endswith("; ranks 0, 2 wait in all_reduce")
    assert "engine.py:7 in step" in details


def test_a_gpu_that_waits_for_the_stuck_one_in_another_group_is_not_blamed(diagnosis_of):
    victim = [entry("scheduled"), entry("started", group="pair")]
    stuck = [entry("scheduled"), entry("scheduled", group="pair")]
    assert diagnosis_of([entry("started")], victim, stuck).startswith("the GPU of rank 2 is stuck ")


@pytest.mark.parametrize("state", ["started", "scheduled"])
def test_no_gpu_is_named_where_all_are_alike(diagnosis_of, state):
    assert diagnosis_of(*[[entry(state)]] * 3).startswith("no rank is behind")


def test_gloo_s_states_say_nothing_about_a_gpu(diagnosis_of):
    elsewhere = [entry("scheduled", name="gloo:all_gather", group="pair")]
    assert diagnosis_of([entry("started")], [entry("started")], elsewhere).startswith("rank 2 skipped all_reduce")


@pytest.mark.parametrize(("state", "is_waiting"), [("completed", False), ("started", True)])
def test_a_batched_send_ends_with_its_batch(state, is_waiting):
    with recorded([entry("scheduled", name="nccl:send 0->1", p2p=1), entry(state, name="nccl:coalesced", p2p=1)]):
        assert snapshot.is_waiting(MESH, []) == is_waiting
