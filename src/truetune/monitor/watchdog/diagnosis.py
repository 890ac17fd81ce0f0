"""From the ranks' evidence to the cause, in words. The first line is the verdict. Imports no torch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from truetune.errors import number_ranges
from truetune.monitor.watchdog.evidence import Collective, Evidence, Fate, Heartbeat, Report
from truetune.monitor.watchdog.mismatch import Mismatch, first_mismatch

K = TypeVar("K")
_SHOWN_FRAMES = 12
_SHOWN_GROUPS = 12


@dataclass(frozen=True)
class _Cause:
    ranks: list[int]
    verdict: str
    details: list[str]


def diagnose(evidence: Evidence, fates: Mapping[int, Fate], signals: Mapping[int, str] | None = None) -> str:
    """`fates` are of the ranks without a report. `signals` are those that ended ranks, where a launcher saw it."""
    reports, pulses = evidence.reports(), evidence.pulses()
    mute = {rank: pulse for rank, pulse in pulses.items() if rank not in reports}
    mismatch = first_mismatch(reports)
    cause = (
        (_of_mismatch(mismatch) if mismatch else None)
        or _of_failure(reports)
        or _of_silence(mute, fates, signals or {})
        or _of_crash(reports, pulses)
        or _of_standstill(reports)
        or _of_departure(reports)
        or _of_stuck_gpu(reports)
        or _of_deadlock(reports)
    )
    waiting = _grouped((r.waits_in.name, n) for n, r in reports.items() if r.waits_in and n not in cause.ranks)
    waits = [] if mismatch else [f"{_do(own, 'waits', 'wait')} in {name}" for name, own in waiting.items()]
    parts = ["; ".join([cause.verdict, *waits]), "\n".join(cause.details), "\n".join(places(reports, mute))]
    return "\n\n".join([*filter(None, parts), f"Each rank's stacks and recent collectives are in {evidence.path}"])


def places(reports: Mapping[int, Report], pulses: Mapping[int, Heartbeat]) -> list[str]:
    """A line for each set of ranks that are in the same place."""
    seen = [(f"{_at(pulse)}, when last heard of", rank) for rank, pulse in pulses.items()]
    for rank, report in reports.items():
        wait = report.waits_in
        seen.append((f"{_at(report)}, waiting in {_call(wait)}" if wait else _at(report), rank))
    lines = [f"  {ranks(own)}: {place}" for place, own in _grouped(sorted(seen, key=lambda pair: pair[1])).items()]
    return lines[:_SHOWN_GROUPS] + [f"  and {len(lines) - _SHOWN_GROUPS} more places"] * (len(lines) > _SHOWN_GROUPS)


def ranks(numbers: Iterable[int]) -> str:
    """Return text such as "rank 2", "ranks 0, 1, 3" or "ranks 0-6, 8"."""
    ordered = sorted(numbers)
    noun = "rank" if len(ordered) == 1 else "ranks"
    return f"{noun} {', '.join(number_ranges(ordered, shortest=4))}"


def _of_mismatch(mismatch: Mismatch) -> _Cause:
    (odd, own), (rest, theirs) = mismatch.odd, mismatch.rest
    details = []
    if (own.name, own.callers[:2]) == (theirs.name, theirs.callers[:2]):
        verdict = (
            f"{ranks(odd)} gave {own.name} {own.tensors} {_at(own)}; {ranks(rest)} gave it {theirs.tensors}; "
            f"it is called from {own.callers[0] if own.callers else 'torch'}"
        )
    else:
        verdict = (
            f"{ranks(odd)} skipped or added a collective {_at(theirs)}, and called {_call(own)}; "
            f"{ranks(rest)} called {_call(theirs)}"
        )
    for members, call in (mismatch.odd, mismatch.rest):
        details.append(f"Collective {call.number} of their group is {_call(call, False)} on {ranks(members)}:")
        details += [f"  {caller}" for caller in reversed(call.callers)]
    return _Cause(odd, verdict, details)


def _of_failure(reports: Mapping[int, Report]) -> _Cause | None:
    failures = {n: r.failure for n, r in reports.items() if r.failure and not r.failure.is_from_peer}
    if not failures:
        return None
    first = min(failures, key=lambda rank: reports[rank].time)
    alike = [rank for rank, failure in failures.items() if failure.summary == failures[first].summary]
    verdict = f"{ranks(alike)} failed {_at(reports[first])}: {failures[first].summary.removesuffix('.')}"
    # The verdict holds the message, unless that is long.
    details = failures[first].details.removesuffix(failures[first].summary).removeprefix(failures[first].summary)
    others = [f"Rank {rank} failed too: {failure.summary}" for rank, failure in failures.items() if rank not in alike]
    return _Cause(alike, verdict, [_hosts(reports[n].host for n in alike), *details.strip().splitlines(), *others])


def _of_silence(mute: Mapping[int, Heartbeat], fates: Mapping[int, Fate], signals: Mapping[int, str]) -> _Cause | None:
    if not mute:
        return None
    ends = {rank: _end(pulse, fates.get(rank, "gone"), signals.get(rank)) for rank, pulse in mute.items()}
    first = min(ends, key=lambda rank: ends[rank][0] == _TERMINATED)  # a launcher does that to the survivors
    alike, (verb, reason), pulse = [rank for rank in ends if ends[rank] == ends[first]], ends[first], mute[first]
    verdict = f"{ranks(alike)} {verb if len(alike) == 1 else verb.replace('was ', 'were ')} {_at(pulse)}"
    hosts = _hosts(mute[rank].process.host for rank in alike)
    return _Cause(alike, verdict, [f"{hosts} {reason}".strip(), *_native_stacks(pulse)])


_TERMINATED = "was ended by SIGTERM"


def _end(pulse: Heartbeat, fate: Fate, signal: str | None) -> tuple[str, str]:
    if pulse.last_words.startswith("Fatal"):
        return "crashed", ""
    if fate == "frozen":
        return "stopped", "The process is frozen, by a stop signal or a debugger."
    if signal == "SIGTERM" or (pulse.last_words and not pulse.last_words.startswith("Timeout")):
        return _TERMINATED, ""
    if fate == "silent" and pulse.last_words.startswith("Timeout"):
        return "stopped", "Native code holds Python's lock and does not return."
    if fate == "silent":
        return "stopped", "It gives no sign of life. The process or its machine is frozen, dead or cut off."
    hint = "The system may have run out of memory." if signal in (None, "SIGKILL") else ""
    return (f"was killed by {signal}", hint) if signal else ("was killed", f"It left no word. {hint}")


def _of_crash(reports: Mapping[int, Report], pulses: Mapping[int, Heartbeat]) -> _Cause | None:
    crashed = {rank: pulse for rank, pulse in pulses.items() if pulse.last_words.startswith("Fatal")}
    return _of_silence(crashed, {}, {}) if reports else None


def _of_standstill(reports: Mapping[int, Report]) -> _Cause | None:
    """Ranks that wait for nobody, and still do not move."""
    if not (stuck := [rank for rank, report in reports.items() if not report.waits_in]):
        return None
    first = reports[min(stuck, key=lambda rank: reports[rank].changes)]
    details = [f"{_hosts(reports[rank].host for rank in stuck)} No progress within parallel.timeout_seconds, here:"]
    for name, frames in first.stacks.items():
        if name == "training" or name.startswith(("native", "Dummy")):  # on a GPU, autograd has threads of its own
            details += [f"  {frame}" for frame in frames[-_SHOWN_FRAMES:]]
    return _Cause(stuck, f"{ranks(stuck)} stopped {_at(first)}", details)


def _of_departure(reports: Mapping[int, Report]) -> _Cause | None:
    """Ranks that have taken their pulses along, as at the end of a run."""
    members = {rank for report in reports.values() for group in report.groups.values() for rank in group}
    if not (left := sorted(members - reports.keys())):
        return None
    return _Cause(left, f"{ranks(left)} left the job {_at(next(iter(reports.values())))}", ["Look for an interrupt."])


def _of_stuck_gpu(reports: Mapping[int, Report]) -> _Cause | None:
    """Find ranks whose GPU has started none of the collectives that their host has queued, while other GPUs wait.

    Hosts run ahead of their GPUs, so under NCCL such a rank has made the same calls as its peers.
    """
    waits = {rank: report.waits_in for rank, report in reports.items() if report.waits_in}
    stuck = [rank for rank, call in waits.items() if call.gpu_state == "scheduled"]
    # Without NCCL's timing events, no collective ever counts as started.
    if not stuck or not any(call.gpu_state == "started" for call in waits.values()):
        return None
    call = waits[stuck[0]]
    hosts = _hosts(reports[rank].host for rank in stuck)
    details = [
        f"{hosts} The host has queued {_call(call, False)}, but the GPU has not finished the work before it.",
        "Look at that GPU with nvidia-smi, and for Xid errors in dmesg. The collective was queued here:",
        *(f"  {caller}" for caller in reversed(call.callers)),
    ]
    subject = f"the GPU of {ranks(stuck)} is" if len(stuck) == 1 else f"the GPUs of {ranks(stuck)} are"
    return _Cause(stuck, f"{subject} stuck {_at(call)}", details)


def _of_deadlock(reports: Mapping[int, Report]) -> _Cause:
    """Every rank waits. One that has gone further than a collective without joining it is at fault."""
    waits = _grouped(((r.waits_in.group, r.waits_in.number), n) for n, r in reports.items() if r.waits_in)
    for (group, number), waiting in sorted(waits.items(), key=lambda it: (reports[it[1][0]].changes, -len(it[1]))):
        members = reports[waiting[0]].groups.get(group, [])
        absent = [rank for rank in members if rank in reports and reports[rank].counts.get(group, 0) < number]
        if absent and (left := reports[waiting[0]].waits_in) and (other := reports[absent[0]].waits_in):
            details = [f"{_do(absent, 'waits', 'wait').capitalize()} in {_call(other)} instead. The others are here:"]
            details += [f"  {caller}" for caller in reversed(left.callers)]
            return _Cause(absent, f"{ranks(absent)} skipped {left.name} {_at(reports[waiting[0]])}", details)
    broken = [
        f"Rank {n}: {r.failure.summary}" for n, r in sorted(reports.items(), key=lambda it: it[1].time) if r.failure
    ]
    if not reports:
        return _Cause([], "the run ended without leaving any evidence", [])
    hint = "Each rank has made its call, so look at the network and the devices."
    return _Cause([], f"no rank is behind {_at(next(iter(reports.values())))}", [hint, *broken[:1]])


def _native_stacks(pulse: Heartbeat) -> list[str]:
    """faulthandler lists the training thread last, and each thread's innermost frame first."""
    blocks = [block.splitlines() for block in pulse.last_words.split("\n\n") if "most recent call first" in block]
    title = pulse.last_words.splitlines()[:1] if pulse.last_words.startswith("Fatal") else []
    return title + (blocks[-1][: _SHOWN_FRAMES + 1] if blocks else [])


def _at(place: Heartbeat | Report | Collective) -> str:
    return f"at step {place.step} in {place.phase}" if place.step else f"in {place.phase}, before the first step"


def _call(collective: Collective, with_caller: bool = True) -> str:
    tensors = f" of {collective.tensors}" if collective.tensors else ""
    return collective.name + tensors + (f" at {collective.callers[0]}" if with_caller and collective.callers else "")


def _do(numbers: list[int], singular: str, plural: str) -> str:
    return f"{ranks(numbers)} {singular if len(numbers) == 1 else plural}"


def _hosts(hosts: Iterable[str]) -> str:
    names = sorted(set(hosts))
    return f"On {', '.join(names[:8])}{' and others' * (len(names) > 8)}."


def _grouped(pairs: Iterable[tuple[K, int]]) -> dict[K, list[int]]:
    found = defaultdict(list)
    for key, rank in pairs:
        found[key].append(rank)
    return found
