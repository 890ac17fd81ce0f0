"""Finding the files of a model's remote code. They are read, but never run."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from truetune.errors import BadInput
from truetune.model.loading.source import Source, locate

AUTO_MAP_FILES = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_GENERATION = "custom_generate/generate.py"  # transformers runs it too, though no file names it
_REFERENCE = re.compile(r"(?:(.+)--)?(\w[\w-]*)\.(\w+)")  # [repository--]module.Class
_IMPORT = re.compile(r"^\s*(?:from|import)\s+\.(\w+)(?:\s|$)", re.MULTILINE)


def code_files(source: Source, elsewhere: bool = True) -> dict[str, Path]:
    """Return the paths of the modules in any `auto_map` and of all that they import, by file name.

    With `elsewhere`, modules in other repositories are fetched too. Without it the code is not going to run, so offline
    a file that is not cached is left out.
    """
    pending = _entry_points(source, elsewhere)
    paths: dict[str, Path] = {}
    while pending:
        owner, name = pending.pop()
        path = owner.file(name, is_needed=elsewhere)
        if path is None or paths.get(name) == path:
            continue
        if name in paths and paths[name].read_bytes() != path.read_bytes():
            raise BadInput(f"{source.name} takes code from several places, and two of them have a file {name}.")
        paths[name] = path
        pending += [(owner, str(PurePosixPath(name).with_name(f"{module}.py"))) for module in imported_modules(path)]
    return dict(sorted(paths.items()))


def _entry_points(source: Source, elsewhere: bool) -> list[tuple[Source, str]]:
    """Return the files that transformers imports directly, each with the model that it belongs to."""
    entry_points = [(source, _GENERATION)]
    for name in AUTO_MAP_FILES:
        for reference in _references(source.read_json(name)):
            match = _REFERENCE.fullmatch(reference)
            if not match:
                if elsewhere:
                    raise BadInput(
                        f"{source.name} has {reference} in an auto_map, which is not of the form module.Class."
                    )
                continue
            repository, module, _ = match.groups()
            if not repository:
                entry_points.append((source, f"{module}.py"))
            elif elsewhere:
                entry_points.append((locate(repository), f"{module}.py"))
    return entry_points


def imported_modules(path: Path) -> set[str]:
    """Return the sibling modules that a file may import: those that transformers finds, and `from . import x`."""
    text = path.read_bytes()
    names = set(_IMPORT.findall(text.decode(errors="replace")))
    try:
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom) and node.level == 1]
    except (SyntaxError, ValueError):
        return names  # importing the file will report the error
    for node in nodes:
        names |= {node.module} if node.module else {alias.name for alias in node.names}
    return names


def _references(value: Any, is_in_map: bool = False) -> Iterator[str]:
    """Yield every string under an `auto_map` key, at any depth of a JSON value."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _references(inner, is_in_map or key == "auto_map")
    elif isinstance(value, list) and is_in_map:
        for inner in value:
            yield from _references(inner, is_in_map)
    elif isinstance(value, str) and is_in_map:
        yield value
