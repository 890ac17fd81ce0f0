"""Writes the tables of docs/recipe.md from the recipe's JSON Schema."""

import re
from pathlib import Path

from truetune.recipe.reference import describe_keys, json_schema, section_keys

PAGE = Path(__file__).parents[2] / "docs/recipe.md"


def row(key):
    takes = ", ".join([*(f"`{choice}`" for choice in key.choices), *key.kinds])
    default = "" if key.default is None else f"`{key.default}`"
    return f"| `{key.name}` | {takes} | {default} | {key.meaning} |"


def tables():
    schema = json_schema()
    nodes = schema["properties"] | schema["$defs"]
    sections = {name: list(describe_keys(node)) for name, node in nodes.items() if section_keys(node)}
    sections["the recipe"] = [key for key in describe_keys(schema) if "." not in key.name]
    return {
        name: ["| Key | Takes | Default | Meaning |", "|---|---|---|---|", *map(row, keys)]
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
