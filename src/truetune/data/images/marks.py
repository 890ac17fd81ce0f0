"""Putting a row's images in their places: content parts, or `<image>` markers with a column of images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truetune.data.chat.messages import Message
from truetune.data.read.record import RowFault
from truetune.data.values import as_structure, is_absent
from truetune.errors import count

MARKER = "<image>"
MAX_IMAGES = 256  # in a row


def placed(messages: Sequence[Message], column: Any) -> list[Message]:
    """Each marker, and each part that names no image, takes the next one of the column."""
    if isinstance(column, str) and column.lstrip().startswith(('["', "[]", "[{")):
        column = as_structure(column, list, "the images")
    given = [] if is_absent(column) else column if isinstance(column, list) else [column]
    messages = [_with_markers(message) for message in messages]
    slots = [image for message in messages for _, image in message.images]
    if (open_slots := slots.count(None)) != len(given):
        cure = f". Write {MARKER} where each belongs, if need be in data.prompt_template" * (not open_slots)
        raise RowFault(f"it has {count(open_slots, 'image marker')} and {count(len(given), 'image')} for them{cure}")
    if len(slots) > MAX_IMAGES:
        raise RowFault(f"it has {len(slots):,} images, and the limit is {MAX_IMAGES}")
    if any(message.images and message.role == "assistant" for message in messages):
        raise RowFault("a reply holds an image, which no model could be trained to write")
    rest = iter(given)
    return [
        replace(m, images=tuple((at, next(rest) if image is None else image) for at, image in m.images))
        for m in messages
    ]


def _with_markers(message: Message) -> Message:
    """The markers leave the text."""
    text, images, start = "", [], 0
    for end, image in (*message.images, (len(message.content), ...)):
        first, *others = message.content[start:end].split(MARKER)
        text, start = text + first, end
        for piece in others:
            images.append((len(text), None))
            text += piece
        images += [] if image is ... else [(len(text), image)]
    return replace(message, content=text, images=tuple(images)) if images else message
