"""The recipe's `env` section: validating its variables, and resolving their `${NAME}` references."""

import re
from collections.abc import Iterator, Mapping

from truetune.errors import BadInput, join_names
from truetune.recipe import secrets

Variables = Mapping[str, str | None]

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$\$\{{|\$\{{(?:({_NAME})\}})?")  # the escape, a reference, or the start of a broken one
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SET_INSIDE_THE_JOB = re.compile("|".join((r"SLURMD?_\w+", "TMPDIR", "CUDA_VISIBLE_DEVICES", *LAUNCHER_VARIABLES)))
_MAX_VALUE_LENGTH = 131_000  # Linux cannot start a program with a longer value


def errors(variables: Variables) -> Iterator[str]:
    """Yield an error message for each invalid variable, without quoting any value."""
    for name, value in variables.items():
        literal = _REFERENCE.sub("", value or "")
        if secrets.has_token(name):
            yield "env has a secret in the place of a name. Write each variable as `NAME: ${NAME}`."
        elif not re.fullmatch(_NAME, name):
            start = re.split(r"\W", name, maxsplit=1)[0]
            yield f"env: a name has only letters, digits and _, unlike the one that begins {start!r}."
        elif name in LAUNCHER_VARIABLES:
            yield f"env.{name} is set by the launcher. Remove it."
        elif re.search("[\0\ud800-\udc7f\udd00-\udfff]", literal):
            yield f"env.{name} contains a NUL character or an unpaired surrogate."
        elif len(value or "") > _MAX_VALUE_LENGTH:
            yield _too_long(name)
        elif any(match[0] == "${" for match in _REFERENCE.finditer(value or "")):
            yield f"env.{name} has a ${{ that is not a valid reference. Write ${{NAME}}, or $${{ for a literal ${{."
        elif secrets.is_secret_by_name(name, literal) or secrets.has_secret(value or ""):
            yield (
                f"env.{name} looks like a secret, and the recipe is stored with the run. Set it in your shell, "
                f"and refer to it: `{name}: ${{{name}}}`."
            )


def _too_long(name: str) -> str:
    return f"env.{name} has more than {_MAX_VALUE_LENGTH:,} characters, and no process can be started with that."


def known_before_the_job(variables: Variables) -> Variables:
    """Return the variables that do not refer to anything that Slurm or torchrun will set."""
    return {
        name: value
        for name, value in variables.items()
        if not any(map(_SET_INSIDE_THE_JOB.fullmatch, _references(value)))
    }


def resolved(variables: Variables, environment: Mapping[str, str]) -> dict[str, str | None]:
    """Return the variables with each `${NAME}` replaced from `environment`. They cannot refer to each other."""

    def replacement(match: re.Match[str]) -> str:
        return environment[match[1]] if match[1] else "${"

    values: dict[str, str | None] = {}
    for name, value in variables.items():
        references = _references(value)
        if missing := [other for other in references if other not in environment]:
            raise BadInput(f"env.{name} refers to {join_names(missing)}, which is not set in the environment.")
        if sum(len(environment[other]) for other in references) > _MAX_VALUE_LENGTH:
            raise BadInput(_too_long(name))
        values[name] = None if value is None else _REFERENCE.sub(replacement, value)
    return values


def _references(value: str | None) -> list[str]:
    """Return the name in each `${NAME}` of a value."""
    return [name for name in _REFERENCE.findall(value or "") if name]
