"""Runs truetune for the tests: a single step, a whole run, or a command."""

import io
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from truetune import Stopped
from truetune.cli.main import main
from truetune.data.batching.order import derive_seed
from truetune.export.from_checkpoint import export_step
from truetune.model import structure
from truetune.model.checks import fast_paths
from truetune.model.loading import load
from truetune.monitor.terminal import Terminal
from truetune.parallel.gathered import GatheredTensors
from truetune.parallel.mesh import join, rank_device
from truetune.recipe import read
from truetune.standalone import verifier
from truetune.training import loop, runner
from truetune.training.build import build_trainer
from truetune.training.early_verifier import EarlyVerifier
from truetune.training.job import prepare_job
from truetune.training.optimizer import clip_divisor
from truetune.training.resume import Start
from truetune.training.runner import run_rank
from truetune.training.validation import validate
from truetune.verification import comparison


class Notes(Terminal):
    """A quiet terminal that collects its notes."""

    def __init__(self):
        super().__init__(quiet=True)
        self.notes = []

    def note(self, text):
        self.notes.append(text)


@dataclass
class Step:
    """What step 1 computed, up to its gradients."""

    loss: float
    balancing: float
    norm: float
    gradients: dict
    adapters: dict
    paths: object
    kernels: set  # on a GPU, the names of those for attention
    splits: list
    notes: list
    micro_batches: int
    shared_tokens: int  # tokens of shared prefixes, which are not computed again


def recipe(model, data, **keys):
    """Return a recipe in fp32 without the report's slow answers. `keys` have two underscores for each dot.

    It validates only at the start and the end. `train__validate_every=None` gives a user's default.
    """
    overrides = {key.replace("__", "."): value for key, value in keys.items()}
    if overrides.get("data.validation") is not None and "validate_every" not in overrides.get("train", ()):
        overrides.setdefault("train.validate_every", 1_000_000)
    tree = {"model": {"name": str(model), "precision": "fp32"}, "data": {"train": str(data)}, "report": {"answers": 0}}
    return read.from_tree(tree, overrides)


@contextmanager
def assembled(recipe):
    """Yield the recipe's job, its trainer, and the list of notes."""
    terminal = Notes()
    device = rank_device()
    job = prepare_job(recipe, device, terminal)
    with join(recipe.parallel, device) as mesh, mesh.with_timeout(recipe.parallel.timeout_seconds):
        yield job, build_trainer(job, mesh, terminal), terminal.notes


@contextmanager
def prepared(recipe):
    """Yield the job and the trainer of a new run just before its first step, so after any reference pass."""
    terminal = Notes()
    device = rank_device()
    job = prepare_job(recipe, device, terminal)
    job.run.path.mkdir(parents=True, exist_ok=True)
    with join(recipe.parallel, device) as mesh, mesh.with_timeout(recipe.parallel.timeout_seconds):
        yield job, runner.prepare(job, mesh, Start(), terminal)


def first_line(recipe):
    """Return the metrics of step 1, together with those of the validation before it."""
    with prepared(recipe) as (job, trainer):
        validation = validate(trainer.engine, trainer.objective, job.data.validation_sets())
        return validation | loop.take_step(job, trainer, 1)


def parameters(trainer):
    return {structure.plain_name(name): p for name, p in trainer.engine.sharded_model.model.named_parameters()}


def first_steps(*recipes):
    return [first_step(recipe) for recipe in recipes]


def first_step(recipe, clip=None):
    with assembled(recipe) as parts:
        return step_of(*parts, clip)


def first_step_and_run(recipe):
    """Return step 1 and the finished run, both from one trainer. The run's notes are not collected."""
    take_step = loop.take_step
    found = []

    def watched(job, trainer, step):
        if step == 1:
            found.append(step_of(job, trainer, []))
            trainer.optimizer.zero_grad()
        return take_step(job, trainer, step)

    with mock.patch.object(loop, "take_step", watched):
        run = train(recipe)
    return found[0], run


def step_of(job, trainer, notes, clip=None):
    """Run step 1 up to its gradients. LoRA's B is made non-zero first, or A would get no gradient."""
    engine = trainer.engine
    trained = {name: p for name, p in parameters(trainer).items() if p.requires_grad}
    for name in (name for name in trained if "lora_B" in name):
        generator = torch.Generator().manual_seed(derive_seed(1, name))
        load.fill(trained[name], torch.randn(trained[name].shape, generator=generator) * 0.1)

    def copies(tensors):
        return {name: value.to("cpu", copy=True) for name, value in GatheredTensors(tensors, engine.mesh).items()}

    samples = job.data.train.select(job.sampler.samples(1))
    batches, prefix_lengths, *_ = engine.batcher.rank_batches(samples)
    loss, balancing = engine.forward_backward(batches, int(samples.targets.sum())).tolist()
    norm = engine.gradient_norm().item()
    return Step(
        loss=loss,
        balancing=balancing,
        norm=norm,
        gradients=copies({name: p.grad / clip_divisor(norm, clip) for name, p in trained.items()}),
        adapters=copies({name: p for name, p in trained.items() if "lora_" in name}),
        paths=replace(
            engine.sharded_model.paths, kernel=None, vocabulary=None, across=None, positions=None
        ),  # those belong to their rank
        kernels=getattr(engine.sharded_model.paths.kernel, "names", set()),
        splits=engine.sharded_model.plan.splits,
        notes=notes,
        micro_batches=len(batches),
        shared_tokens=int(prefix_lengths.sum()),
    )


def whole_last_block():
    """Return a context in which new runs compute the last block for all tokens."""
    return mock.patch.object(fast_paths, "find_last_block", lambda *_: None)


@contextmanager
def verifier_in_process(room=None):
    """Run the verifier in this process, to save the seconds of its imports. The command's tests use the real one."""

    def run(export, probes, out, gpu_room=None):
        try:
            verifier.main(export, probes, out, room, gpu_room)
        except Exception as error:
            return repr(error)
        return None

    with mock.patch.object(comparison, "run_verifier", run), mock.patch.object(EarlyVerifier, "start"):
        yield


def train(recipe, accept_changes=False, callbacks=None):
    """Train, export and verify, and return the run. Raises CheckFailed if the export does not pass."""
    with verifier_in_process():
        return run_rank(recipe, accept_changes, callbacks)


def train_until(recipe, last, number=signal.SIGTERM, accept_changes=False):
    """Train until the last rank alone gets a signal during step `last`, and return the message of the stop."""
    take_step = loop.take_step

    def signalled(job, trainer, step):
        if step == last and trainer.engine.mesh.rank == trainer.engine.mesh.size - 1:
            signal.raise_signal(number)
        return take_step(job, trainer, step)

    with mock.patch.object(loop, "take_step", signalled):
        try:
            train(recipe, accept_changes)
        except Stopped as stopped:
            return str(stopped)
    raise AssertionError("the run did not stop")


def export(run, out, step=None, merge=False, dtype=None, trust_code=False):
    with verifier_in_process():
        export_step(run, Path(out).absolute(), step, merge, dtype, Terminal(), trust_code)
    return Path(out)


def invoke(*arguments, typed=""):
    """Run a command in this process, and return its exit code and its output."""
    words = ["truetune", *map(str, arguments)]
    output = io.StringIO()
    with (
        verifier_in_process(),
        redirect_stdout(output),
        mock.patch.dict(os.environ),
        mock.patch.multiple(sys, argv=words, stdin=io.StringIO(typed)),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return ended.value.code, output.getvalue()


def environment():
    return {**os.environ, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


def start(*arguments, launcher=(), cwd=None):
    """Start `truetune` as a user would."""
    words = [sys.executable, *launcher, "-m", "truetune", *map(str, arguments)]
    return subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=cwd, env=environment()
    )


def command(*arguments, **options):
    """Run `truetune` in a new process, and return the completed process."""
    with start(*arguments, **options) as process:
        output = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)
