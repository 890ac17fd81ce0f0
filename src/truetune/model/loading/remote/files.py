"""Which files hold a model's own code. Reads them, and runs none."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from truetune.errors import BadInput
from truetune.model.loading.source import Source, locate

NAMING_FILES = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_GENERATION = "custom_generate/generate.py"  # transformers runs it too, though no file names it
_REFERENCE = re.compile(r"(?:(.+)--)?(\w[\w-]*)\.(\w+)")
_IMPORT = re.compile(r"^\s*(?:from|import)\s+\.(\w+)(?:\s|$)", re.MULTILINE)


def code_files(source: Source, elsewhere: bool = True) -> dict[str, Path]:
    """Return the modules in any `auto_map` and all that they import.

    `elsewhere` also fetches those of other repositories.
    Without it the code is not going to run, so offline a file that is not cached is left out.
    """
    wanted = [(source, _GENERATION)]
    for reference in (ref for name in NAMING_FILES for ref in _references(source.read_json(name))):
        if match := _REFERENCE.fullmatch(reference):
            if elsewhere or not match[1]:
                wanted.append((locate(match[1]) if match[1] else source, f"{match[2]}.py"))
        elif elsewhere:
            raise BadInput(f"{source.name} has {reference} in an auto_map, which is not of the form module.Class.")
    found: dict[str, Path] = {}
    while wanted:
        home, name = wanted.pop()
        path = home.file(name, is_needed=elsewhere)
        if path is None or found.get(name) == path:
            continue
        if name in found and found[name].read_bytes() != path.read_bytes():
            raise BadInput(f"{source.name} takes code from several places, and two of them have a file {name}.")
        found[name] = path
        wanted += [(home, str(PurePosixPath(name).with_name(f"{module}.py"))) for module in imported(path)]
    return dict(sorted(found.items()))


def imported(path: Path) -> set[str]:
    """The modules beside it that it may import: those that transformers finds, and those of `from . import x`."""
    text = path.read_bytes()
    names = set(_IMPORT.findall(text.decode(errors="replace")))
    try:
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom) and node.level == 1]
    except (SyntaxError, ValueError):
        return names  # importing it will say where
    for node in nodes:
        names |= {node.module} if node.module else {alias.name for alias in node.names}
    return names


def _references(value: Any, is_in_map: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _references(inner, is_in_map or key == "auto_map")
    elif isinstance(value, list) and is_in_map:
        for inner in value:
            yield from _references(inner, is_in_map)
    elif isinstance(value, str) and is_in_map:
        yield value
