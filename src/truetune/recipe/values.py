"""The kinds of value that a recipe's keys take, and the spellings that each accepts."""

import datetime
import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)
from pydantic_core import PydanticCustomError


def _path_as_text(value: object) -> object:
    if isinstance(value, str) and "\0" in value:
        raise PydanticCustomError("unusable", "holds a NUL character")
    return str(value) if isinstance(value, Path) else value


def _known_home(value: str) -> str:
    if os.path.expanduser(value).startswith("~"):  # noqa: PTH111
        raise PydanticCustomError("unusable", "begins with the home folder of an unknown user")
    return value


def _whole(value: object) -> object:
    """Accept 1e3 for 1000."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _patterns(value: object) -> object:
    if isinstance(value, str):
        return [value] if value.startswith("^") else [part.strip() for part in value.split(",")]
    return list(value) if isinstance(value, tuple) else value


def _layer_patterns(patterns: list[str]) -> list[str]:
    for pattern in (pattern for pattern in patterns if pattern.startswith("^")):
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise PydanticCustomError("unusable", "holds no regular expression: {why}", {"why": str(error)}) from None
    return patterns


def _date(value: object) -> object:
    return datetime.date.fromisoformat(value) if isinstance(value, str) else value


def _as_written(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | Path) else value


def _one_line(value: str) -> str:
    if not value.isprintable():
        raise PydanticCustomError("unusable", "holds a line break or a control character")
    return value


def _option(value: str) -> str:
    if not value.startswith("-"):
        raise PydanticCustomError("unusable", "takes options such as --qos=high, without #SBATCH")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else list(value) if isinstance(value, tuple) else value


def switched(value: object) -> object:
    """True is a section with its defaults, and false is none."""
    return ({} if value else None) if isinstance(value, bool) else value


def _slurm_time(value: str) -> str:
    if not re.fullmatch(r"([0-9]{1,4}-)?[0-9]{1,7}(:[0-9]{1,7}){0,2}", value):
        raise PydanticCustomError("unusable", "is not a time of Slurm's, such as 90, 4:00:00 or 2-00:00:00")
    return value


def slurm_seconds(time: str) -> int:
    """Slurm reads M, M:S and H:M:S, and after the days D-H, D-H:M and D-H:M:S."""
    days, _, rest = time.rpartition("-")
    parts = [int(part) for part in rest.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


Text = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Place = Annotated[Text, AfterValidator(_known_home)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_whole)]
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Patterns = Annotated[list[Text], BeforeValidator(_patterns, list[str] | str)]
LayerPatterns = Annotated[Patterns, AfterValidator(_layer_patterns)]
Rate = Annotated[float, Field(ge=0)]
Listed = BeforeValidator(_listed, list[str] | str)
Date = Annotated[datetime.date, BeforeValidator(_date)]
Auto = Literal["auto"]
Line = Annotated[Text, AfterValidator(_one_line), BeforeValidator(_as_written, str | float | bool | None)]
Option = Annotated[Line, AfterValidator(_option)]
SlurmTime = Annotated[Line, AfterValidator(_slurm_time)]
Variables = dict[str, Annotated[str | None, BeforeValidator(_as_written, str | float | bool | None)]]
