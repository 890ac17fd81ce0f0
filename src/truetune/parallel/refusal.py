"""The error for a layout that a model, its data or this release of torch does not allow."""

from truetune.errors import BadInput


class LayoutRefused(BadInput):
    """A parallel layout cannot be used, though the recipe may work with another.

    A rehearsal treats a check that needs this layout as not applicable.
    """
