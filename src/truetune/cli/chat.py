"""`truetune chat`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from truetune.checkpoint.folder import RunInfo
from truetune.checkpoint.run import FAILED, UNVERIFIED, Run
from truetune.errors import BadInput, join_names
from truetune.export.prompting import Prompting
from truetune.generation.prompt_template import PromptTemplate
from truetune.monitor.terminal import Terminal, show_error

_CLEAR, _EXIT = "/clear", "/exit"


def talk(
    place: Path,
    prompt: str | None,
    images: Sequence[str],
    system: str | None,
    assignments: Sequence[str],
    as_typed: bool,
    max_tokens: int,
    temperature: float,
    trust_code: bool,
) -> None:
    """Answers go to standard output, and all else to standard error."""
    aside = Terminal(to_stderr=True)
    folder, prompting = _find(place.expanduser(), aside)
    if prompt is not None and not (prompt.strip() or images):
        raise BadInput("--prompt is empty.")
    if as_typed and assignments:
        raise BadInput("--field fills in the template that --as-typed leaves out. Use one or the other.")
    form = None if as_typed else PromptTemplate.of(prompting.common_template, assignments)
    for name in (name for name in (UNVERIFIED, FAILED) if (folder / name).exists()):
        aside.note(f"This export has not passed verification. See {folder / name}.")

    from truetune.generation.chat import Conversation, Options

    conversation = Conversation(folder, prompting, Options(system, max_tokens, temperature), trust_code)
    if not conversation.is_chat:
        aside.note("It was trained without a chat template, so each prompt is continued by itself.")
    if prompting.system is not None and system is None:
        aside.note("It gets the system message of its training data. --system gives another.")
    if prompting.withheld:
        aside.note(
            f"Training's prompts had {' and '.join(prompting.withheld)}, which only the run folder holds. "
            "Chat with the run, or write prompts as training did."
        )
    if prompting.prompt_templates and not as_typed:
        aside.note(_about_templates(prompting, form))
    answers, is_live = Terminal(), prompt is None and sys.stdin.isatty()
    if is_live:
        aside.say(f"{_CLEAR} starts anew. Ctrl-C stops an answer, and Ctrl-D or {_EXIT} ends.", "dim")
    for text in _lines(is_live) if prompt is None else [prompt]:
        if prompt is None and text == _CLEAR:
            conversation.clear()
            continue
        try:
            question = form.filled(text, len(images) if conversation.takes_images else None) if form else text
            has_ended, images = conversation.ask(question, images, answers.write), ()
            answers.write("\n")
            if not has_ended:
                aside.note("The answer was cut off, by --max-tokens or the model's context.")
        except (KeyboardInterrupt, BadInput) as error:
            if not is_live:
                raise
            show_error(str(error)) if isinstance(error, BadInput) else answers.write("\n")


def _about_templates(prompting: Prompting, form: PromptTemplate | None) -> str:
    if form and form.takes_text:
        return f"Prompts go into training's template, unless you add --as-typed: {form.template!r}"
    if form:
        return f"An empty --prompt stands for that of training, and any other goes as it is typed: {form.template!r}"
    cure = ". Or fill in all fields but the prompt's with --field NAME=TEXT." * bool(prompting.common_template)
    return f"Write prompts in the form that training had: {join_names(map(repr, prompting.prompt_templates), 3)}{cure}"


def _find(place: Path, aside: Terminal) -> tuple[Path, Prompting]:
    """The model's folder, and how to write its prompts."""
    if place.is_dir() and (run_info := RunInfo.of(run := Run(place))):
        if not run.export.is_dir():
            raise BadInput(f"{place} has no export yet. `truetune export` makes one of a checkpoint.")
        if not run_info.finished:
            aside.note(f"{place} is being trained further. This is the export of the step at which it had ended.")
        return run.export, Prompting.read(run.export) or Prompting.of(run_info.recipe, {})
    if not any((place / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise BadInput(f"{place} is no folder of a run, a model or an adapter.")
    return place.absolute(), Prompting.read(place) or Prompting()


def _lines(is_live: bool) -> Iterator[str]:
    if is_live:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and a history)
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " * is_live)).strip() != _EXIT:
            if line.strip():
                yield line
