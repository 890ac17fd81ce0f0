"""The `env` section: names, references to the environment, and what must not be written down."""

import re
from collections.abc import Iterator, Mapping

from truetune.errors import BadInput, some

Variables = Mapping[str, str | None]

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$\$\{{|\$\{{(?:({_NAME})\}})?")  # the escape, a reference, or the start of a broken one
_OF_THE_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SECRET_NAME = re.compile(r"(.*_)?(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|SECRET|PRIVATE)_?KEY)", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^/@:\s]*:[^/@\s]+@")
_NO_SECRET = ("", "0", "1", "true", "false", "bearer")


def faults(variables: Variables) -> Iterator[str]:
    """None of them quotes a value."""
    for name, value in variables.items():
        literal = _REFERENCE.sub("", value or "")
        if not re.fullmatch(_NAME, name):
            yield f"env: a name has only letters, digits and _, unlike the one that begins {name.partition('=')[0]!r}."
        elif name in _OF_THE_LAUNCHER:
            yield f"env.{name} is the launcher's to set. Remove it."
        elif "\0" in literal:
            yield f"env.{name} holds a NUL character."
        elif any(match[0] == "${" for match in _REFERENCE.finditer(value or "")):
            yield f"env.{name} has a ${{ that begins no reference. Write ${{NAME}}, or $${{ for the two characters."
        elif _PASSWORD_IN_URL.search(literal) or (
            _SECRET_NAME.fullmatch(name) and literal.strip().lower() not in _NO_SECRET
        ):
            yield (
                f"env.{name} looks like a secret, and the recipe is stored with the run. Set it in your shell, "
                f"and refer to it: `{name}: ${{{name}}}`."
            )


def resolved(variables: Variables, environment: Mapping[str, str]) -> dict[str, str | None]:
    """References read `environment`, not each other."""
    found = {}
    for name, value in variables.items():
        if missing := [other for other in _REFERENCE.findall(value or "") if other and other not in environment]:
            raise BadInput(f"env.{name} refers to {some(missing)}, which is not set in the environment.")
        found[name] = value and _REFERENCE.sub(lambda match: environment[match[1]] if match[1] else "${", value)
    return found
