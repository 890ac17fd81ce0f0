"""Assign a row's images to their positions in its messages: image parts, or `<image>` markers in the text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truetune.data.chat.messages import Message
from truetune.data.read.record import RowError
from truetune.data.rows.values import as_structure, is_absent
from truetune.errors import count

MARKER = "<image>"
MAX_IMAGES = 256  # in a row
_END_OF_TEXT = object()


def placed(messages: Sequence[Message], column: Any) -> list[Message]:
    """Return the messages with the images of the row's image `column` filled in.

    Each marker, and each image part that names no image, gets the next image of the column, or the one at its index.
    In a reply, and in a row without that column, a marker is ordinary text.
    """
    images = _listed_images(column)
    if column is not None:
        messages = [message if message.role == "assistant" else _with_markers(message) for message in messages]
    slots = [image for message in messages for _, image in message.images]
    if len(slots) > MAX_IMAGES:
        raise RowError(f"it has {len(slots):,} images, and the limit is {MAX_IMAGES}")
    unfilled = [slot for slot in slots if _is_unfilled(slot)]
    if len(unfilled) != len(images):
        problem = f"it has {count(len(unfilled), 'image marker')} and {count(len(images), 'image')} for them"
        if not unfilled:
            problem += f". Write {MARKER} where each belongs, if need be in data.prompt_template"
        raise RowError(problem)
    order = [number if index is None else index for number, index in enumerate(unfilled)]
    if sorted(order) != list(range(len(images))):
        raise RowError("the indexes of its image parts do not name each of its images once")
    remaining = (images[index] for index in order)
    filled = []
    for message in messages:
        positioned = [(offset, next(remaining) if _is_unfilled(slot) else slot) for offset, slot in message.images]
        filled.append(replace(message, images=tuple(positioned)))
    return filled


def _listed_images(column: Any) -> list[Any]:
    """Return the images in a cell, which may contain none, one, a list, or a list written as JSON."""
    if isinstance(column, str) and column.lstrip().startswith(('["', "[]", "[{")):
        column = as_structure(column, list, "the images")
    if is_absent(column):
        return []
    return column if isinstance(column, list) else [column]


def _is_unfilled(image: Any) -> bool:
    """Return whether an image slot still needs its image: it is None, or an index into the image column."""
    return image is None or type(image) is int


def _with_markers(message: Message) -> Message:
    """Return the message with each marker removed from its text, and an unfilled image slot at that offset."""
    text = ""
    images: list[tuple[int, Any]] = []
    start = 0
    # The last entry is not an image. It only makes the loop cover the text after the last image part.
    for end, image in (*message.images, (len(message.content), _END_OF_TEXT)):
        first, *after_markers = message.content[start:end].split(MARKER)
        text += first
        for piece in after_markers:
            images.append((len(text), None))
            text += piece
        if image is not _END_OF_TEXT:
            images.append((len(text), image))
        start = end
    return replace(message, content=text, images=tuple(images)) if images else message
