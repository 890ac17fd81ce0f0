"""Where each step's figures go: metrics.jsonl, the trackers and the terminal."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from truetune.checkpoint.durable import writing
from truetune.observe.terminal import Terminal

Record = Callable[[dict[str, Any]], None]


@contextmanager
def recording(path: Path | None, terminal: Terminal, done: int, steps: int, track: Record) -> Iterator[Record]:
    """Yields a function that takes one line of metrics. `path` is None on all ranks but the leader."""
    with terminal.progress("step", steps, done) as update:

        def record(line: dict[str, Any]) -> None:
            if path:
                _append(path, line)
                track(line)
            if "loss" in line:
                speed = f"{line['tokens'] / line['seconds']:,.0f} tokens/s  {line['tflops_per_second']:.3g} TFLOP/s"
                use = f"  MFU {line['mfu']:.0%}" if "mfu" in line else ""
                update(line["step"], f"loss {line['loss']:.4f}  {speed}{use}")
            if "validation_loss" in line:
                when = f"after step {line['step']}" if line["step"] else "before training"
                sets = ", ".join(f"{key.partition('/')[2]} {value:.4f}" for key, value in line.items() if "/" in key)
                terminal.say(f"Validation loss {when}: {line['validation_loss']:.4f}" + f" ({sets})" * bool(sets))

        yield record


def _append(path: Path, line: dict[str, Any]) -> None:
    text = json.dumps({key: value if math.isfinite(value) else None for key, value in line.items()})
    with writing(path), path.open("a") as file:
        file.write(text + "\n")
