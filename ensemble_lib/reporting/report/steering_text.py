"""Sentences on features, edits, hints and limits, shared by the report and the summary."""

from collections.abc import Mapping
from typing import Any

from ensemble_lib.reporting.report.formatting import (
    format_count,
    format_list,
    format_percent,
    format_weight,
    truncate_middle,
)

UNINFORMATIVE_REASON = "no cluster structure"
ZERO_WEIGHT_REASON = "weight 0"


def split_features(features: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Return the features that shape the clusters, and the reason for each other column."""
    weights = features.get("weights", {})
    ignored = {name: ZERO_WEIGHT_REASON for name, weight in weights.items() if not weight}
    ignored |= dict.fromkeys(features.get("uninformative", ()), UNINFORMATIVE_REASON)
    used = [name for name in features["used"] if name not in ignored]
    return used, features.get("left_out", {}) | ignored


def list_merges_and_splits(events: Mapping[str, Any]) -> list[str]:
    """Describe the `split` and `merged` entries of a run's `lineage` or `edits`."""
    splits = [f"{e['from']} split into {format_list(e['into'], 12)}" for e in events["split"]]
    merges = [f"{format_list(e['from'], 12)} merged into {e['into']}" for e in events["merged"]]
    return splits + merges


def list_edits(run: Mapping[str, Any]) -> list[str]:
    """Describe the merges, splits and given names that are in force."""
    if not (edits := run.get("edits")):
        return []
    names = [f"{entry['cluster']} named {entry['name']}" for entry in edits["names"]]
    return list_merges_and_splits(edits) + names


def describe_hints(run: Mapping[str, Any]) -> str:
    """Describe the hints, how many held-out ones were met, and the conflicts; "" without hints."""
    if not (hints := run.get("hints")):
        return ""
    rows, labels = format_count(hints["rows"], "row"), format_count(len(hints["labels"]), "label")
    parts = [f"{rows} with {labels} in {truncate_middle(hints['column'])}"]
    if hints["held_out_met"] is not None:
        parts.append(f"{format_percent(hints['held_out_met'])} met when held out")
    wrong_count = sum(conflict["rows"] for conflict in hints["conflicts"])
    parts.append(f"{wrong_count or 'none'} look{'s' if wrong_count <= 1 else ''} wrong")
    return f"{'; '.join(parts)}."


def describe_size_limit(run: Mapping[str, Any]) -> str:
    """Describe `max_cluster_size`; "" if `run` has none."""
    if not (size := run.get("settings", {}).get("max_cluster_size")):
        return ""
    if size < 1:
        limit = f"{100 * size:.4g}% of the {'weight' if 'weights' in run else 'rows'}"
    else:
        limit = f"a weight of {format_weight(size)}" if "weights" in run else f"{size:,.0f} rows"
    return f"Each cluster is limited to {limit}."


def describe_migration(run: Mapping[str, Any]) -> str:
    """Describe how the entities moved since the previous assignments; "" without a join."""
    if not (migration := run.get("migration")):
        return ""
    turnover = f"{migration['arrived']:,} arrived and {migration['departed']:,} departed"
    if not migration["matched"]:
        return f"No entity was in the previous run; {turnover}."
    share = format_percent(migration["moved_share"]) + (" by weight" if "weights" in run else "")
    return (
        f"{migration['moved']:,} of {migration['matched']:,} entities ({share}) changed cluster "
        f"since the previous run; {turnover}."
    )
