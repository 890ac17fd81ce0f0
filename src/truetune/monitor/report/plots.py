"""Curves as the coordinates of an SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

WIDTH, HEIGHT = 420, 230
LEFT, RIGHT, TOP, BOTTOM = 58, 404, 10, 190
MOST_POINTS = 400
_DOTTED = 30  # up to so many points are marked

Point = tuple[float, float]


@dataclass(frozen=True)
class Curve:
    label: str
    colour: int
    points: list[Point]  # in the picture

    @property
    def dots(self) -> list[Point]:
        return self.points if len(self.points) <= _DOTTED else []


@dataclass(frozen=True)
class Plot:
    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_averaged: bool


def plot(title: str, series: Mapping[tuple[str, int], Sequence[Point]], from_zero: bool = True) -> Plot | None:
    """`series` has the steps and values of each label and colour. None if there is nothing to draw."""
    drawn = {key: _thinned(points) for key, points in series.items() if points}
    if not drawn:
        return None
    xs, ys = zip(*(point for points in drawn.values() for point in points), strict=True)
    steps = _ticks(0, max(*xs, 1), smallest=1)
    values = _ticks(min(0, *ys) if from_zero else min(ys), max(ys), smallest=abs(max(ys)) / 1000)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / steps[-1], 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - values[0]) / (values[-1] - values[0]), 1)

    return Plot(
        title,
        [Curve(*key, [(x(step), y(value)) for step, value in points]) for key, points in drawn.items()],
        [(x(step), f"{step:,.0f}") for step in steps],
        [(y(value), f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.4g}") for value in values],
        any(len(points) > MOST_POINTS for points in series.values()),
    )


def _thinned(points: Sequence[Point]) -> list[Point]:
    size = math.ceil(len(points) / MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def _ticks(low: float, high: float, smallest: float = 0) -> list[float]:
    """Round numbers that enclose both."""
    rough = max((high - low) / 5, smallest) or 1
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [gap * number for number in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]
