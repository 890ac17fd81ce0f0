"""Works out from the ranks' files why a job hung or died. This module does not import torch."""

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
    """The ranks to blame, a one-line verdict, and further lines of detail."""

    ranks: list[int]
    verdict: str
    details: list[str]


def diagnose(evidence: Evidence, fates: Mapping[int, Fate], signals: Mapping[int, str] | None = None) -> str:
    """Return the diagnosis as text, whose first line is the verdict.

    `fates` says what happened to the ranks without a report. `signals` names the signal that killed each rank, where
    a launcher saw it.
    """
    reports = evidence.reports()
    heartbeats = evidence.heartbeats()
    silent = {rank: heartbeat for rank, heartbeat in heartbeats.items() if rank not in reports}
    if mismatch := first_mismatch(reports):
        cause = _explain_mismatch(mismatch)
        waits = []
    else:
        # The first explanation that applies is used.
        cause = (
            _find_exception(reports)
            or _find_silent_ranks(silent, fates, signals or {})
            or _find_crash(reports, heartbeats)
            or _find_stalled_ranks(reports)
            or _find_departed_ranks(reports)
            or _find_stuck_gpu(reports)
            or _explain_deadlock(reports)
        )
        waits = _describe_waits(reports, cause.ranks)
    paragraphs = [
        "; ".join([cause.verdict, *waits]),
        "\n".join(cause.details),
        "\n".join(describe_positions(reports, silent)),
        f"Each rank's stacks and recent collectives are in {evidence.path}",
    ]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def _describe_waits(reports: Mapping[int, Report], blamed: list[int]) -> list[str]:
    """Return clauses such as "ranks 0, 1 wait in all_reduce" for the ranks that are not to blame."""
    waiting = _grouped((call.name, rank) for rank, call in _awaited_calls(reports).items() if rank not in blamed)
    return [f"{_ranks_and_verb(members, 'waits', 'wait')} in {name}" for name, members in waiting.items()]


def _awaited_calls(reports: Mapping[int, Report]) -> dict[int, Collective]:
    """Return the collective that each waiting rank waits in."""
    return {rank: report.waits_in for rank, report in reports.items() if report.waits_in}


def describe_positions(reports: Mapping[int, Report], heartbeats: Mapping[int, Heartbeat]) -> list[str]:
    """Return one line for each set of ranks that are at the same step, phase and collective."""
    positions = [(f"{_when(heartbeat)}, when last heard of", rank) for rank, heartbeat in heartbeats.items()]
    for rank, report in reports.items():
        position = _when(report)
        if report.waits_in:
            position += f", waiting in {_describe_call(report.waits_in)}"
        positions.append((position, rank))
    positions.sort(key=lambda pair: pair[1])
    lines = [f"  {ranks(members)}: {position}" for position, members in _grouped(positions).items()]
    if len(lines) > _SHOWN_GROUPS:
        return [*lines[:_SHOWN_GROUPS], f"  and {len(lines) - _SHOWN_GROUPS} more places"]
    return lines


def ranks(numbers: Iterable[int]) -> str:
    """Return text such as "rank 2", "ranks 0, 1, 3" or "ranks 0-6, 8"."""
    ordered = sorted(numbers)
    noun = "rank" if len(ordered) == 1 else "ranks"
    return f"{noun} {', '.join(number_ranges(ordered, shortest=4))}"


def _explain_mismatch(mismatch: Mismatch) -> _Cause:
    """Blame the ranks that passed other tensors to a collective, or that called another collective."""
    minority, minority_call = mismatch.minority
    majority, majority_call = mismatch.majority
    if (minority_call.name, minority_call.callers[:2]) == (majority_call.name, majority_call.callers[:2]):
        caller = minority_call.callers[0] if minority_call.callers else "torch"
        verdict = (
            f"{ranks(minority)} gave {minority_call.name} {minority_call.tensors} {_when(minority_call)}; "
            f"{ranks(majority)} gave it {majority_call.tensors}; it is called from {caller}"
        )
    else:
        verdict = (
            f"{ranks(minority)} skipped or added a collective {_when(majority_call)}, "
            f"and called {_describe_call(minority_call)}; {ranks(majority)} called {_describe_call(majority_call)}"
        )
    details = []
    for members, call in (mismatch.minority, mismatch.majority):
        operation = _describe_call(call, with_caller=False)
        details.append(f"Collective {call.number} of their group is {operation} on {ranks(members)}:")
        details += [f"  {caller}" for caller in reversed(call.callers)]
    return _Cause(minority, verdict, details)


def _find_exception(reports: Mapping[int, Report]) -> _Cause | None:
    """Blame the ranks that raised the earliest exception. Errors that only follow from another rank's do not count."""
    failures = {
        rank: report.failure for rank, report in reports.items() if report.failure and not report.failure.is_from_peer
    }
    if not failures:
        return None
    first = min(failures, key=lambda rank: reports[rank].time)
    summary = failures[first].summary
    blamed = [rank for rank, failure in failures.items() if failure.summary == summary]
    verdict = f"{ranks(blamed)} failed {_when(reports[first])}: {summary.removesuffix('.')}"
    # The verdict already contains the summary, which is the whole message unless that is long.
    details = failures[first].details.removesuffix(summary).removeprefix(summary)
    others = [f"Rank {rank} failed too: {failure.summary}" for rank, failure in failures.items() if rank not in blamed]
    hosts = _hosts(reports[rank].host for rank in blamed)
    return _Cause(blamed, verdict, [hosts, *details.strip().splitlines(), *others])


def _find_silent_ranks(
    silent: Mapping[int, Heartbeat], fates: Mapping[int, Fate], signals: Mapping[int, str]
) -> _Cause | None:
    """Blame the ranks that wrote no report, because they crashed, were killed or are frozen."""
    if not silent:
        return None
    ends = {
        rank: _describe_end(heartbeat, fates.get(rank, "gone"), signals.get(rank)) for rank, heartbeat in silent.items()
    }
    # Prefer a rank that did not get SIGTERM, since a launcher sends that to the survivors.
    first = min(ends, key=lambda rank: ends[rank][0] == _TERMINATED)
    blamed = [rank for rank in ends if ends[rank] == ends[first]]
    verb, reason = ends[first]
    heartbeat = silent[first]
    verdict = f"{_ranks_and_verb(blamed, verb, verb.replace('was ', 'were '))} {_when(heartbeat)}"
    hosts = _hosts(silent[rank].process.host for rank in blamed)
    return _Cause(blamed, verdict, [f"{hosts} {reason}".strip(), *_native_stacks(heartbeat)])


_TERMINATED = "was ended by SIGTERM"


def _describe_end(heartbeat: Heartbeat, fate: Fate, signal: str | None) -> tuple[str, str]:
    """Return a verb phrase for how a silent rank ended, and an explanation that may be empty."""
    if heartbeat.last_words.startswith("Fatal"):
        return "crashed", ""
    if fate == "frozen":
        return "stopped", "The process is frozen, by a stop signal or a debugger."
    if signal == "SIGTERM" or (heartbeat.last_words and not heartbeat.last_words.startswith("Timeout")):
        return _TERMINATED, ""
    if fate == "silent" and heartbeat.last_words.startswith("Timeout"):
        return "stopped", "Native code holds Python's GIL and does not return."
    if fate == "silent":
        return "stopped", "Its heartbeat has stopped. The process or its machine is frozen, dead or cut off."
    hint = "The system may have run out of memory." if signal in (None, "SIGKILL") else ""
    if signal:
        return f"was killed by {signal}", hint
    return "was killed", f"It left no error message. {hint}"


def _find_crash(reports: Mapping[int, Report], heartbeats: Mapping[int, Heartbeat]) -> _Cause | None:
    """Blame the ranks that crashed in native code, but whose watchdog still wrote a report."""
    crashed = {rank: heartbeat for rank, heartbeat in heartbeats.items() if heartbeat.last_words.startswith("Fatal")}
    return _find_silent_ranks(crashed, {}, {}) if reports else None


def _find_stalled_ranks(reports: Mapping[int, Report]) -> _Cause | None:
    """Blame the ranks that make no progress although they wait for nobody."""
    stuck = [rank for rank, report in reports.items() if not report.waits_in]
    if not stuck:
        return None
    first = reports[min(stuck, key=lambda rank: reports[rank].changes)]
    details = [f"{_hosts(reports[rank].host for rank in stuck)} No progress within parallel.timeout_seconds, here:"]
    for name, frames in first.stacks.items():
        if name == "training" or name.startswith(("native", "Dummy")):  # on a GPU, autograd has threads of its own
            details += [f"  {frame}" for frame in frames[-_SHOWN_FRAMES:]]
    return _Cause(stuck, f"{ranks(stuck)} stopped {_when(first)}", details)


def _find_departed_ranks(reports: Mapping[int, Report]) -> _Cause | None:
    """Blame the ranks that removed their heartbeat files, as a rank does when it exits normally."""
    members: set[int] = set()
    for report in reports.values():
        members.update(*report.groups.values())
    departed = sorted(members - reports.keys())
    if not departed:
        return None
    any_report = next(iter(reports.values()))
    return _Cause(departed, f"{ranks(departed)} left the job {_when(any_report)}", ["Look for an interrupt."])


def _find_stuck_gpu(reports: Mapping[int, Report]) -> _Cause | None:
    """Find ranks whose GPU has started none of the collectives that their host has queued, while other GPUs wait.

    Hosts run ahead of their GPUs, so under NCCL such a rank has made the same calls as its peers.
    """
    waits = _awaited_calls(reports)
    stuck = [rank for rank, call in waits.items() if call.gpu_state == "scheduled"]
    # Without NCCL's timing events, no collective ever counts as started.
    if not stuck or not any(call.gpu_state == "started" for call in waits.values()):
        return None
    call = waits[stuck[0]]
    operation = _describe_call(call, with_caller=False)
    hosts = _hosts(reports[rank].host for rank in stuck)
    details = [
        f"{hosts} The host has queued {operation}, but the GPU has not finished the work before it.",
        "Look at that GPU with nvidia-smi, and for Xid errors in dmesg. The collective was queued here:",
        *(f"  {caller}" for caller in reversed(call.callers)),
    ]
    subject = f"the GPU of {ranks(stuck)} is" if len(stuck) == 1 else f"the GPUs of {ranks(stuck)} are"
    return _Cause(stuck, f"{subject} stuck {_when(call)}", details)


def _explain_deadlock(reports: Mapping[int, Report]) -> _Cause:
    """Explain a job in which every rank waits. A rank that went past a collective without joining it is to blame."""
    if not reports:
        return _Cause([], "the run ended without leaving any evidence", [])
    calls = _awaited_calls(reports)
    waiting_groups = _grouped(((call.group, call.number), rank) for rank, call in calls.items()).values()
    # Start with the ranks that have made the least progress, and among those with the largest set.
    for waiting in sorted(waiting_groups, key=lambda members: (reports[members[0]].changes, -len(members))):
        report = reports[waiting[0]]
        skipped = calls[waiting[0]]
        members = [rank for rank in report.groups.get(skipped.group, []) if rank in reports]
        absent = [rank for rank in members if reports[rank].counts.get(skipped.group, 0) < skipped.number]
        if absent and absent[0] in calls:
            subject = _ranks_and_verb(absent, "waits", "wait").capitalize()
            details = [f"{subject} in {_describe_call(calls[absent[0]])} instead. The others are here:"]
            details += [f"  {caller}" for caller in reversed(skipped.callers)]
            return _Cause(absent, f"{ranks(absent)} skipped {skipped.name} {_when(report)}", details)
    by_time = sorted(reports.items(), key=lambda item: item[1].time)
    failures = [f"Rank {rank}: {report.failure.summary}" for rank, report in by_time if report.failure]
    hint = "Each rank has made its call, so look at the network and the devices."
    any_report = next(iter(reports.values()))
    return _Cause([], f"no rank is behind {_when(any_report)}", [hint, *failures[:1]])


def _native_stacks(heartbeat: Heartbeat) -> list[str]:
    """Return the training thread's stack from faulthandler's dump, after the fatal error if there is one.

    faulthandler lists the training thread last, and each thread's innermost frame first.
    """
    blocks = [block.splitlines() for block in heartbeat.last_words.split("\n\n") if "most recent call first" in block]
    title = heartbeat.last_words.splitlines()[:1] if heartbeat.last_words.startswith("Fatal") else []
    return title + (blocks[-1][: _SHOWN_FRAMES + 1] if blocks else [])


def _when(record: Heartbeat | Report | Collective) -> str:
    """Return a phrase such as "at step 3 in update"."""
    return f"at step {record.step} in {record.phase}" if record.step else f"in {record.phase}, before the first step"


def _describe_call(collective: Collective, with_caller: bool = True) -> str:
    tensors = f" of {collective.tensors}" if collective.tensors else ""
    caller = f" at {collective.callers[0]}" if with_caller and collective.callers else ""
    return collective.name + tensors + caller


def _ranks_and_verb(numbers: list[int], singular: str, plural: str) -> str:
    return f"{ranks(numbers)} {singular if len(numbers) == 1 else plural}"


def _hosts(hosts: Iterable[str]) -> str:
    names = sorted(set(hosts))
    more = " and others" if len(names) > 8 else ""
    return f"On {', '.join(names[:8])}{more}."


def _grouped(pairs: Iterable[tuple[K, int]]) -> dict[K, list[int]]:
    """Collect `(key, rank)` pairs into a list of ranks for each key."""
    groups = defaultdict(list)
    for key, rank in pairs:
        groups[key].append(rank)
    return groups
