"""YAML with the scalars that people expect: `1e-5` is a number, while `no`, `010` and `1:30` are not booleans,
octal or base 60. These are YAML 1.2's rules; PyYAML follows 1.1 unless told otherwise."""

import re
from typing import Any

import yaml

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}
_RESOLVERS = [(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$")) for tag, pattern in _SCALARS.items()]


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {None: _RESOLVERS}  # noqa: RUF012
    has_inner_env = False
    repeated: list[yaml.MarkedYAMLError] | None = None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                is_top = len(self.constructed_objects) == 1
                if key.value == "env_vars" or (key.value == "env" and (self.has_inner_env or is_top)):
                    _keep_as_written(value)
                if key.value in seen:
                    problem = f"the key {key.value} is given twice"
                    error = yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                    if self.repeated is None:
                        raise error
                    self.repeated.append(error)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _keep_as_written(variables: yaml.Node | None) -> None:
    """`8.10` and `007` are text to the environment."""
    if not isinstance(variables, yaml.MappingNode):
        return
    for index, (key, value) in enumerate(variables.value):
        if isinstance(value, yaml.ScalarNode) and not value.tag.endswith(":null"):
            variables.value[index] = key, yaml.ScalarNode("tag:yaml.org,2002:str", value.value)


_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either version of YAML would read as something else."""


for _tag, _pattern in _RESOLVERS:
    _Dumper.add_implicit_resolver(_tag, _pattern, None)


def load(text: str | bytes, has_inner_env: bool = False, repeated: list[yaml.MarkedYAMLError] | None = None) -> Any:
    """The values of a top-level `env` stay text, and with `has_inner_env` those of any.

    A key that is given twice is an error, which `repeated` collects instead. The last then counts.
    """
    loader = _Loader(text)
    loader.has_inner_env, loader.repeated = has_inner_env, repeated
    return loader.get_single_data()


def as_variables(text: str) -> Any:
    """The value of `env` alone."""
    _keep_as_written(node := yaml.compose(text, _Loader))
    return node and _Loader("").construct_document(node)


def dump(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
