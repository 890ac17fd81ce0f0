"""The `env` section: names, references to the environment, and what must not be written down."""

import re
from collections.abc import Iterator, Mapping

from truetune.errors import BadInput, join_names
from truetune.recipe import secrets

Variables = Mapping[str, str | None]

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$\$\{{|\$\{{(?:({_NAME})\}})?")  # the escape, a reference, or the start of a broken one
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_OF_THE_JOB = re.compile("|".join((r"SLURMD?_\w+", "TMPDIR", "CUDA_VISIBLE_DEVICES", *LAUNCHER_VARIABLES)))
_LONGEST_VALUE = 131_000  # Linux starts no program with a longer one


def faults(variables: Variables) -> Iterator[str]:
    """Yield what is wrong with each variable, without quoting any value."""
    for name, value in variables.items():
        literal = _REFERENCE.sub("", value or "")
        if secrets.has_token(name):
            yield "env has a secret in the place of a name. Write each variable as `NAME: ${NAME}`."
        elif not re.fullmatch(_NAME, name):
            start = re.split(r"\W", name, maxsplit=1)[0]
            yield f"env: a name has only letters, digits and _, unlike the one that begins {start!r}."
        elif name in LAUNCHER_VARIABLES:
            yield f"env.{name} is the launcher's to set. Remove it."
        elif re.search("[\0\ud800-\udc7f\udd00-\udfff]", literal):
            yield f"env.{name} holds a NUL character or half of a character."
        elif len(value or "") > _LONGEST_VALUE:
            yield _too_long(name)
        elif any(match[0] == "${" for match in _REFERENCE.finditer(value or "")):
            yield f"env.{name} has a ${{ that begins no reference. Write ${{NAME}}, or $${{ for the two characters."
        elif secrets.is_secret_by_name(name, literal) or secrets.has_secret(value or ""):
            yield (
                f"env.{name} looks like a secret, and the recipe is stored with the run. Set it in your shell, "
                f"and refer to it: `{name}: ${{{name}}}`."
            )


def _too_long(name: str) -> str:
    return f"env.{name} has more than {_LONGEST_VALUE:,} characters, and no process can be started with that."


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
            raise BadInput(f"env.{name} refers to {join_names(missing)}, which is not set in the environment.")
        if sum(len(environment[other]) for other in _REFERENCE.findall(value or "") if other) > _LONGEST_VALUE:
            raise BadInput(_too_long(name))
        found[name] = value and _REFERENCE.sub(lambda match: environment[match[1]] if match[1] else "${", value)
    return found
