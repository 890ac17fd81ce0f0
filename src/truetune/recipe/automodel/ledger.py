"""Reading an Automodel recipe so that every key is accounted for: translated, without effect, or refused."""

import ast
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from truetune.errors import did_you_mean
from truetune.recipe import limits, secrets
from truetune.recipe.keys import KINDS, shown

# $NAME, ${NAME} and ${NAME,default}
VARIABLE = re.compile(
    r"\$(?P<bare>[A-Za-z_]\w*)|\$\{(?:oc\.env:)?\s*(?P<name>[A-Za-z_]\w*)\s*(?:,(?P<default>[^}]{0,4096}))?\}"
)
_WORDS = {"none": None, "true": True, "false": False}
_OLD_FLAGS = {"yes": True, "on": True, "no": False, "off": False}  # of YAML 1.1
_LONGEST_LITERAL = 1000


@dataclass
class Ledger:
    """What has become of the keys."""

    values: dict[str, Any] = field(default_factory=dict)  # our recipe, by dotted key
    origins: dict[str, str] = field(default_factory=dict)  # for a key of ours, theirs
    idle: dict[str, list[str]] = field(default_factory=dict)  # keys without effect, by reason
    differences: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    expansions: limits.Size = field(default_factory=limits.Size)  # what references to the environment stand for

    def differ(self, text: str) -> None:
        """On purpose. It is said once."""
        self.differences += [text] * (text not in self.differences)


class Keys:
    """One section of theirs. A fault is recorded, and reading goes on, so that all are shown at once."""

    def __init__(self, values: Mapping[Any, Any], ledger: Ledger, prefix: str = "") -> None:
        self._values = {str(name): value for name, value in values.items()}
        self.ledger, self._prefix = ledger, prefix
        self._asked: set[str] = set()
        self._sections: dict[str, Keys] = {}

    def __bool__(self) -> bool:
        return bool(self._values)

    @property
    def name(self) -> str:
        return self._prefix.removesuffix(".")

    def has(self, name: str) -> bool:
        """Even as null."""
        return name in self._values

    def is_section(self, name: str) -> bool:
        return isinstance(self._values.get(name), dict)

    def unread(self) -> list[str]:
        return [name for name in self._values if name not in self._asked]

    def section(self, name: str) -> "Keys":
        if name not in self._sections:
            self._sections[name] = Keys(self.take(name, dict, {}), self.ledger, f"{self._prefix}{name}.")
        return self._sections[name]

    def as_written(self, name: str) -> Any:
        self._asked.add(name)
        return self._values.get(name)

    def take(self, name: str, kind: type = object, default: Any = None) -> Any:
        """As Automodel reads it: text is expanded, and then read as a Python literal. Null gives the default."""
        written = self.as_written(name)
        try:
            text = _expanded(written, self.ledger.expansions)
        except KeyError as missing:
            self.refuse(name, f"refers to {missing.args[0]}, which is not set in the environment")
            return default
        except limits.TooLarge:
            self.refuse(name, f"has references that stand for more than {limits.MOST_CHARACTERS:,} characters")
            return default
        value: Any = text if kind is dict and isinstance(text, dict) else _literal(text)
        if kind is str and isinstance(text, str | int | float) and not isinstance(value, bool | None):
            return str(text)
        if kind is bool and isinstance(value, str | int):
            value = (
                _OLD_FLAGS.get(value.lower(), value)
                if isinstance(value, str)
                else {0: False, 1: True}.get(value, value)
            )
        if kind in (int, float) and type(value) in (int, float):
            if not (abs(value) < 2**63 and math.isfinite(value)):
                self.refuse(name, f"must be a finite number below 2^63, not {shown(value)}")
                return default
            value = kind(value) if kind is float or value == int(value) else value
        if value is None or kind is object or type(value) is kind:
            return default if value is None else value
        self.refuse(name, f"must be {KINDS[kind]}, not {self._shown(name, value, kind)}")
        return default

    def texts(self, name: str) -> list[str]:
        """A list of them, or one."""
        value = self.take(name, default=[])
        items = value if isinstance(value, list) else [value]
        if all(type(item) in (str, int) and item != "" for item in items):
            return [str(item) for item in items]
        self.refuse(name, f"must be text or a list of texts, not {self._shown(name, value)}")
        return []

    def count(self, name: str, default: Any = None, least: int = 1) -> Any:
        if (value := self.take(name, int)) is not None and value < least:
            self.refuse(name, f"must be at least {least}, not {value}")
            return default
        return default if value is None else value

    def choice(self, name: str, options: Mapping[Any, Any], default: Any = None) -> Any:
        """What `options` has for the value, whatever its case."""
        if (value := self.take(name)) is None:
            return default
        known = {str(option).lower(): meaning for option, meaning in options.items()}
        if str(value).lower() not in known:
            self.refuse(name, f"is {self._shown(name, value)}, and truetune takes {', '.join(known)}")
        return known.get(str(value).lower(), default)

    def _shown(self, name: str, value: Any, wanted: type = object) -> str:
        """Describe a wrong value. What stands for a section, or comes from the environment, may be a secret."""
        written = self._values.get(name)
        if isinstance(written, str) and wanted is not dict and VARIABLE.fullmatch(written):
            return f"the value of {written.partition(',')[0]}{'}' * (',' in written)}"
        if wanted is dict or "$" in str(written):
            return KINDS.get(type(value), "this")
        return shown(value)

    def put(self, ours: str, value: Any, name: str) -> None:
        """`name` is the key that it comes from. None leaves our default."""
        if value is not None:
            self.ledger.values[ours], self.ledger.origins[ours] = value, self._prefix + name

    def ignore(self, reason: str, *names: str) -> None:
        """They have no effect on the result."""
        self._asked.update(names)
        if present := [self._prefix + secrets.only_the_key(name) for name in names if name in self._values]:
            self.ledger.idle.setdefault(reason, []).extend(present)

    def ignore_rest(self, reason: str) -> None:
        self.ignore(reason, *self.unread())

    def require_off(self, name: str, feature: str, neutral: Any = False) -> None:
        if self.take(name, object if neutral is None else type(neutral), neutral) != neutral:
            self.lacks(name, feature)

    def lacks(self, name: str, feature: str) -> None:
        self.refuse(name, f"asks for {feature}, which truetune lacks. Going on without it would change the result")

    def refuse(self, name: str, fault: str) -> None:
        self._asked.add(name)
        self.ledger.faults.append(f"{self._prefix}{name} {fault}.")

    def abandon(self) -> None:
        """After a refusal of the whole section."""
        self._asked.update(self._values)

    def unknown(self) -> Iterator[str]:
        """A fault for each key that nobody has read."""
        for name in self.unread():
            hint = did_you_mean(name, self._asked - self._values.keys())
            yield f"{self._prefix}{secrets.only_the_key(name)} is unknown to truetune, and may change the result.{hint}"
        for section in self._sections.values():
            yield from section.unknown()

    def suggestion(self, name: str) -> str:
        return did_you_mean(name, self._asked - self._values.keys())


def _expanded(value: Any, size: limits.Size) -> Any:
    def replacement(match: re.Match[str]) -> str:
        name = match["bare"] or match["name"]
        text = os.environ[name] if name in os.environ or match["default"] is None else match["default"].strip()
        size.add(0, len(text))
        return text

    if isinstance(value, list):
        return [_expanded(item, size) for item in value]
    return VARIABLE.sub(replacement, value) if isinstance(value, str) else value


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _literal(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_literal(item) for item in value]
    if not isinstance(value, str) or len(value) > _LONGEST_LITERAL:
        return value
    if value.lower() in _WORDS:
        return _WORDS[value.lower()]
    try:
        with warnings.catch_warnings(action="ignore"):
            found = ast.literal_eval(value)
    except Exception:  # whatever is no literal is text
        return value
    return _literal(found) if type(found) in (int, float, list, tuple) else value
