"""The `truetune` command."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import truetune
from truetune.cli.data import show_data
from truetune.errors import RunFailed, TruetuneError
from truetune.launch.quiet import quiet_libraries
from truetune.recipe import read

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_WITH_OVERRIDES = {"allow_extra_args": True, "ignore_unknown_options": True}
_RECIPE_USAGE = "[RECIPE] [--section.key VALUE]... [OPTIONS]"


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"truetune {truetune.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Fine-tune Hugging Face models, and prove that the export is the model you trained."""


@app.command(context_settings=_WITH_OVERRIDES, options_metavar=_RECIPE_USAGE)
def train(
    context: typer.Context,
    nproc: Annotated[int | None, typer.Option(help="Ranks to start here. Default: one per GPU, or 1.")] = None,
) -> None:
    """Train, export and verify.

    Any recipe key can be given as a flag, and flags alone are enough:

    truetune train --model.name HuggingFaceTB/SmolLM2-135M-Instruct --data.train chats.jsonl --lora.rank 16
    """
    with _exit_codes():
        truetune.train(read.from_arguments(context.args), nproc=nproc)


@app.command(context_settings=_WITH_OVERRIDES, options_metavar=_RECIPE_USAGE)
def data(
    context: typer.Context,
    show: Annotated[int, typer.Option(min=0, help="How many samples to print.")] = 3,
    jsonl: Annotated[Path | None, typer.Option(help="Write every training sample's tokens to this file.")] = None,
) -> None:
    """Show what will be trained. Loads no weights."""
    with _exit_codes():
        show_data(read.from_arguments(context.args), show, jsonl)


@app.command()
def verify(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    export: Annotated[Path | None, typer.Option(help="A copy of the export to check instead.")] = None,
) -> None:
    """Check a run's export against what the live model computed."""
    with _exit_codes():
        truetune.verify(run, export=export)


@contextmanager
def _exit_codes() -> Iterator[None]:
    quiet_libraries()
    try:
        try:
            yield
        except KeyboardInterrupt:
            raise RunFailed("Stopped by SIGINT before the run had finished.") from None
    except TruetuneError as error:
        from truetune.observe.terminal import show_error

        # torchrun ends the other ranks as soon as one exits, so each has to speak for itself.
        show_error(f"rank {os.environ['RANK']}: {error}" if "RANK" in os.environ else str(error))
        raise typer.Exit(error.exit_code) from None


def main() -> None:
    app(prog_name="truetune")
