"""From a row to the example that it holds. Each row is read by its own columns, so one file may mix shapes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from truetune.data.chat.flags import check_columns
from truetune.data.chat.messages import Chat, Message, read_messages, read_system, read_tools, reply
from truetune.data.chat.roles import is_reply
from truetune.data.images import marks
from truetune.data.read.record import Empty, Passage, RowError
from truetune.data.read.sources import DataFile
from truetune.data.rows import tokenised
from truetune.data.rows.columns import IMAGES, ColumnMapping, Columns, RowFormatError, normalised
from truetune.data.rows.feedback import Verdicts, require_wanted_replies
from truetune.data.rows.padding import Padding
from truetune.data.rows.prompt_template import fill
from truetune.data.rows.replies import require_no_preference, require_no_reply_aside
from truetune.data.rows.values import as_chat, as_structure, as_text, is_absent, is_broken_chat, is_mode, kind
from truetune.data.samples import Sample
from truetune.errors import join_names


class Continuation(NamedTuple):
    """A prompt and what follows it, with nothing between them."""

    prompt: str
    completion: str
    is_apart: bool = False  # each is tokenised by itself


Example = Chat | Continuation | Passage | Sample


class Shapes:
    """Turns the rows of one source into examples."""

    def __init__(
        self, origin: DataFile, has_template: bool, wants_none: bool, takes_images: bool, tokenizer: Any
    ) -> None:
        """`wants_none`: the recipe asks for no chat template. `tokenizer` is None for a model without one."""
        self.columns = Columns(origin, takes_images)
        self._takes_images, self._folder = takes_images, origin.folder
        self._has_template, self._wants_none = has_template, wants_none
        self._system, self._is_apart, self._inherited = origin.system_prompt, origin.is_apart, origin.inherited
        self._verdicts, self._padding = Verdicts(origin, self.columns.is_header), Padding(tokenizer)
        self._readings: dict[tuple[str, ...], ColumnMapping] = {}

    def read(self, row: Any) -> tuple[ColumnMapping, Example]:
        if isinstance(row, list) and row and isinstance(row[0], dict):
            row = {"messages": row}
        if not isinstance(row, dict):
            raise RowError(f"a row must be an object, not {kind(row)}")
        row = self.columns.visible(row)
        try:
            reading = self._reading(row)
        except RowFormatError:
            require_no_preference(row, None)
            raise
        require_no_preference(row, reading)
        self._verdicts.require_wanted(row, reading)
        values = {role: _follow(row, path) for role, path in reading.paths.items()}
        example = self._example(row, reading, values)
        messages = example.messages if isinstance(example, Chat) else ()
        require_wanted_replies(messages)
        unused = tokenised.about_the_row(row, reading.unused) if isinstance(example, Sample) else reading.unused
        check_columns(row, unused, [message.is_trained for message in messages])
        idle_images = [name for name in reading.unused if normalised(name) in IMAGES and row[name]]
        if self._takes_images and idle_images and "images" not in values:
            raise RowError(
                f"its column {idle_images[0]} would not be used: images need a prompt. For "
                f"captions, set data.prompt_template to {marks.MARKER} and name data.columns.completion"
            )
        if self._system is not None and not isinstance(example, Chat) and "system_prompt" not in self._inherited:
            raise RowFormatError("its source has a system_prompt, but it is no chat")
        if self._is_apart and not isinstance(example, Continuation) and "is_apart" not in self._inherited:
            raise RowFormatError("its source has tokenise_apart, but it is no prompt and completion without a template")
        return reading, example

    def _reading(self, row: dict[str, Any]) -> ColumnMapping:
        # Where shapes were stored together, each row has the others' columns as nulls.
        names = tuple(name for name, value in row.items() if value is not None)
        reading = self._readings.get(names)
        if reading is None:
            reading = self.columns.reading(names if self.columns.is_header(names) else tuple(row))
            if "input_ids" in reading.paths:
                obeyed = {f"column {name}": (name,) for name in reading.unused if tokenised.is_read(name, row[name])}
                unused = tuple(name for name in reading.unused if (name,) not in obeyed.values())
                reading = replace(reading, paths={**reading.paths, **obeyed}, unused=unused)
            if len(self._readings) < 1000 and reading.columns == names:
                self._readings[names] = reading
        unanswered = reading.unused and len(names) < len(row) and self.columns.unanswered(row, reading)
        if unanswered:
            raise Empty(f"the reply is empty or null (the column {unanswered})")
        if "reasoning" in reading.paths and not reading.is_named and is_mode(row[reading.paths["reasoning"][0]]):
            return reading.without("reasoning")  # it says whether the reply has any
        return reading

    def _example(self, row: dict[str, Any], reading: ColumnMapping, values: dict[str, Any]) -> Example:
        def text(role: str) -> str:
            return as_text(values.get(role), _column(reading, role))

        if "input_ids" in values:
            return tokenised.read_tokenised(row, reading, values, self._padding)
        if "text" in values:
            return _passage(text("text"), reading)
        if "endings" in values:
            return Continuation(text("prompt"), " " * (not self._is_apart) + _ending(values), self._is_apart)
        if "messages" in values:
            cell = values["messages"]
            messages = read_messages(cell if isinstance(cell, list) else as_chat(cell) or cell)
            require_no_reply_aside(row, reading, messages)
        else:
            asked, answered = _chats(reading, values)
            prompt = "" if asked else self._prompt(reading, text)
            if answered:
                replies = _replies(answered, reading, text("reasoning"))
            else:
                completion = _first_answer(values["answers"]) if "answers" in values else text("completion")
                if not asked and self._is_joined(reading) and values.get("images") in (None, "", []):
                    if not completion.strip():
                        raise Empty("the completion is empty or null")
                    return Continuation(prompt, completion, self._is_apart)
                replies = [reply(completion, text("reasoning"))]
            context = _as_context(asked, reading, values) if asked else [Message("user", prompt)]
            messages = [*_history(values.get("history")), *context, *replies]
        system = read_system(values.get("system"), "the system prompt")
        if system:
            if messages and messages[0].role == "system" and messages[0].content != system:
                raise RowError("the chat has a system message, and the system column holds another")
            messages = messages if messages and messages[0].role == "system" else [Message("system", system), *messages]
        if self._system is not None and not (messages and messages[0].role == "system"):
            messages = [Message("system", self._system), *messages]
        args = {} if is_absent(values.get("args")) else as_structure(values["args"], dict, "chat_template_kwargs")
        if self._takes_images:
            messages = marks.placed(messages, values.get("images"))
        elif any(message.images for message in messages) or not (is_absent(own := values.get("images")) or own == []):
            raise RowError(
                "it has an image, but the model takes none, or its processor is missing or needs code of its own. To "
                "leave a column of images out, name the others in data.columns"
            )
        return Chat(tuple(messages), read_tools(values.get("tools")), args, self._folder)

    def _is_joined(self, reading: ColumnMapping) -> bool:
        """Without a template, a prompt that is meant literally runs straight on into its completion."""
        is_chat = self._system is not None or reading.paths.keys() & {"system", "history", "tools", "reasoning"}
        if self._has_template or is_chat:
            return False
        return self._wants_none or bool(reading.template) or normalised(reading.paths["prompt"][-1]) == "prompt"

    def _prompt(self, reading: ColumnMapping, text: Callable[[str], str]) -> str:
        if reading.template:
            fields = [role for role in reading.paths if role[0] == "{"]
            if fields and not any(map(text, fields)):
                raise RowError("every column that data.prompt_template names is empty or null")
            return fill(reading.template, lambda name: text(f"{{{name}}}"))
        if not text("prompt").strip():
            raise RowError(f"the column {reading.paths['prompt'][0]} is empty or null")
        # A passage comes before its question; Alpaca's input comes after its instruction.
        is_after = normalised(reading.paths["prompt"][0]) == "instruction"
        parts = (text("prompt"), text("context")) if is_after else (text("context"), text("prompt"))
        return "\n\n".join(part for part in parts if part.strip())


def _follow(row: dict[str, Any], path: tuple[str, ...]) -> Any:
    value = row[path[0]]
    if isinstance(value, RowError):  # a spreadsheet's cell that has no value
        raise value
    for key in path[1:]:
        try:
            value = value[int(key)] if isinstance(value, list) else as_structure(value, dict, path[0])[key]
        except (KeyError, IndexError, ValueError):
            raise RowError(f"the row has nothing at {'.'.join(path)}") from None
    return value


def _column(reading: ColumnMapping, role: str) -> str:
    return ".".join(reading.paths.get(role, (role,)))


def _passage(text: str, reading: ColumnMapping) -> Passage:
    if not text.strip():
        raise Empty("the text is empty or null")
    if not reading.is_named and text.startswith("[") and as_chat(text):
        column = _column(reading, "text")
        raise RowFormatError(
            f"its column {column} holds a chat. Set data.columns to {{messages: {column}}}, or to {{text: {column}}} "
            "to train its brackets and all"
        )
    return Passage(text)


def _chats(reading: ColumnMapping, values: dict[str, Any]) -> tuple[list[Any] | None, list[Any] | None]:
    """The messages in the prompt and those in the completion. Each is None where it is plain text."""
    prompt, completion = values.get("prompt"), values.get("completion")
    asked, answered = as_chat(prompt), as_chat(completion) or _calls(values)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        asked = prompt
    if isinstance(prompt, str) and asked and not answered and is_reply(asked[-1]):
        asked = None  # a finished chat that the completion is about, as for a summary
    if isinstance(completion, str) and answered and not asked:
        # Unless it is a list of replies, it is a chat or a message that the prompt asks the model to write.
        answered = answered if completion.lstrip().startswith("[") and is_reply(answered[0]) else None
    if is_broken_chat(prompt) or (asked and is_broken_chat(completion)):
        column = _column(reading, "prompt" if is_broken_chat(prompt) else "completion")
        raise RowError(f"its column {column} begins like a list of messages, but is not valid JSON")
    if answered and not asked and not is_reply(answered[0]):
        column = _column(reading, "completion")
        raise RowFormatError(f"its column {column} holds a whole chat. Set data.columns to {{messages: {column}}}")
    if asked and answered and answered[: len(asked)] == asked:  # the completion is the whole chat
        answered = answered[len(asked) :] or answered
    return asked, answered


def _calls(values: dict[str, Any]) -> list[Any] | None:
    """A reply for a column that lists tool calls, as xLAM's `answers` does."""
    listed = values.get("answers", values.get("completion"))
    if isinstance(listed, str) and "answers" in values and listed.lstrip().startswith("["):
        listed = as_structure(listed, list, "answers")
    first = listed[0] if isinstance(listed, list) and listed else None
    if not isinstance(first, dict) or "text" in first or first.keys().isdisjoint(("name", "function")):
        return None
    # A list of people has names too.
    is_call = values.get("tools") or not first.keys().isdisjoint(("function", "arguments", "parameters", "args"))
    return [{"role": "assistant", "tool_calls": listed}] if is_call else None


def _as_context(prompt: list[Any], reading: ColumnMapping, values: dict[str, Any]) -> list[Message]:
    """A prompt that is itself a chat. Replies within it are context."""
    try:
        messages = read_messages(prompt, is_context=True)
    except RowError as fault:
        raise type(fault)(f"in {_column(reading, 'prompt')}, {fault}") from None
    context = as_text(values.get("context"), _column(reading, "context")).strip()
    if not any(context in message.content for message in messages):
        raise RowError(
            f"its {_column(reading, 'prompt')} is a chat, so its column {_column(reading, 'context')} has no place. "
            "Put that into a message, or name the other columns in data.columns"
        )
    return messages


def _replies(completion: list[Any], reading: ColumnMapping, reasoning: str) -> list[Message]:
    """A completion that is a chat. Reasoning from a column of its own belongs to the first reply."""
    first, *others = read_messages(completion)
    if reasoning.strip():
        if first.role != "assistant" or first.reasoning not in ("", reasoning):
            raise RowError(f"its column {_column(reading, 'reasoning')} holds other reasoning than its reply does")
        first = replace(first, reasoning=reasoning)
    return [first, *others]


def _ending(values: dict[str, Any]) -> str:
    endings, label = as_structure(values["endings"], list, "endings"), as_text(values["label"], "label").strip()
    if not label.isdecimal() or int(label) >= len(endings):
        raise RowError(f"the label {label!r} is not the number of one of the {len(endings)} endings")
    return as_text(endings[int(label)], "an ending")


def _first_answer(answers: Any) -> str:
    """SQuAD's answers: a list of objects, or an object of lists. The others are variants, for scoring."""
    if isinstance(answers, str) and answers.lstrip().startswith(("{", "[")):
        answers = as_structure(answers, dict if answers.lstrip().startswith("{") else list, "answers")
    options = answers.get("text", answers) if isinstance(answers, dict) else answers
    if not options:
        raise Empty("the question has no answer")
    first = options[0] if isinstance(options, list) else options
    if isinstance(first, dict) and "text" not in first:
        raise RowError(
            f"its answers hold neither text nor tool calls, but objects with {join_names(first) or 'no keys'}"
        )
    return as_text(first.get("text") if isinstance(first, dict) else first, "the answer").strip()


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges, as pairs."""
    messages = []
    for pair in [] if is_absent(value) else as_structure(value, list, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise RowError("history must be a list of [prompt, reply] pairs")
        messages += [
            Message("user", as_text(pair[0], "a prompt in history")),
            reply(as_text(pair[1], "a reply in history")),
        ]
    return messages
