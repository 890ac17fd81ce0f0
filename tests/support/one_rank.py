"""A pytest plugin for `make test-oldest`. It skips a test whose command asks for more ranks than this torch allows."""

from itertools import pairwise
from pathlib import Path

import pytest

from truetune.recipe import syntax

_COUNTING_OPTIONS = ("--nproc", "--nproc-per-node", "--nnodes", "--slurm.nodes", "--slurm.ranks_per_node")
_COUNTING_KEYS = ("nodes", "ranks_per_node")


def asked_ranks(words):
    """Return the largest number of ranks or nodes in a command's options, and in the recipe that it submits."""
    counts = [value for option, value in pairwise(words) if option in _COUNTING_OPTIONS]
    for verb, path in pairwise(words):
        if verb == "submit" and Path(path).is_file():
            slurm = syntax.load(Path(path).read_text()).get("slurm", {})
            counts += [slurm[key] for key in _COUNTING_KEYS if key in slurm]
    return max(map(int, counts), default=1)


@pytest.fixture(autouse=True)
def _commands_on_one_rank(monkeypatch):
    from tests.support import live, ranks  # they import torch, which has to wait for conftest.py

    start = live.start

    def start_or_skip(*arguments, launcher=(), **options):
        ranks.skip_unless_supported(asked_ranks([*launcher, *map(str, arguments)]))
        return start(*arguments, launcher=launcher, **options)

    monkeypatch.setattr(live, "start", start_or_skip)
