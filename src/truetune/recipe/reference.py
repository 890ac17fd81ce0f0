"""The recipe as a JSON Schema, with what each key means."""

from importlib import resources
from typing import Any

from truetune.recipe import syntax
from truetune.recipe.schema import DataSource, Recipe

_BOUNDS = {"le": "maximum", "ge": "minimum"}  # pydantic leaves a second bound under its own name
_SOURCE = {"$ref": "#/$defs/source"}


def json_schema() -> dict[str, Any]:
    """Of a recipe file. Flags may supply what that leaves out, so it requires no key but a source's path."""
    meanings = syntax.load((resources.files(__package__) / "meanings.yaml").read_bytes())
    whole = Recipe.model_json_schema()
    definitions = whole.pop("$defs")

    def resolved(node: Any, key: str) -> Any:
        if isinstance(node, list):
            return [resolved(item, key) for item in node]
        if not isinstance(node, dict):
            return node
        if name := node.get("$ref", "").rpartition("/")[2]:
            rest = {word: value for word, value in node.items() if word != "$ref"}
            return _SOURCE if name == DataSource.__name__ else resolved(definitions[name] | rest, key)
        found = {
            _BOUNDS.get(word, word): resolved(value, key)
            for word, value in node.items()
            if word not in ("title", "properties")
        }
        if "properties" in node:
            found.pop("required", None)
            found["type"] = ["object", "null"] if key in Recipe.model_fields else "object"
            keys = {name: f"{key}.{name}".lstrip(".") for name in node["properties"]}
            found["properties"] = {
                name: resolved(node["properties"][name], own) | {"description": meanings[own]}
                for name, own in keys.items()
            }
        return found

    source = resolved(definitions[DataSource.__name__], "source") | {
        "required": ["path"],
        "description": meanings["source"],
    }
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A truetune recipe"}
    return header | resolved(whole, "") | {"description": "Everything that defines a run", "$defs": {"source": source}}
