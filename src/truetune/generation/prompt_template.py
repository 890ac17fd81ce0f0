"""Filling the `data.prompt_template` of a training run with what the user types."""

from collections.abc import Sequence
from dataclasses import dataclass

from truetune.data.images.marks import MARKER
from truetune.data.rows.prompt_template import fields, fill
from truetune.errors import BadInput, join_names


@dataclass(frozen=True)
class PromptTemplate:
    """A prompt template in which one field is left for the typed text, if it has any fields."""

    template: str
    given: dict[str, str]  # the values of all other fields, from --field

    @staticmethod
    def of(template: str | None, assignments: Sequence[str]) -> "PromptTemplate | None":
        """Combine a template with the NAME=TEXT `assignments` of --field.

        Return None if there is no template, or if it has several fields and no assignments single out the one to type.
        """
        names = fields(template or "")
        if assignments and not names:
            raise BadInput("--field needs a data.prompt_template with fields, and the same one for all training data.")
        if not template or (len(names) > 1 and not assignments):
            return None
        return PromptTemplate(template, _parse_assignments(assignments, names))

    @property
    def takes_text(self) -> bool:
        """Return whether the template has a field. One without, as for captions, is used for an empty prompt."""
        return bool(fields(self.template))

    def filled(self, text: str, images: int | None) -> str:
        """Return the prompt for the typed `text`, with image markers to match the images.

        `images` is the number of images in this turn. It is None for a model that accepts none, to which a marker is
        ordinary text.
        """
        if text.strip() and not self.takes_text:
            return text
        template_markers = fill(self.template, lambda name: self.given.get(name, "")).count(MARKER)
        if images is not None and MARKER in text:  # typed markers replace the template's
            markers = ""
        elif images is None or (images and template_markers > 1):
            markers = MARKER
        else:
            markers = MARKER * images
        given = {name: value.replace(MARKER, markers) for name, value in self.given.items()}
        return fill(self.template.replace(MARKER, markers), lambda name: given.get(name, text))


def _parse_assignments(assignments: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Parse NAME=TEXT assignments. If there are any, they must leave exactly one of `names` unassigned."""
    given: dict[str, str] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or name not in names:
            raise BadInput(f"--field takes NAME=TEXT, where NAME is one of: {join_names(names)}. It got {name[:80]!r}.")
        if name in given:
            raise BadInput(f"--field gives {name} twice.")
        given[name] = text
    unassigned = [name for name in names if name not in given]
    if given and len(unassigned) != 1:
        raise BadInput(
            f"--field has to leave one field for the prompt, and it leaves {join_names(unassigned) or 'none'}."
        )
    return given
