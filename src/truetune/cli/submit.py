"""`truetune submit`: checks a recipe's job, writes its sbatch script and submits it."""

import datetime
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetune.checkpoint import folder, manifest
from truetune.checkpoint.folder import RunInfo
from truetune.checkpoint.run import SLURM, Run
from truetune.cli.outputs import print_file
from truetune.cli.plan import key_lines
from truetune.data.read.sources import require_sources
from truetune.errors import BadInput, RunFailed
from truetune.estimate import devices
from truetune.launch import environment
from truetune.launch.slurm import admission, checks, commands, holds, memory, paths, request, script, unhashed
from truetune.launch.slurm.cluster import Partition
from truetune.launch.slurm.objections import Objections
from truetune.launch.slurm.planner import Findings, Question
from truetune.launch.slurm.reach import Reach, require_writable
from truetune.monitor.plain_output import printable
from truetune.monitor.terminal import Terminal, duration
from truetune.recipe.schema import Recipe, fewest_ranks, updated

_LONG_TOKENISING_SECONDS = 600  # of one core
_UNHASHED = "0"  # stands in for the data's digest in the default folder's name


@dataclass(frozen=True)
class Options:
    """The flags of `truetune submit`."""

    is_dry: bool = False
    accept_changes: bool = False
    prepares: bool = False
    is_forced: bool = False
    memory: str | None = None  # of one device


def submit_recipe(recipe: Recipe, options: Options) -> None:
    """Refuse a job that cannot run, and otherwise submit it. A dry run prints its script instead."""
    if not options.is_dry:
        commands.require_slurm()
    terminal = Terminal(to_stderr=True)
    objections = Objections(terminal.note, options.is_forced)
    prepares = options.prepares or recipe.slurm.prepare is not None
    checks.require_possible_request(recipe, None)
    if not request.asks_for_gpus(recipe.slurm):
        terminal.note("The job asks for no GPUs. If it needs some, set slurm.gpus_per_node.")
    reach = Reach.of(recipe, objections)
    output, partition, findings = _check(recipe, reach, options, prepares, objections)
    plan = findings.plan
    if options.accept_changes and not (recipe.output or manifest.saved_steps(Run(output))):
        terminal.note(folder.NOTHING_TO_GO_ON_WITH)
    recipe = updated(recipe, {"output": str(output)})
    preparing = None
    if prepares:  # a chat template may write the date, and then each day has other tokens
        recipe = updated(recipe, {"data.date": _date(recipe, output)})
        preparing = _preparing_script(recipe, output, objections)
    planned_seconds = plan["save_seconds"] + (plan["seconds_per_step"] or 0) if plan else None
    training = script.for_training(recipe, output, options.accept_changes, planned_seconds)
    training = memory.with_memory_request(training, recipe.slurm, findings.node_memory, partition, objections)
    if plan:
        terminal.say("\n".join(key_lines(plan)))
    for advice in _advice(recipe, findings, prepares):
        terminal.note(advice)
    if options.is_dry:
        _print_script(training, preparing, terminal)
        return
    for job in _queue(recipe, output, training, preparing):
        with environment.applied(reach.variables):
            holds.keep_tokens_for(job, reach.recipe, paths.made_absolute(recipe))


def _check(
    recipe: Recipe, reach: Reach, options: Options, prepares: bool, objections: Objections
) -> tuple[Path, Partition | None, Findings]:
    """Run every check, the quickest first. Return the run folder, the job's partition and the findings."""
    device_memory = devices.memory_bytes(options.memory) if options.memory else None
    if reach.has_data:
        require_sources(reach.recipe.data)
    elif not recipe.output:
        raise BadInput("Set output. The default folder's name needs a hash of the data, which cannot be read here.")
    # Large data is hashed only once nothing else stands in the way.
    with environment.applied(reach.variables):
        is_named_last = not (recipe.output or unhashed.is_quick_to_hash(unhashed.local_files(reach.recipe.data)))
    output = Path(folder.default_output(recipe, _UNHASHED)).absolute() if is_named_last else _output(recipe, reach)
    _require_free(output)
    draft = script.for_training(updated(recipe, {"output": str(output)}), output)
    partition = admission.require_admitted(draft, recipe.slurm, objections)
    checks.require_possible_request(recipe, partition)
    has_metric_files = "evaluate.metrics" not in reach.unseen
    question = Question(partition, device_memory, options.accept_changes, reach.has_data, has_metric_files)

    def examine(output: Path) -> Findings:
        return checks.examine(reach, updated(reach.recipe, {"output": str(output)}), question, prepares, objections)

    findings = examine(output)
    if is_named_last:
        objections.note("The default run folder's name needs a hash of all the data. Set output to do without that.")
        output = _output(recipe, reach)
        _require_free(output)
        if RunInfo.of(Run(output)):
            findings = examine(output)
    return output, partition, findings


def _output(recipe: Recipe, reach: Reach) -> Path:
    if recipe.output:
        return Path(recipe.output).expanduser().absolute()
    with environment.applied(reach.variables):  # the libraries read them as they are imported
        from truetune.data.prepare import DataDigests

        return Path(folder.default_output(recipe, DataDigests.of(reach.recipe.data).digest)).absolute()


def _require_free(output: Path) -> None:
    """Refuse a run folder that is another's, that cannot be written, or that a job is in the queue for."""
    require_writable(output)
    folder.require_ours(output)
    earlier = {path.stem.removeprefix("job-") for path in (output / SLURM).glob("job-*.sbatch")}
    with suppress(RunFailed, OSError):  # without Slurm a dry run goes on, and sbatch will say what is wrong
        jobs = sorted(earlier & commands.unfinished()) if earlier else []
        if jobs:
            raise BadInput(f"output: job {jobs[0]} is queued or running for {output}. Wait for it, or cancel it.")


def _date(recipe: Recipe, output: Path) -> datetime.date:
    """Return the value of data.date that the job would take if it started now."""
    run = Run(output)
    run_info = RunInfo.of(run) if manifest.saved_steps(run) or run.export.is_dir() else None
    return recipe.data.date or (run_info and run_info.recipe.data.date) or datetime.date.today()


def _preparing_script(recipe: Recipe, output: Path, objections: Objections) -> str:
    """Return the script of the job that downloads and tokenises, once Slurm would run it."""
    slurm = recipe.slurm.for_preparing()
    text = script.for_preparing(recipe, output)
    with environment.applied(request.variables_for_preparing(recipe.slurm)):
        partition = admission.require_admitted(text, slurm, objections, "slurm.prepare")
        needed = memory.for_preparing(slurm, partition)
        return memory.with_memory_request(text, slurm, needed, partition, objections)


def _advice(recipe: Recipe, findings: Findings, prepares: bool) -> list[str]:
    """Return the flags that would save this job time."""
    plan: dict[str, Any] = findings.plan or {}
    advice = []
    if plan and not plan["is_layout_automatic"] and fewest_ranks(recipe.parallel) == 1:
        best = plan["auto"]
        if best["fits"] and best["layout"] != plan["layout"] and plan["fits"]:
            advice.append(f"With --parallel auto, the job would take {best['layout']}: {best['reason']}.")
    waits = ["downloads the model"] if findings.lacks_weights else []
    if plan and plan["tokenising_seconds"] > _LONG_TOKENISING_SECONDS:
        waits.append(f"tokenises the data, which takes one core about {duration(plan['tokenising_seconds'])}")
    if waits and not prepares and request.asks_for_gpus(recipe.slurm):
        advice.append(
            f"The GPUs will wait while the job {' and '.join(waits)}. With --prepare, a job without GPUs does that "
            "first. So does `truetune prepare` on any machine with the same caches."
        )
    return advice


def _print_script(training: str, preparing: str | None, terminal: Terminal) -> None:
    if preparing:
        asked = " ".join(line.removeprefix("#SBATCH ") for line in preparing.split("\n") if line.startswith("#SBATCH"))
        terminal.note(f"The script is the training job's. The job that prepares would ask for: {asked}")
    if sys.stdout.isatty():
        training = "\n".join(printable(line) for line in training.split("\n"))
    print_file(training)


def _queue(recipe: Recipe, output: Path, training: str, preparing: str | None) -> list[str]:
    """Submit the training job behind any that prepares, and return their ids. Either both stay queued, or neither."""
    logs = output / SLURM
    first: str | None = None
    after: str | None = None
    with ExitStack() as stack:
        if preparing:
            with environment.applied(request.variables_for_preparing(recipe.slurm)):
                first = commands.submit(preparing, logs)
            stack.enter_context(commands.cancelled_on_failure(first))
            admission.require_startable(first, recipe.slurm.for_preparing())
            # An option on the command line replaces that of a directive.
            after = ",".join(filter(None, [request.option(recipe.slurm, "dependency"), f"afterok:{first}"]))
        job = commands.submit(training, logs, after)
        stack.enter_context(commands.cancelled_on_failure(job))
        admission.require_startable(job, recipe.slurm)
    terminal = Terminal()
    terminal.say(f"Submitted job {job}. Its log will be {commands.file_of(logs, job, 'log')}")
    if first:
        terminal.say(
            f"It waits for job {first}, which downloads and tokenises, and is cancelled if that fails. "
            f"That log will be {commands.file_of(logs, first, 'log')}"
        )
    return [first, job] if first else [job]
