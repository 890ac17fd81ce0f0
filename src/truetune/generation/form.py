"""Putting what is typed into the `data.prompt_template` that training had."""

from collections.abc import Sequence
from dataclasses import dataclass

from truetune.data.columns import FIELD
from truetune.data.images.marks import MARKER
from truetune.errors import BadInput, some


@dataclass(frozen=True)
class Form:
    template: str
    given: dict[str, str]  # all fields but the one that is typed

    @staticmethod
    def of(template: str | None, assignments: Sequence[str]) -> "Form | None":
        """`assignments` are NAME=TEXT. None where there are none, and it is not plain where a prompt belongs."""
        names = fields(template or "")
        if not assignments:
            return Form(template, {}) if template and len(names) == 1 else None
        if not template:
            raise BadInput("--field fills in data.prompt_template, and this model's training data shared none.")
        given: dict[str, str] = {}
        for name, equals, text in (assignment.partition("=") for assignment in assignments):
            if not equals or name not in names:
                raise BadInput(f"--field takes NAME=TEXT, where NAME is one of: {some(names)}. It got {name[:80]!r}.")
            if name in given:
                raise BadInput(f"--field gives {name} twice.")
            given[name] = text
        if len(left := [name for name in names if name not in given]) != 1:
            raise BadInput(f"--field has to leave one field for the prompt, and it leaves {some(left) or 'none'}.")
        return Form(template, given)

    def filled(self, text: str, has_images: bool) -> str:
        """A later turn has no image, and so no marker. One that is typed goes before the template's."""
        template = self.template if has_images and MARKER not in text else self.template.replace(MARKER, "")
        return FIELD.sub(lambda match: self.given.get(match[1], text) if match[1] else match[0][0], template)


def fields(template: str) -> list[str]:
    return list(dict.fromkeys(match[1] for match in FIELD.finditer(template) if match[1]))
