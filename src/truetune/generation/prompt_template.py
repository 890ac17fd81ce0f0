"""Putting what is typed into the `data.prompt_template` that training had."""

from collections.abc import Sequence
from dataclasses import dataclass

from truetune.data.images.marks import MARKER
from truetune.data.rows.prompt_template import fields, fill
from truetune.errors import BadInput, join_names


@dataclass(frozen=True)
class PromptTemplate:
    template: str
    given: dict[str, str]  # all fields but the one that is typed

    @staticmethod
    def of(template: str | None, assignments: Sequence[str]) -> "PromptTemplate | None":
        """`assignments` are NAME=TEXT. None where there are none, and it is not plain where a prompt belongs."""
        names = fields(template or "")
        if assignments and not names:
            raise BadInput("--field needs a data.prompt_template with fields, and the same one for all training data.")
        if not template or (len(names) > 1 and not assignments):
            return None
        return PromptTemplate(template, _given(assignments, names))

    @property
    def takes_text(self) -> bool:
        """A template for captions has no place for it, and stands for an empty prompt."""
        return bool(fields(self.template))

    def filled(self, text: str, images: int | None) -> str:
        """`images` are those of this turn, or None for a model that takes none, to which a marker is text."""
        if text.strip() and not self.takes_text:
            return text
        own = fill(self.template, lambda name: self.given.get(name, "")).count(MARKER)
        if images is not None and MARKER in text:  # those that are typed go first
            markers = ""
        elif images is None or (images and own > 1):
            markers = MARKER
        else:
            markers = MARKER * images
        given = {name: value.replace(MARKER, markers) for name, value in self.given.items()}
        return fill(self.template.replace(MARKER, markers), lambda name: given.get(name, text))


def _given(assignments: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    for name, equals, text in (assignment.partition("=") for assignment in assignments):
        if not equals or name not in names:
            raise BadInput(f"--field takes NAME=TEXT, where NAME is one of: {join_names(names)}. It got {name[:80]!r}.")
        if name in given:
            raise BadInput(f"--field gives {name} twice.")
        given[name] = text
    if given and len(left := [name for name in names if name not in given]) != 1:
        raise BadInput(f"--field has to leave one field for the prompt, and it leaves {join_names(left) or 'none'}.")
    return given
