"""Where each step's figures go: metrics.jsonl, the trackers and the terminal."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from truetune.files.durable import write_atomically, writing
from truetune.monitor.terminal import Terminal

Record = Callable[[dict[str, Any]], None]


class Recorder:
    """Takes lines of metrics. A second line for the newest step takes the place of the first."""

    def __init__(
        self, path: Path | None, terminal: Terminal, done: int, track: Record, update: Callable[[int, str], None]
    ) -> None:
        self._path, self._terminal, self._track, self._update = path, terminal, track, update
        self._newest = done

    def __call__(self, line: dict[str, Any]) -> None:
        self.store(line)
        if self._path:
            self._track(line)
        if "loss" in line:
            speed = f"{line['tokens'] / line['seconds']:,.0f} tokens/s  {line['tflops_per_second']:.3g} TFLOP/s"
            use = f"  MFU {line['mfu']:.0%}" if "mfu" in line else ""
            self._update(line["step"], f"loss {line['loss']:.4f}  {speed}{use}")
        if "validation_loss" in line:
            when = f"after step {line['step']}" if line["step"] else "before training"
            sets = ", ".join(f"{key.partition('/')[2]} {value:.4f}" for key, value in line.items() if "/" in key)
            self._terminal.say(
                f"Validation loss {when}: {line['validation_loss']:.4f}" + (f" ({sets})" if sets else "")
            )

    def store(self, line: dict[str, Any]) -> None:
        """Write the line to metrics.jsonl alone."""
        is_again, self._newest = line["step"] == self._newest, line["step"]
        if self._path is None:
            return
        text = json.dumps({key: value if math.isfinite(value) else None for key, value in line.items()}) + "\n"
        with writing(self._path):
            if is_again:
                earlier = self._path.read_text().splitlines(keepends=True)
                others = [own for own in earlier if json.loads(own)["step"] != line["step"]]
                write_atomically(self._path, "".join([*others, text]))
            else:
                with self._path.open("a") as file:
                    file.write(text)


@contextmanager
def recording(path: Path | None, terminal: Terminal, done: int, steps: int, track: Record) -> Iterator[Recorder]:
    """Show the run's progress meanwhile. `path` is None on all ranks but the leader."""
    with terminal.progress("step", steps, done) as update:
        yield Recorder(path, terminal, done, track, update)
