"""Putting what is typed into the `data.prompt_template` that training had."""

from collections.abc import Sequence
from dataclasses import dataclass

from truetune.data.columns import FIELD
from truetune.data.images.marks import MARKER
from truetune.errors import BadInput, some


@dataclass(frozen=True)
class Form:
    template: str
    pieces: list[str]  # the typed text stands between them

    @staticmethod
    def of(template: str | None, assignments: Sequence[str]) -> "Form | None":
        """`assignments` are NAME=TEXT. None where there are none, and it is not plain where a prompt belongs."""
        names = _fields(template or "")
        if assignments and not names:
            raise BadInput("--field needs a data.prompt_template with fields, and the same one for all training data.")
        if not template or (len(names) > 1 and not assignments):
            return None
        given, pieces, start = _given(assignments, names), [""], 0
        for match in FIELD.finditer(template):
            pieces[-1] += template[start : match.start()] + (given.get(match[1], "") if match[1] else match[0][0])
            pieces += [""] * bool(match[1] and match[1] not in given)
            start = match.end()
        return Form(template, [*pieces[:-1], pieces[-1] + template[start:]])

    @property
    def takes_text(self) -> bool:
        """A template for captions has no place for it, and stands for an empty prompt."""
        return len(self.pieces) > 1

    def filled(self, text: str, images: int | None) -> str:
        """`images` are those of this turn, or None for a model that takes none, to which a marker is text."""
        if text.strip() and not self.takes_text:
            return text
        if images is None or (images and MARKER not in text and "".join(self.pieces).count(MARKER) > 1):
            return text.join(self.pieces)
        markers = "" if MARKER in text else MARKER * images  # those that are typed go first
        return text.join(piece.replace(MARKER, markers) for piece in self.pieces)


def _fields(template: str) -> list[str]:
    return list(dict.fromkeys(match[1] for match in FIELD.finditer(template) if match[1]))


def _given(assignments: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    for name, equals, text in (assignment.partition("=") for assignment in assignments):
        if not equals or name not in names:
            raise BadInput(f"--field takes NAME=TEXT, where NAME is one of: {some(names)}. It got {name[:80]!r}.")
        if name in given:
            raise BadInput(f"--field gives {name} twice.")
        given[name] = text
    if given and len(left := [name for name in names if name not in given]) != 1:
        raise BadInput(f"--field has to leave one field for the prompt, and it leaves {some(left) or 'none'}.")
    return given
