"""The geometry of the line and bar charts, which the template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ensemble_lib.reporting.report.formatting import format_number

MAX_SHOWN_CLUSTERS = 50
"""Only the largest clusters are drawn individually."""

_PALETTE = (
    *("#2f6fd0", "#e8821e", "#1f9d6b", "#d23f57", "#8659c9"),
    *("#13a3bd", "#b79612", "#d45cb0", "#8a5a3c", "#5f7a1e"),
)
_GOLDEN_ANGLE = 137.5

LEFT, RIGHT, TOP, BOTTOM = 76, 468, 26, 208
"""The plot area, in pixels."""
MAX_MARKERS = 60
"""A line of more points is drawn without markers."""
Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """Maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    title: str
    low: float
    high: float
    start: float
    end: float
    min_tick_step: float = 0

    def __call__(self, value: float) -> float:
        """Return the pixel coordinate of `value`, rounded to one decimal."""
        fraction = (value - self.low) / (self.high - self.low)
        return round(self.start + fraction * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Up to six round values, each as its pixel and its label."""
        min_step = max((self.high - self.low) / 5.5, self.min_tick_step)
        power = 10.0 ** math.floor(math.log10(min_step))
        step = next(n * power for n in (1, 2, 5, 10) if n * power >= min_step)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)
        return [(self(n * step), format_number(n * step, step)) for n in multiples]


class Line(NamedTuple):
    name: str
    path: str
    markers: list[Point]
    chosen: Point | None
    label: str


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    is_core: bool
    title: str


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    lines: list[Line] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    threshold: float | None = None
    threshold_label: str = ""


def build_k_chart(choice: Mapping[str, Any]) -> Chart | None:
    """Plot the score by k. A chosen k without a score is marked by a line instead of a ring.

    Returns None if there is no finite score.
    """
    points, k = _extract_points(choice.get("scores", []), "k"), choice.get("k")
    chart = _build_line_chart("number of clusters", {"": points}, {"": k}, "k = {}")
    if chart and k and not chart.lines[0].chosen:
        return replace(chart, threshold=k)
    return chart


def build_selection_chart(selection: Mapping[str, Sequence[Mapping[str, Any]]]) -> Chart | None:
    """Plot each selection's score by member count, and mark the largest set of lowest score.

    Returns None if there is no finite score.
    """
    curves = {name: _extract_points(steps, "size") for name, steps in selection.items()}
    best_sizes = {
        name: min(reversed(points), key=lambda point: point[1])[0]
        for name, points in curves.items()
        if points
    }
    return _build_line_chart("members", curves, best_sizes, "kept {}")


def build_belief_chart(counts: Sequence[int], threshold: float | None) -> Chart | None:
    """Plot the belief histogram `counts`, and mark the core `threshold`; None if all are 0."""
    if not any(counts):
        return None
    width, total = 1 / len(counts), sum(counts)
    x = Axis("belief", 0, 1, LEFT, RIGHT)
    y = Axis("% of rows", 0, 105 * max(counts) / total, BOTTOM, TOP)
    bars = [
        Bar(
            x(index * width),
            min(y(100 * n_rows / total), BOTTOM - 1.5),
            round((RIGHT - LEFT) * width - 1, 1),
            is_core=(index + 0.5) * width >= (threshold or 0),
            title=f"{n_rows:,} with belief {index * width:.2f} to {(index + 1) * width:.2f}",
        )
        for index, n_rows in enumerate(counts)
        if n_rows
    ]
    return Chart(x, y, bars=bars, threshold=threshold, threshold_label=f"core from {threshold}")


def _extract_points(steps: Sequence[Mapping[str, Any]], x_key: str) -> list[Point]:
    """Return the sorted (`x_key`, score) pairs of the `steps` that have a finite score."""
    scored = (step for step in steps if step["score"] is not None)
    return sorted((step[x_key], step["score"]) for step in scored if math.isfinite(step["score"]))


def _build_line_chart(
    x_title: str, curves: Mapping[str, list[Point]], chosen: Mapping[str, Any], label_format: str
) -> Chart | None:
    """Plot `curves`, each marked at its `chosen` x value; None if they have no points."""
    all_points = [point for points in curves.values() for point in points]
    if not all_points:
        return None
    xs, ys = zip(*all_points, strict=True)
    xs += tuple(value for value in chosen.values() if value)
    margin = 0.12 * max(max(ys) - min(ys), 0.01 * abs(max(ys))) or 1
    x = Axis(x_title, min(xs) - 0.5, max(xs) + 0.5, LEFT, RIGHT, min_tick_step=1)
    y = Axis("score", min(ys) - margin, max(ys) + margin, BOTTOM, TOP)
    lines = []
    for name, points in curves.items():
        pixels = {value: (x(value), y(score)) for value, score in points}
        path = " ".join(f"{pixel_x},{pixel_y}" for pixel_x, pixel_y in pixels.values())
        markers = list(pixels.values()) if len(pixels) <= MAX_MARKERS else []
        chosen_value = chosen.get(name)
        label = label_format.format(chosen_value)
        lines.append(Line(name, path, markers, pixels.get(chosen_value or 0), label))
    return Chart(x, y, lines)


def get_colour(number: int) -> str:
    """Return the CSS colour of a cluster number, which is the same in every run."""
    if number < len(_PALETTE):
        return _PALETTE[number]
    return f"hsl({number * _GOLDEN_ANGLE % 360:.0f} 62% {30 + number % 3 * 7}%)"
