"""Reading and writing YAML, with the scalars of YAML 1.2. PyYAML follows 1.1 unless told otherwise."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml

from truetune.recipe import limits, scalars, secrets

_TAG = "tag:yaml.org,2002:"
_RESOLVERS = [(_TAG + tag, re.compile(f"(?:{pattern})$")) for tag, pattern in scalars.PATTERNS.items()]
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_NO_BREAK_SPACE = re.compile(r"([\w.]+:)?\xa0")  # in an indentation, or after a key
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_YAML_TOKEN = re.compile(r"'(<[a-z ]+>|[^\w\\]|\\[a-z])'")  # such as '<block end>', ':' and '\t'


class RepeatedKey(yaml.MarkedYAMLError):
    """A mapping has the same key twice."""


class _Loader(yaml.SafeLoader):
    """A YAML 1.2 loader that records repeated keys and keeps environment variables as text.

    It measures the document while parsing, because PyYAML does not limit what aliases expand to.
    """

    yaml_implicit_resolvers = {None: _RESOLVERS}  # noqa: RUF012

    def __init__(self, text: str | bytes, has_inner_env: bool = False) -> None:
        super().__init__(_replace_json_tabs(text))
        self.repeated: list[RepeatedKey] = []
        self._has_inner_env = has_inner_env
        self._size = limits.Size()
        self._depth = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}  # values and characters of each parsed node

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Parse a node and count its size. An alias counts as much as the node that it refers to."""
        is_alias = self.check_event(yaml.AliasEvent)
        values_before = self._size.values
        characters_before = self._size.characters
        self._depth += 1
        limits.require_depth(self._depth)
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if not is_alias:
            self._size.add(1, len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self._sizes[node] = self._size.values - values_before, self._size.characters - characters_before
        elif node in self._sizes:
            self._size.add(*self._sizes[node])
        else:
            raise limits.TooLarge("It has an alias inside its own anchor, so it has no end.")
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        """Parse a scalar, and reject a no-break space that was meant as an ordinary one."""
        node = super().compose_scalar_node(anchor)
        if node.style is None and _NO_BREAK_SPACE.match(node.value):
            problem = "it has a no-break space, as in text from a web page. Type an ordinary space, or quote the text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Parse a mapping, record its repeated keys, and mark environment variables as text."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for position, (key, value) in enumerate(node.value):
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value == "env_vars" or (key.value == "env" and (self._has_inner_env or self._depth == 1)):
                node.value[position] = key, _as_variables(value)
            elif key.value.startswith(("env.", "ci.env_vars.")):  # among a suite's overrides
                node.value[position] = key, _as_text(value)
            if key.value in seen:
                problem = f"the key {secrets.key_without_value(key.value)} is given twice"
                self.repeated.append(RepeatedKey(problem=problem, problem_mark=key.start_mark))
            seen.add(key.value)
        return node

    def construct_scalar(self, node: Any) -> Any:
        """Return a scalar's text with surrogate pairs joined. JSON writes an emoji as such a pair."""
        text = super().construct_scalar(node)
        return _SURROGATE_PAIR.sub(lambda pair: pair[0].encode("utf-16", "surrogatepass").decode("utf-16"), text)

    def construct(self, node: yaml.Node | None, repeated: list[RepeatedKey] | None = None) -> Any:
        """Return the Python value of a document. A repeated key is raised, or added to `repeated` if given."""
        if repeated is not None:
            repeated += self.repeated
        elif self.repeated:
            raise self.repeated[0]
        return None if node is None else self.construct_document(node)


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


def _replace_json_tabs(text: str | bytes) -> str | bytes:
    """Replace tabs with spaces if the text is JSON.

    JSON may be indented with tabs, which PyYAML rejects. Its strings never contain a literal tab.
    """
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return text.replace(b"\t", b" ") if isinstance(text, bytes) else text.replace("\t", " ")
    return text


def _as_variables(node: Any) -> Any:
    """Return a mapping whose values stay as they were written: `8.10` and `007` are text to the environment."""
    if not isinstance(node, yaml.MappingNode):
        return node
    pairs = []
    for key, value in node.value:
        if key.tag != _TAG + "merge":
            pairs.append((key, _as_text(value)))
        elif isinstance(value, yaml.SequenceNode):
            pairs.append((key, yaml.SequenceNode(value.tag, [_as_variables(item) for item in value.value])))
        else:
            pairs.append((key, _as_variables(value)))
    return yaml.MappingNode(node.tag, pairs, node.start_mark, node.end_mark)


def _as_text(node: yaml.Node) -> yaml.Node:
    """Return a boolean or number node as a string node, and any other node unchanged."""
    is_typed_scalar = isinstance(node, yaml.ScalarNode) and node.tag in (_TAG + "bool", _TAG + "int", _TAG + "float")
    return yaml.ScalarNode(_TAG + "str", node.value) if is_typed_scalar else node


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes any text that YAML 1.1 or 1.2 would read as another type."""


for _tag, _pattern in _RESOLVERS:
    _Dumper.add_implicit_resolver(_tag, _pattern, None)


def load(text: str | bytes, has_inner_env: bool = False, repeated: list[RepeatedKey] | None = None) -> Any:
    """Parse a YAML document.

    The values of a top-level `env` stay text. With `has_inner_env`, so do those of an `env` at any depth.
    A repeated key raises RepeatedKey. If `repeated` is given, the error is added to it and the last value is used.
    """
    loader = _Loader(text, has_inner_env)
    return loader.construct(loader.get_single_node(), repeated)


def load_variables(text: str) -> Any:
    """Parse a mapping of environment variables, whose values stay text."""
    loader = _Loader(text)
    return loader.construct(_as_variables(loader.get_single_node()))


def explain(error: yaml.MarkedYAMLError) -> str:
    """Describe a YAML error without quoting the file, whose text may be a secret."""
    text = ", ".join(filter(None, (error.context, error.problem)))
    text = _QUOTED.sub(lambda quoted: quoted[0] if _YAML_TOKEN.fullmatch(quoted[0]) else "(not shown)", text)
    if re.search(r"\b(alias|anchor|tag)\b", text) and not isinstance(error, RepeatedKey):
        return f"{text}. A text that begins with *, & or ! needs quotes"
    return text


def dump(tree: Any) -> str:
    """Return `tree` as YAML, with its keys in their original order."""
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
