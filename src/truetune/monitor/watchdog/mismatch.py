"""Finds the first collective at which the ranks of a group made different calls."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from truetune.monitor.watchdog.evidence import Collective, Report

Side = tuple[list[int], Collective]  # some ranks, and the call that they made
_Calls = dict[int, Collective]  # each rank's call for one collective


@dataclass(frozen=True)
class Mismatch:
    """Two sets of ranks that made different calls for the same collective."""

    minority: Side
    majority: Side


def first_mismatch(reports: Mapping[int, Report]) -> Mismatch | None:
    """Return the earliest collective whose operation or tensors differ between ranks, or None."""
    collectives = _calls_by_collective(reports)
    mismatched = [key for key, calls in collectives.items() if _differ_in_arguments(calls)]
    if not mismatched:
        return None
    group, members, number = min(mismatched, key=lambda key: min(call.time for call in collectives[key].values()))
    # After a skipped call, the next ones go unnoticed for as long as their shapes happen to fit. Go back to the first.
    while _differ_in_callers(collectives.get((group, members, number - 1), {})):
        number -= 1
    calls = collectives[group, members, number]
    ranks_by_signature: dict[object, list[int]] = defaultdict(list)
    for rank, call in sorted(calls.items()):
        ranks_by_signature[_signature(call)].append(rank)

    def plausibility(ranks: list[int]) -> tuple[int, int]:
        return len(ranks), _precedents(reports[ranks[0]], calls[ranks[0]])

    minority, *_, majority = sorted(ranks_by_signature.values(), key=plausibility)
    return Mismatch((minority, calls[minority[0]]), (majority, calls[majority[0]]))


def _calls_by_collective(reports: Mapping[int, Report]) -> dict[tuple[str, tuple[int, ...], int], _Calls]:
    """Group the ranks' calls by the name of the process group, its members and the sequence number."""
    collectives: dict[tuple[str, tuple[int, ...], int], _Calls] = defaultdict(dict)
    for rank, report in reports.items():
        members = {group: tuple(ranks) for group, ranks in report.groups.items()}
        for call in report.collectives:
            if call.number:
                collectives[call.group, members.get(call.group, ()), call.number][rank] = call
    return collectives


def _differ_in_arguments(calls: _Calls) -> bool:
    return len({(call.name, call.tensors) for call in calls.values()}) > 1


def _differ_in_callers(calls: _Calls) -> bool:
    return len({tuple(call.callers[:2]) for call in calls.values()}) > 1


def _signature(call: Collective) -> object:
    return call.name, call.tensors, tuple(call.callers[:2])


def _precedents(report: Report, call: Collective) -> int:
    """Count how often the rank has made this call directly after the same previous call.

    Where two sets of ranks are equally large, the one with the more unusual sequence is blamed.
    """
    history = [other for other in report.collectives if other.group == call.group and other.number <= call.number]
    pairs = list(zip(map(_signature, history), map(_signature, history[1:]), strict=False))
    return pairs.count(pairs[-1]) if pairs else 0
