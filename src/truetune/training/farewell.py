"""After the verdict: the answers for the report, and the lines that tell the user how to go on."""

import shlex
from contextlib import suppress

import torch

from truetune.checkpoint.run import ANSWERS, FORMAT, REPORT
from truetune.checkpoint.usage import Usage
from truetune.errors import RunFailed
from truetune.export.trained import adapter_base
from truetune.files.durable import write_json
from truetune.generation.answers import Models, before_and_after
from truetune.observe.terminal import Terminal
from truetune.recipe.schema import exports_an_adapter
from truetune.training import finish, memory
from truetune.training.job import Job


def record_answers(job: Job, device: torch.device, terminal: Terminal) -> None:
    recipe, model, validation = job.recipe, job.model, job.data.validation
    if validation and recipe.report.answers:
        terminal.say("Answering a few validation prompts, for the report")
    base = finish.plain_base(job) if finish.plain_base(job).is_dir() else None
    models = Models(
        job.run.export, base, model.base.num_parameters(), bool(model.described.code), model.described.tokenizer
    )
    with torch.random.fork_rng([]):  # a caller's own draws go on as they would
        answers = before_and_after(models, validation, recipe.report.answers, device)
    memory.release()
    with suppress(RunFailed):  # the report will fail to be written too, and say why
        write_json(job.run.path / ANSWERS, {"format": FORMAT, **answers})


def say_how_to_go_on(job: Job, terminal: Terminal) -> None:
    base = adapter_base(job.run, job.model) if exports_an_adapter(job.recipe) else None
    usage = Usage.of(job.model, job.files, base)
    if (job.run.path / REPORT).exists():
        terminal.say(f"\nReport {job.run.path / REPORT}")
    terminal.say(f"Try    truetune chat {shlex.quote(str(job.recipe.output))}\nModel  {job.run.export}\n")
    terminal.say("\n".join(f"    {line}" for line in usage.lines(str(job.run.export))))
