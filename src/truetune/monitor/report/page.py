"""The page itself."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib import resources
from pathlib import Path

import jinja2
from markupsafe import Markup

from truetune.checkpoint import owned, seal
from truetune.checkpoint.run import ENDING, FORMAT, MARKER, REPORT, Run
from truetune.errors import BadInput, RunFailed, Stopped, TruetuneError, join_names, one_line
from truetune.files.durable import write_atomically, write_json
from truetune.monitor.report import plots
from truetune.monitor.report.contents import Line, ReportData, differences
from truetune.monitor.terminal import printable
from truetune.recipe import syntax
from truetune.recipe.schema import as_written

SIGNATURE = '<meta name="generator" content="truetune">'
REFRESH_SECONDS = 300
MOST_SHARE = 0.01  # of a run's time, since all ranks wait and a long run has much to plot
_PLOTS: dict[str, tuple[str, Callable[[Line], float] | None]] = {
    "Loss": ("loss", None),
    "Validation loss": ("validation_loss", None),
    "Balancing loss": ("balancing_loss", None),
    "Learning rate": ("lr", None),
    "Gradient norm, before clipping": ("grad_norm", None),
    "Throughput, tokens per second": ("seconds", lambda line: line["tokens"] / line["seconds"]),
    "Peak memory of the fullest rank, GB": ("memory_bytes", lambda line: line["memory_bytes"] / 1e9),
}


def render(runs: Sequence[ReportData]) -> str:
    """Of one run, or of several side by side."""
    try:
        return seal.sealed(_render(runs))
    except (KeyError, TypeError, AttributeError, jinja2.UndefinedError) as error:
        raise BadInput(
            f"A file of {join_names(run.name for run in runs)} was not written by truetune: {one_line(error)}"
        ) from None


def _render(runs: Sequence[ReportData]) -> str:
    return _template().render(
        runs=runs,
        signature=Markup(SIGNATURE),
        plots=list(_plots(runs)),
        frame=plots,
        differences=differences(runs),
        recipes=[syntax.dump(as_written(run.run_info.recipe) | {"env": run.variables}) for run in runs],
    )


def refresh(run: Run, note: Callable[[str], None]) -> None:
    """The run's own report, which is never a reason to fail."""
    try:
        text = render([ReportData.of(run, run.path.name)])
        keep_edits(run.path / REPORT, note)
        write_atomically(run.path / REPORT, text, is_shared=True)
    except Exception as error:
        note(f"The report is not written. {_message(error)}")


def keep_edits(path: Path, note: Callable[[str], None]) -> None:
    """Move a run's report aside, unless it is known to be as truetune wrote it."""
    if path.is_file() and not seal.is_unedited(path):
        note(f"{path} is written anew. Its earlier text is kept in {owned.set_aside(path).name}.")


def refreshing(run: Run, note: Callable[[str], None]) -> Callable[[], None]:
    """Writes the report now, and returns a function that writes it again if it has grown old."""
    written, took = -math.inf, 0.0

    def if_old() -> None:
        nonlocal written, took
        if (began := time.monotonic()) - written >= max(REFRESH_SECONDS, took / MOST_SHARE):
            refresh(run, note)
            written = time.monotonic()
            took = written - began

    if_old()
    return if_old


def record_ending(run: Run, error: BaseException, note: Callable[[str], None]) -> None:
    """Of a run that ends early. The leader may give its own error while a peer gives the diagnosis, which quotes it."""
    if not (run.path / MARKER).is_file():  # it had not begun
        return
    state = "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "broken"
    ending = {"format": FORMAT, "state": state, "message": printable(_message(error))}
    with suppress(RunFailed):  # the report will fail to be written too, and say why
        write_json(run.path / ENDING, ending, is_shared=True)
    refresh(run, note)


def _message(error: BaseException) -> str:
    return str(error) if isinstance(error, TruetuneError) else one_line(error)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_as_text)
    environment.filters["figure"] = lambda value: "not finite" if value is None else f"{value:.2g}"
    return environment.from_string((resources.files(__package__) / "report.html.jinja").read_text("utf-8"))


def _plots(runs: Sequence[ReportData]) -> Iterator[plots.Plot]:
    for title, (key, value) in _PLOTS.items():
        series = {(run.name, number): run.curve(key, value) for number, run in enumerate(runs)}
        named = dict.fromkeys(own for line in runs[0].metrics for own in line if own.startswith(f"{key}/"))
        if named and len(runs) == 1:
            series = {(own.partition("/")[2] or "all", n): runs[0].curve(own) for n, own in enumerate([key, *named])}
        if found := plots.plot(title, series, from_zero=not key.endswith("loss")):
            yield found


def _as_text(value: object) -> object:
    """Escaping keeps markup out. This keeps out what would reorder or hide the text."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
