"""From a row to the example that it holds. Each row is read by its own columns, so one file may mix shapes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from truetune.data.chat.messages import Chat, Message, read_messages, read_tools, reply
from truetune.data.columns import IMAGES, Columns, Reading, ShapeFault, normalised
from truetune.data.images import marks
from truetune.data.prompt_template import fill
from truetune.data.read.record import Empty, Passage, RowFault
from truetune.data.read.sources import Origin
from truetune.data.samples import IGNORE, Sample
from truetune.data.values import as_structure, as_text, is_absent, kind


class Continuation(NamedTuple):
    """A prompt and what follows it, with nothing between them."""

    prompt: str
    completion: str
    is_apart: bool = False  # each is tokenised by itself


Example = Chat | Continuation | Passage | Sample


class Shapes:
    """Turns the rows of one source into examples."""

    def __init__(self, origin: Origin, has_template: bool, wants_none: bool, takes_images: bool) -> None:
        """`wants_none`: the recipe asks for no chat template."""
        self.columns, self._template = Columns(origin, takes_images), origin.prompt_template
        self._takes_images, self._folder = takes_images, origin.folder
        self._has_template, self._wants_none = has_template, wants_none
        self._system, self._is_apart = origin.system_prompt, origin.is_apart
        self._readings: dict[tuple[str, ...], Reading] = {}

    def read(self, row: Any) -> tuple[Reading, Example]:
        if isinstance(row, list) and row and isinstance(row[0], dict):
            row = {"messages": row}
        if not isinstance(row, dict):
            raise RowFault(f"a row must be an object, not {kind(row)}")
        # Where shapes were stored together, each row has the others' columns as nulls.
        names = tuple(name for name, value in row.items() if value is not None)
        if (reading := self._readings.get(names)) is None:
            reading = self.columns.reading(names if self.columns.is_header(names) else tuple(row))
            if len(self._readings) < 1000 and reading.columns == names:
                self._readings[names] = reading
        if reading.unused and len(names) < len(row) and (column := self.columns.unanswered(row, reading)):
            raise Empty(f"the reply is empty or null (the column {column})")
        values = {role: _follow(row, path) for role, path in reading.paths.items()}
        example = self._example(reading, values)
        if (
            self._takes_images
            and (idle := [n for n in reading.unused if normalised(n) in IMAGES and row[n]])
            and "images" not in values
        ):
            raise RowFault(
                f"its column {idle[0]} would not be used: images need a prompt. For "
                f"captions, set data.prompt_template to {marks.MARKER} and name data.columns.completion"
            )
        if self._system is not None and not isinstance(example, Chat):
            raise ShapeFault("its source has a system_prompt, but it is no chat")
        if self._is_apart and not isinstance(example, Continuation):
            raise ShapeFault("its source has tokenise_apart, but it is no prompt and completion without a template")
        return reading, example

    def _example(self, reading: Reading, values: dict[str, Any]) -> Example:
        def text(role: str) -> str:
            return as_text(values.get(role), ".".join(reading.paths.get(role, (role,))))

        if "input_ids" in values:
            return _tokenised(values)
        if "text" in values:
            if not text("text").strip():
                raise Empty("the text is empty or null")
            return Passage(text("text"))
        if "endings" in values:
            return Continuation(text("prompt"), " " * (not self._is_apart) + _ending(values), self._is_apart)
        if "messages" in values:
            messages = read_messages(values["messages"])
        elif isinstance(values.get("prompt"), list):
            messages = _split_chat(values["prompt"], values["completion"])
        else:
            prompt = self._prompt(reading, text)
            completion = _first_answer(values["answers"]) if "answers" in values else text("completion")
            if self._is_joined(reading) and values.get("images") in (None, "", []):
                if not completion.strip():
                    raise Empty("the completion is empty or null")
                return Continuation(prompt, completion, self._is_apart)
            messages = [*_history(values.get("history")), Message("user", prompt), reply(completion, text("reasoning"))]
        if system := text("system"):
            if messages and messages[0].role == "system" and messages[0].content != system:
                raise RowFault("the chat has a system message, and the system column holds another")
            messages = messages if messages and messages[0].role == "system" else [Message("system", system), *messages]
        if self._system is not None and not (messages and messages[0].role == "system"):
            messages = [Message("system", self._system), *messages]
        args = {} if is_absent(values.get("args")) else as_structure(values["args"], dict, "chat_template_kwargs")
        if self._takes_images:
            messages = marks.placed(messages, values.get("images"))
        elif any(message.images for message in messages) or not (is_absent(own := values.get("images")) or own == []):
            raise RowFault(
                "it has an image, but the model takes none, or its processor is missing or needs code of its own. To "
                "leave a column of images out, name the others in data.columns"
            )
        return Chat(tuple(messages), read_tools(values.get("tools")), args, self._folder)

    def _is_joined(self, reading: Reading) -> bool:
        """Without a template, a prompt that is meant literally runs straight on into its completion."""
        is_chat = self._system is not None or reading.paths.keys() & {"system", "history", "tools", "reasoning"}
        if self._has_template or is_chat:
            return False
        return self._wants_none or bool(self._template) or normalised(reading.paths["prompt"][-1]) == "prompt"

    def _prompt(self, reading: Reading, text: Callable[[str], str]) -> str:
        if self._template:
            if (fields := [role for role in reading.paths if role[0] == "{"]) and not any(map(text, fields)):
                raise RowFault("every column that data.prompt_template names is empty or null")
            return fill(self._template, lambda name: text(f"{{{name}}}"))
        if not text("prompt").strip():
            raise RowFault(f"the column {reading.paths['prompt'][0]} is empty or null")
        # A passage comes before its question; Alpaca's input comes after its instruction.
        is_after = normalised(reading.paths["prompt"][0]) == "instruction"
        parts = (text("prompt"), text("context")) if is_after else (text("context"), text("prompt"))
        return "\n\n".join(part for part in parts if part.strip())


def _follow(row: dict[str, Any], path: tuple[str, ...]) -> Any:
    value = row[path[0]]
    for key in path[1:]:
        try:
            value = value[int(key)] if isinstance(value, list) else as_structure(value, dict, path[0])[key]
        except (KeyError, IndexError, ValueError):
            raise RowFault(f"the row has nothing at {'.'.join(path)}") from None
    return value


def _tokenised(values: dict[str, Any]) -> Sample:
    lists = {role: as_structure(value, list, role) for role, value in values.items() if not is_absent(value)}
    ids = lists.get("input_ids", [])
    for role, numbers in lists.items():
        if not set(map(type, numbers)) <= ({int} if role in ("input_ids", "labels") else {int, bool}):
            raise RowFault(f"{role} must hold whole numbers only")
        if len(numbers) != len(ids):
            raise RowFault(f"it has {len(ids)} input_ids but {len(numbers)} values in {role}")
    if not all(lists.get("attention_mask", ())):
        raise RowFault("its attention_mask marks padding; store rows without padding")
    labels = lists.get("labels", ids)
    if "mask" in lists:
        labels = [label if kept else IGNORE for label, kept in zip(labels, lists["mask"], strict=True)]
    tokens = [*ids, *(label for label in labels if label != IGNORE)]
    if tokens and not 0 <= min(tokens) <= max(tokens) < 2**31:
        raise RowFault(f"token id {min(tokens) if min(tokens) < 0 else max(tokens)} is outside the model's vocabulary")
    return Sample(np.array(ids, np.int32), np.array(labels, np.int32))


def _ending(values: dict[str, Any]) -> str:
    endings, label = as_structure(values["endings"], list, "endings"), as_text(values["label"], "label").strip()
    if not label.isdecimal() or int(label) >= len(endings):
        raise RowFault(f"the label {label!r} is not the number of one of the {len(endings)} endings")
    return as_text(endings[int(label)], "an ending")


def _first_answer(answers: Any) -> str:
    """SQuAD's answers: a list of objects, or an object of lists. The others are variants, for scoring."""
    if isinstance(answers, str) and answers.lstrip().startswith(("{", "[")):
        answers = as_structure(answers, dict if answers.lstrip().startswith("{") else list, "answers")
    options = answers.get("text") if isinstance(answers, dict) else answers
    if not options:
        raise Empty("the question has no answer")
    first = options[0] if isinstance(options, list) else options
    return as_text(first.get("text") if isinstance(first, dict) else first, "the answer").strip()


def _split_chat(prompt: list[Any], completion: Any) -> list[Message]:
    """A prompt that is itself a chat. Replies within it are context."""
    context = read_messages([{**item, "weight": 0} if isinstance(item, dict) else item for item in prompt])
    return context + (read_messages(completion) if isinstance(completion, list) else [reply(as_text(completion, "it"))])


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges, as pairs."""
    messages = []
    for pair in [] if is_absent(value) else as_structure(value, list, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise RowFault("history must be a list of [prompt, reply] pairs")
        messages += [
            Message("user", as_text(pair[0], "a prompt in history")),
            reply(as_text(pair[1], "a reply in history")),
        ]
    return messages
