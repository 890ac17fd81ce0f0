"""Checks that torch is new enough for several ranks. It does not import torch, so that `submit` stays quick."""

import re

from truetune.parallel.refusal import LayoutRefused

_OLDEST = (2, 13)


def require_torch_for(ranks: int, version: str) -> None:
    """Refuse more than one rank on a release of torch that is too old for it."""
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if ranks > 1 and release < _OLDEST:
        raise LayoutRefused(
            f"Several ranks need torch {_OLDEST[0]}.{_OLDEST[1]} or later, and this is {version}. Upgrade torch, or "
            "use one rank: --nproc 1, or under Slurm one node with slurm.ranks_per_node set to 1."
        )
