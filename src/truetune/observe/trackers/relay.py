"""Hands metrics to each tracker in a thread of its own, so that one that fails or hangs costs the run nothing."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from truetune.checkpoint.durable import write_json
from truetune.checkpoint.run import FORMAT, METRICS, TRACKERS, Run, read_versioned
from truetune.errors import BadInput, Stopped, brief
from truetune.observe.trackers.clients import CLIENTS, Ending, Start
from truetune.recipe.schema import Recipe, flatten

CLOSING_SECONDS = 30
_PRIVATE = ("env", "slurm", "trackers")

Line = dict[str, Any]


@contextmanager
def tracking(
    run: Run, recipe: Recipe, done: int, changes: list[str], note: Callable[[str], None]
) -> Iterator[Callable[[Line], None]]:
    """Yields a function that takes one line of metrics. A tracker first gets the earlier lines that it lacks."""
    wanted = {name: options for name, options in recipe.trackers if options is not None}
    settings = {key: value for key, value in flatten(recipe) if key.partition(".")[0] not in _PRIVATE}
    ids, lock = _stored_ids(run, done), threading.Lock()

    def relay(name: str, options: Any, lines: "queue.SimpleQueue[Line | Ending]") -> None:
        key = f"{name} {options.model_dump_json(exclude_defaults=True)}"  # another place gets another run
        try:
            client = CLIENTS[name](options, start := Start(run.path, done, changes, ids.get(key), settings))
            if changes and client.last > done:  # it cannot withdraw the steps that will now turn out otherwise
                client.close("stopped")
                client = CLIENTS[name](options, replace(start, id=None))
            with lock:
                ids[key] = client.id
                write_json(run.path / TRACKERS, {"format": FORMAT, "ids": ids})
            while not isinstance(line := lines.get(), str):
                if line["step"] > client.last:
                    values = {
                        k: float(v) for k, v in line.items() if k != "step" and v is not None and math.isfinite(v)
                    }
                    client.log(line["step"], values)
            client.close(line)
        except BaseException as error:  # a client may try to exit
            cure = f" Install it with `pip install 'truetune[{name}]'`." * isinstance(error, ImportError)
            note(f"The tracker {name} has failed, and training goes on without it. {brief(error)}{cure}")

    queues: dict[str, queue.SimpleQueue[Line | Ending]] = {name: queue.SimpleQueue() for name in wanted}
    threads = {n: threading.Thread(target=relay, args=(n, wanted[n], queues[n]), daemon=True) for n in wanted}

    def send(line: Line | Ending) -> None:
        for name in (name for name, thread in threads.items() if thread.is_alive()):
            queues[name].put(line)

    for thread in threads.values():
        thread.start()
    for line in run.metrics if wanted and done and (run.path / METRICS).exists() else ():
        if line["step"] <= done:
            send(line)
    ending: Ending = "failed"
    try:
        yield send
        ending = "finished"
    except Stopped:
        ending = "stopped"
        raise
    finally:
        send(ending)
        deadline = time.monotonic() + CLOSING_SECONDS
        for name, thread in threads.items():
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                note(f"The tracker {name} is still busy after {CLOSING_SECONDS} seconds. {METRICS} has every step.")


def _stored_ids(run: Run, done: int) -> dict[str, str]:
    """A run that starts again from its first step gets new curves."""
    with suppress(BadInput, KeyError):
        return read_versioned(run.path / TRACKERS, FORMAT)["ids"] if done else {}
    return {}
