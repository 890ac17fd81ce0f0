"""Putting a row's images in their places: content parts, or `<image>` markers with a column of images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truetune.data.chat.messages import Message
from truetune.data.read.record import RowError
from truetune.data.rows.values import as_structure, is_absent
from truetune.errors import count

MARKER = "<image>"
MAX_IMAGES = 256  # in a row


def placed(messages: Sequence[Message], column: Any) -> list[Message]:
    """Each marker, and each part that names no image, takes the next one of the column.

    In a reply, and in a row without that column, a marker is text.
    """
    if isinstance(column, str) and column.lstrip().startswith(('["', "[]", "[{")):
        column = as_structure(column, list, "the images")
    given = [] if is_absent(column) else column if isinstance(column, list) else [column]
    messages = [m if m.role == "assistant" or column is None else _with_markers(m) for m in messages]
    slots = [image for message in messages for _, image in message.images]
    if len(slots) > MAX_IMAGES:
        raise RowError(f"it has {len(slots):,} images, and the limit is {MAX_IMAGES}")
    waiting = [image for image in slots if _is_open(image)]
    if len(waiting) != len(given):
        cure = f". Write {MARKER} where each belongs, if need be in data.prompt_template" * (not waiting)
        raise RowError(f"it has {count(len(waiting), 'image marker')} and {count(len(given), 'image')} for them{cure}")
    order = [number if index is None else index for number, index in enumerate(waiting)]
    if sorted(order) != list(range(len(given))):
        raise RowError("the indexes of its image parts do not name each of its images once")
    rest = (given[index] for index in order)
    return [
        replace(m, images=tuple((at, next(rest) if _is_open(own) else own) for at, own in m.images)) for m in messages
    ]


def _is_open(image: Any) -> bool:
    """Nothing, or a place in the column."""
    return image is None or type(image) is int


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
