"""The error for a layout that a model, its data or this release of torch does not allow."""

from truetune.errors import BadInput


class LayoutRefused(BadInput):
    """The same recipe may work on another layout. A rehearsal's check that needs this one does not apply."""
