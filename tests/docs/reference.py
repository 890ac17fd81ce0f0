"""Writes the tables of docs/recipe.md from the recipe's JSON Schema."""

import json
import re
from pathlib import Path

from truetune.recipe.reference import json_schema

PAGE = Path(__file__).parents[2] / "docs/recipe.md"
_KINDS = {
    "string": "text",
    "integer": "integer",
    "number": "number",
    "boolean": "boolean",
    "array": "list",
    "object": "mapping",
}


def options(node):
    return [inner for option in node["anyOf"] for inner in options(option)] if "anyOf" in node else [node]


def keys_of(node):
    return next((option["properties"] for option in options(node) if "properties" in option), None)


def rows(keys, prefix=""):
    for name, node in keys.items():
        if inner := keys_of(node):
            yield from rows(inner, f"{prefix}{name}.")
            continue
        takes = []
        for option in options(node):
            words = option.get("enum") or [option["const"]] if option.keys() & {"enum", "const"} else []
            takes += [f"`{word}`" for word in words] or ["source" if "$ref" in option else _KINDS.get(option["type"])]
        default = node.get("default")
        default = "" if default is None else f"`{default if isinstance(default, str) else json.dumps(default)}`"
        kinds = ", ".join(filter(None, dict.fromkeys(takes)))
        yield f"| `{prefix}{name}` | {kinds} | {default} | {node['description']} |"


def tables():
    schema = json_schema()
    sections = {name: keys_of(node) for name, node in (schema["properties"] | schema["$defs"]).items() if keys_of(node)}
    sections["the recipe"] = {name: node for name, node in schema["properties"].items() if name not in sections}
    return {
        name: ["| Key | Takes | Default | Meaning |", "|---|---|---|---|", *rows(keys)]
        for name, keys in sections.items()
    }


def page():
    text = PAGE.read_text()
    for name, lines in tables().items():
        start, end = re.search(f"(?s)<!-- keys of {name} -->\n(.*?)<!-- end -->", text).span(1)
        text = text[:start] + "\n" + "\n".join(lines) + "\n\n" + text[end:]
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
