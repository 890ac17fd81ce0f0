"""The content behind a recipe's names: which data, and which base model."""

from dataclasses import dataclass
from pathlib import Path

from truetune.errors import join_names


@dataclass(frozen=True)
class Identity:
    data: list[list[str]]  # the name and the digest of each source, and of a template that the recipe names
    tokens: str  # a digest of the training samples
    base: str  # a hub id, or an absolute path
    revision: str | None  # of a model on the hub
    base_files: dict[str, str]  # the digest of each, for a model in a folder

    def changes_since(self, before: "Identity") -> list[str]:
        """Moving or renaming changes nothing."""
        changes = self.base_changes_since(before)
        old, new = ([digest for _, digest in side.data] for side in (before, self))
        if old != new:
            edited = [name for name, digest in self.data if digest not in old]
            gone = [name for name, digest in before.data if digest not in new and name not in edited]
            parts = [
                f"{what}: {join_names(names)}" for what, names in (("new or edited", edited), ("gone", gone)) if names
            ]
            changes.append(f"the data has changed ({'; '.join(parts) or 'the order of its sources'})")
        elif self.tokens != before.tokens and not changes:
            changes.append("the same data now gives other training samples")
        return changes

    def base_changes_since(self, before: "Identity") -> list[str]:
        if self.revision != before.revision:
            old, new = (f"{side.base} at {side.revision}" if side.revision else side.base for side in (before, self))
            return [f"the base model has changed (from {old} to {new})"]
        names = {**before.base_files, **self.base_files}
        edited = [name for name in names if before.base_files.get(name) != self.base_files.get(name)]
        return [f"the base model has changed ({join_names(edited)} in {Path(self.base)})"] if edited else []
