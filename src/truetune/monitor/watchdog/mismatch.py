"""Finding where the ranks of a group first made different calls."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from truetune.monitor.watchdog.evidence import Collective, Report

Side = tuple[list[int], Collective]
_Calls = dict[int, Collective]  # one collective, as each rank made it


@dataclass(frozen=True)
class Mismatch:
    odd: Side
    rest: Side


def first_mismatch(reports: Mapping[int, Report]) -> Mismatch | None:
    made: dict[tuple[str, tuple[int, ...], int], _Calls] = defaultdict(dict)
    for rank, report in reports.items():
        members = {group: tuple(own) for group, own in report.groups.items()}
        for call in report.collectives:
            if call.number:
                made[call.group, members.get(call.group, ()), call.number][rank] = call
    unequal = [key for key, calls in made.items() if len({(c.name, c.tensors) for c in calls.values()}) > 1]
    if not unequal:
        return None
    group, ranks, number = min(unequal, key=lambda key: min(call.time for call in made[key].values()))
    # After a skipped call, the next ones pass unnoticed for as long as their shapes happen to fit.
    while len({tuple(call.callers[:2]) for call in made.get((group, ranks, number - 1), {}).values()}) > 1:
        number -= 1
    sides: dict[object, list[int]] = defaultdict(list)
    for rank, call in sorted((calls := made[group, ranks, number]).items()):
        sides[_kind(call)].append(rank)
    odd, *_, rest = sorted(sides.values(), key=lambda own: (len(own), _precedents(reports[own[0]], calls[own[0]])))
    return Mismatch((odd, calls[odd[0]]), (rest, calls[rest[0]]))


def _kind(call: Collective) -> object:
    return call.name, call.tensors, tuple(call.callers[:2])


def _precedents(report: Report, call: Collective) -> int:
    """How often the rank has made such a call after such a one. It decides where there is no majority."""
    own = [other for other in report.collectives if other.group == call.group and other.number <= call.number]
    pairs = list(zip(map(_kind, own), map(_kind, own[1:]), strict=False))
    return pairs.count(pairs[-1]) if pairs else 0
