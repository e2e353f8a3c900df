"""The line charts of the clusters' shares and the drift over past runs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ensemble_lib.core.json_types import Record
from ensemble_lib.reporting.history import summarise_run
from ensemble_lib.reporting.report.charts import BOTTOM, LEFT, RIGHT, TOP, Axis, Chart

MAX_PLOTTED_CLUSTERS = 10
MIN_DRIFT_AXIS = 0.3
_DRIFT_LABELS = {"drift": "since the last fit", "since_baseline": "since the baseline"}


class Series(NamedTuple):
    key: int | str
    """A cluster number, or the label of a drift score."""
    path: str
    """SVG path data, interrupted at runs without a value."""


class HistoryCharts(NamedTuple):
    shares: Chart
    share_series: list[Series]
    drift: Chart
    drift_series: list[Series]
    first_run: Record


def build_history_charts(run: Mapping[str, Any]) -> HistoryCharts | None:
    """Plot the `history` of the record `run`, and the run itself; None without a history."""
    if not run.get("history"):
        return None
    entries = [*run["history"], summarise_run(run)]
    x = Axis("run (0 is this one)", 1 - len(entries), 0, LEFT, RIGHT, min_tick_step=1)
    peaks: dict[str, float] = {}
    for entry in entries:
        peaks |= {key: max(share, peaks.get(key, 0)) for key, share in entry["shares"].items()}
    current = entries[-1]["shares"]
    plotted = sorted(peaks, key=lambda key: (key not in current, -peaks[key]))
    shares = {
        int(key): [100 * e["shares"][key] if key in e["shares"] else None for e in entries]
        for key in plotted[:MAX_PLOTTED_CLUSTERS]
    }
    drifts = {label: [entry[key] for entry in entries] for key, label in _DRIFT_LABELS.items()}
    max_drift = max(value or 0 for values in drifts.values() for value in values)
    share_axis = Axis("% of rows", 0, 105 * max(peaks.values()) or 1, BOTTOM, TOP)
    drift_axis = Axis("drift", 0, 1.05 * max(max_drift, MIN_DRIFT_AXIS), BOTTOM, TOP)
    return HistoryCharts(
        Chart(x, share_axis),
        [Series(key, _build_path(shares[key], x, share_axis)) for key in sorted(shares)],
        Chart(x, drift_axis),
        [Series(key, path) for key in drifts if (path := _build_path(drifts[key], x, drift_axis))],
        entries[0],
    )


def _build_path(values: Sequence[float | None], x: Axis, y: Axis) -> str:
    """Return SVG path data through `values`; each segment starts with a dot, in case it is one."""
    commands = []
    for index, (before, value) in enumerate(zip([None, *values], values, strict=False)):
        if value is not None:
            point = f"{x(x.low + index)} {y(value)}"
            commands.append(f"M{point}h0" if before is None else f"L{point}")
    return "".join(commands)
