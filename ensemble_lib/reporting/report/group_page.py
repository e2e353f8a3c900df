"""The template variables of the report of a run with `groups`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ensemble_lib.core.json_types import Record
from ensemble_lib.reporting.explanation.records import strip_group_condition
from ensemble_lib.reporting.group_runs import get_refit_status, list_group_runs
from ensemble_lib.reporting.report.formatting import (
    format_count,
    format_list,
    format_percent,
    format_weight,
)
from ensemble_lib.reporting.report.steering_text import describe_hints, list_merges_and_splits
from ensemble_lib.reporting.shares import compute_total_share, get_cluster_weight

MAX_DETAILED_GROUPS = 200
MAX_DETAILED_CLUSTERS = 20
"""Of each group."""
MAX_LISTED_CHANGES = 5
_VERDICT_ORDER = ("weak", "overlapping", "firm", "clear")


class OverviewColumn(NamedTuple):
    title: str
    cells: list[str]
    ranks: list[int]
    """Each group's position when sorted by this column; the page has no script to sort with."""


def build_group_variables(run: Record) -> dict[str, Any]:
    """Return the overview of all groups, and the clusters of the largest groups."""
    groups = list_group_runs(run)
    labels = [group["label"] for group in groups]
    columns = [OverviewColumn("Group", labels, list(range(len(groups))))]
    for title, get_value, format_value in _list_measures():
        values = list(map(get_value, groups))
        if any(value is not None for value in values):
            cells = ["–" if value is None else format_value(value) for value in values]
            columns.append(OverviewColumn(title, cells, _rank_descending(values)))
    by_size = sorted(range(len(groups)), key=lambda index: -groups[index]["rows"]["total"])
    details = {index: _build_details(groups[index]) for index in by_size[:MAX_DETAILED_GROUPS]}
    levels = {
        level["column"]: {
            n: entry["cluster"] for entry in level["clusters"] for n in entry["holds"]
        }
        for level in run.get("levels", ())
    }
    return {
        "columns": columns,
        "labels": labels,
        "by_size": by_size,
        "details": details,
        "levels": levels,
    }


def _list_measures() -> list[tuple[str, Callable[[Record], Any], Callable[[Any], str]]]:
    """List each column's title, its value for a group or None, and its format."""
    format_score = "{:.2f}".format
    return [
        ("Rows", lambda group: group["rows"]["total"], format_count),
        ("Weight", lambda group: group.get("weights", {}).get("total"), format_weight),
        ("Clusters", lambda group: group["k"], format_count),
        ("Verdict", _get_verdict_rank, _VERDICT_ORDER.__getitem__),
        ("Core", _get_core_share, format_percent),
        ("Stability", _get_lowest_stability, format_score),
        ("Drift", lambda group: group.get("drift", {}).get("score"), format_score),
        ("Moved", lambda group: group.get("migration", {}).get("moved_share"), format_percent),
        ("Refit", get_refit_status, str),
    ]


def _get_verdict_rank(group: Record) -> int | None:
    return _VERDICT_ORDER.index(group["verdict"]["word"]) if group["k"] > 1 else None


def _get_core_share(group: Record) -> float | None:
    return compute_total_share(group, "core") if group["rows"]["total"] else None


def _get_lowest_stability(group: Record) -> float | None:
    values = (entry.get("stability") for entry in group["clusters"])
    return min((value for value in values if value is not None), default=None)


def _rank_descending(values: Sequence[Any]) -> list[int]:
    """Return each value's position from the largest, with None last and ties in their order."""
    present = [index for index, value in enumerate(values) if value is not None]
    order = sorted(present, key=values.__getitem__, reverse=True)
    ranks = {index: rank for rank, index in enumerate(order)}
    return [ranks.get(index, len(values)) for index in range(len(values))]


def _build_details(group: Record) -> Record:
    """Return `group` with its largest clusters, whose rules lack the group's condition."""
    clusters = sorted(group["clusters"], key=get_cluster_weight, reverse=True)
    shown = [
        entry | {"rule": strip_group_condition(entry["rule"], group["condition"])}
        if entry.get("rule") and group["k"] > 1
        else entry | {"rule": None}
        for entry in clusters[:MAX_DETAILED_CLUSTERS]
    ]
    omitted_count, notes = len(clusters) - len(shown), _list_notes(group)
    return group | {"clusters": shown, "omitted_count": omitted_count, "notes": notes}


def _list_notes(group: Record) -> list[str]:
    """Describe the group's drifted columns, its lineage and its hints."""
    changes = list(group.get("drift", {}).get("changes", {}).items())[:MAX_LISTED_CHANGES]
    notes = [f"Drift: {name} {change}." for name, change in changes]
    if lineage := group.get("lineage"):
        events = [
            f"{format_list(lineage[key], 12)} {key}" for key in ("born", "gone") if lineage[key]
        ]
        if events := events + list_merges_and_splits(lineage):
            notes.append(f"Clusters: {'; '.join(events)}.")
    return [*notes, f"Hints: {hints}"] if (hints := describe_hints(group)) else notes
