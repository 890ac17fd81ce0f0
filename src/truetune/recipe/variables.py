"""The `env` section: names, references to the environment, and what must not be written down."""

import re
from collections.abc import Iterable, Iterator, Mapping

from truetune.errors import BadInput, some

Variables = Mapping[str, str | None]

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$\$\{{|\$\{{(?:({_NAME})\}})?")  # the escape, a reference, or the start of a broken one
_OF_THE_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SECRET_NAME = re.compile(r".*(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|SECRET|PRIVATE)_?KEY)", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^/@:\s]*:[^/@\s]+@|https?://[^/@\s]{20,}@")  # or a token for a user's name
_ASSIGNMENT = re.compile(rf"\b({_NAME})=([^\s,;]*)")
_OF_THE_JOB = re.compile("|".join((r"SLURMD?_\w+", "TMPDIR", "CUDA_VISIBLE_DEVICES", *_OF_THE_LAUNCHER)))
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
        elif _is_secret(name, literal):
            yield (
                f"env.{name} looks like a secret, and the recipe is stored with the run. Set it in your shell, "
                f"and refer to it: `{name}: ${{{name}}}`."
            )


def secrets_in(key: str, lines: Iterable[str]) -> Iterator[str]:
    """Faults of shell lines or options that assign a secret as it is."""
    for name, value in (found for line in lines for found in _ASSIGNMENT.findall(line)):
        if not re.search("[$`]", value) and _is_secret(name, value.strip("'\"")):
            yield (
                f"{key} gives {name} what looks like a secret, and the recipe is stored with the run. Set it in your "
                "shell, from which the job inherits it."
            )


def has_password(text: str) -> bool:
    return bool(_PASSWORD_IN_URL.search(text))


def _is_secret(name: str, literal: str) -> bool:
    is_named_so = _SECRET_NAME.fullmatch(name) and literal.strip().lower() not in _NO_SECRET
    return bool(is_named_so) or has_password(literal)


def known_before_the_job(variables: Variables) -> Variables:
    """Without those that refer to what Slurm or torchrun will set."""
    return {
        name: value
        for name, value in variables.items()
        if not any(map(_OF_THE_JOB.fullmatch, _REFERENCE.findall(value or "")))
    }


def resolved(variables: Variables, environment: Mapping[str, str]) -> dict[str, str | None]:
    """References read `environment`, not each other."""
    found = {}
    for name, value in variables.items():
        if missing := [other for other in _REFERENCE.findall(value or "") if other and other not in environment]:
            raise BadInput(f"env.{name} refers to {some(missing)}, which is not set in the environment.")
        found[name] = value and _REFERENCE.sub(lambda match: environment[match[1]] if match[1] else "${", value)
    return found
