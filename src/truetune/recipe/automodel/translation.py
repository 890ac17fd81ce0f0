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
from truetune.recipe.keys import TYPE_NAMES, shown

# $NAME, ${NAME} and ${NAME,default}
VARIABLE = re.compile(
    r"\$(?P<bare>[A-Za-z_]\w*)|\$\{(?:oc\.env:)?\s*(?P<name>[A-Za-z_]\w*)\s*(?:,(?P<default>[^}]{0,4096}))?\}"
)
_CONSTANTS = {"none": None, "true": True, "false": False}
_YAML_1_1_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}  # of YAML 1.1
_MAX_LITERAL_LENGTH = 1000


@dataclass
class Translation:
    """The result of translating an Automodel recipe: the truetune keys, the notes and the errors."""

    values: dict[str, Any] = field(default_factory=dict)  # the truetune recipe, by dotted key
    origins: dict[str, str] = field(default_factory=dict)  # the Automodel key that each truetune key came from
    ignored: dict[str, list[str]] = field(default_factory=dict)  # keys without effect, by reason
    differences: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    expansions: limits.Size = field(default_factory=limits.Size)  # of the expanded environment variables

    def note_difference(self, text: str) -> None:
        """Record a deliberate difference from Automodel's behaviour, unless it is already recorded."""
        if text not in self.differences:
            self.differences.append(text)


class SectionReader:
    """Reads one section of an Automodel recipe, and tracks which keys have been read.

    Errors are recorded in the translation rather than raised, so that the user sees all of them at once.
    """

    def __init__(self, values: Mapping[Any, Any], translation: Translation, prefix: str = "") -> None:
        self._values = {str(name): value for name, value in values.items()}
        self.translation = translation
        self._prefix = prefix
        self._read_names: set[str] = set()
        self._sections: dict[str, SectionReader] = {}

    def __bool__(self) -> bool:
        return bool(self._values)

    @property
    def name(self) -> str:
        """Return the dotted name of this section."""
        return self._prefix.removesuffix(".")

    def has(self, name: str) -> bool:
        """Return whether the key is present, even if it is null."""
        return name in self._values

    def is_section(self, name: str) -> bool:
        """Return whether the key's value is a mapping."""
        return isinstance(self._values.get(name), dict)

    def unread(self) -> list[str]:
        """Return the keys that have not been read, ignored or refused."""
        return [name for name in self._values if name not in self._read_names]

    def section(self, name: str) -> "SectionReader":
        """Return the reader of a nested section, which is empty if the section is missing."""
        if name not in self._sections:
            self._sections[name] = SectionReader(self.get(name, dict, {}), self.translation, f"{self._prefix}{name}.")
        return self._sections[name]

    def as_written(self, name: str) -> Any:
        """Mark a key as read, and return its value without any conversion."""
        self._read_names.add(name)
        return self._values.get(name)

    def get(self, name: str, value_type: type = object, default: Any = None) -> Any:
        """Return a key's value as Automodel reads it: variables are expanded, then text is parsed as a literal.

        Returns `default` if the key is missing or null, or after recording an error if it is not a `value_type`.
        """
        written = self.as_written(name)
        try:
            text = _expanded(written, self.translation.expansions)
        except KeyError as missing:
            self.refuse(name, f"refers to {missing.args[0]}, which is not set in the environment")
            return default
        except limits.TooLarge:
            self.refuse(name, f"has references that expand to more than {limits.MAX_CHARACTERS:,} characters")
            return default
        value: Any = text if value_type is dict and isinstance(text, dict) else _literal(text)
        if value_type is str and isinstance(text, str | int | float) and not isinstance(value, bool | None):
            return str(text)
        if value_type is bool:
            value = _as_boolean(value)
        if value_type in (int, float) and type(value) in (int, float):
            if not (abs(value) < 2**63 and math.isfinite(value)):
                self.refuse(name, f"must be a finite number below 2^63, not {shown(value)}")
                return default
            if value_type is float or value == int(value):
                value = value_type(value)
        if value is None:
            return default
        if value_type is object or type(value) is value_type:
            return value
        self.refuse(name, f"must be {TYPE_NAMES[value_type]}, not {self._shown(name, value, value_type)}")
        return default

    def texts(self, name: str) -> list[str]:
        """Return a key's value as a list of strings. A single string counts as a list of one."""
        value = self.get(name, default=[])
        items = value if isinstance(value, list) else [value]
        if all(type(item) in (str, int) and item != "" for item in items):
            return [str(item) for item in items]
        self.refuse(name, f"must be text or a list of texts, not {self._shown(name, value)}")
        return []

    def count(self, name: str, default: Any = None, least: int = 1) -> Any:
        """Return a key's value as an integer of at least `least`, or `default` if it is missing or invalid."""
        value = self.get(name, int)
        if value is not None and value < least:
            self.refuse(name, f"must be at least {least}, not {value}")
            return default
        return default if value is None else value

    def choice(self, name: str, options: Mapping[Any, Any], default: Any = None) -> Any:
        """Look up a key's value in `options`, ignoring case. Return `default` if it is missing or invalid."""
        value = self.get(name)
        if value is None:
            return default
        known = {str(option).lower(): meaning for option, meaning in options.items()}
        if str(value).lower() not in known:
            self.refuse(name, f"is {self._shown(name, value)}, but truetune accepts only {', '.join(known)}")
        return known.get(str(value).lower(), default)

    def _shown(self, name: str, value: Any, wanted: type = object) -> str:
        """Describe an invalid value without quoting what may be a secret.

        That is a value from the environment, or one given where a section is expected.
        """
        written = self._values.get(name)
        if isinstance(written, str) and wanted is not dict and VARIABLE.fullmatch(written):
            reference, comma, _default = written.partition(",")
            closing_brace = "}" if comma else ""
            return f"the value of {reference}{closing_brace}"
        if wanted is dict or "$" in str(written):
            return TYPE_NAMES.get(type(value), "this")
        return shown(value)

    def put(self, truetune_key: str, value: Any, name: str) -> None:
        """Set a key of the truetune recipe from this section's key `name`. A value of None keeps the default."""
        if value is not None:
            self.translation.values[truetune_key] = value
            self.translation.origins[truetune_key] = self._prefix + name

    def ignore(self, reason: str, *names: str) -> None:
        """Mark keys as read, and record that those present have no effect on the result, for this reason."""
        self._read_names.update(names)
        if present := [self._prefix + secrets.key_without_value(name) for name in names if name in self._values]:
            self.translation.ignored.setdefault(reason, []).extend(present)

    def ignore_rest(self, reason: str) -> None:
        """Ignore every key that has not been read."""
        self.ignore(reason, *self.unread())

    def require_off(self, name: str, feature: str, neutral: Any = False) -> None:
        """Record an error if a key is set to anything but `neutral`, since truetune lacks `feature`."""
        value_type = object if neutral is None else type(neutral)
        if self.get(name, value_type, neutral) != neutral:
            self.refuse_feature(name, feature)

    def refuse_feature(self, name: str, feature: str) -> None:
        """Record the error that a key asks for a feature that truetune does not support."""
        self.refuse(name, f"asks for {feature}, which truetune lacks. Going on without it would change the result")

    def refuse(self, name: str, problem: str) -> None:
        """Mark a key as read and record an error. `problem` continues a sentence that starts with the key."""
        self._read_names.add(name)
        self.translation.errors.append(f"{self._prefix}{name} {problem}.")

    def mark_all_read(self) -> None:
        """Mark every key as read, so that a section that is refused or disabled causes no further errors."""
        self._read_names.update(self._values)

    def unknown(self) -> Iterator[str]:
        """Yield an error message for each unread key, here and in the nested sections that were opened."""
        for name in self.unread():
            hint = self.suggestion(name)
            key = self._prefix + secrets.key_without_value(name)
            yield f"{key} is unknown to truetune, and may change the result.{hint}"
        for section in self._sections.values():
            yield from section.unknown()

    def suggestion(self, name: str) -> str:
        """Return " Did you mean X?" if `name` is close to a key that was looked for but is absent, or else ""."""
        return did_you_mean(name, self._read_names - self._values.keys())


def _expanded(value: Any, size: limits.Size) -> Any:
    """Replace environment variables in text or a list, counting their size. Raises KeyError for an unset one."""

    def replacement(match: re.Match[str]) -> str:
        name = match["bare"] or match["name"]
        text = os.environ[name] if name in os.environ or match["default"] is None else match["default"].strip()
        size.add(0, len(text))
        return text

    if isinstance(value, list):
        return [_expanded(item, size) for item in value]
    return VARIABLE.sub(replacement, value) if isinstance(value, str) else value


def _as_boolean(value: Any) -> Any:
    """Convert 0, 1 and YAML 1.1's words such as `yes` to a boolean. Return any other value unchanged."""
    if isinstance(value, str):
        return _YAML_1_1_BOOLEANS.get(value.lower(), value)
    if isinstance(value, int) and value in (0, 1):
        return bool(value)
    return value


def _literal(value: Any) -> Any:
    """Parse strings as Python literals at any depth, as Automodel does."""
    if isinstance(value, dict):
        return {str(name): _literal(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_literal(item) for item in value]
    if not isinstance(value, str) or len(value) > _MAX_LITERAL_LENGTH:
        return value
    if value.lower() in _CONSTANTS:
        return _CONSTANTS[value.lower()]
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = ast.literal_eval(value)
    except Exception:  # anything that is not a literal is text
        return value
    return _literal(parsed) if type(parsed) in (int, float, list, tuple) else value
