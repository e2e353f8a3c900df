"""Sentences on what a row stands for, which the report and the terminal summary share."""

from collections.abc import Mapping
from typing import Any

from ensemble_lib.reporting.report.formatting import format_weight, truncate_middle


def describe_weights(run: Mapping[str, Any]) -> str:
    """Describe the row weights; "" if `run` has none."""
    if not (weights := run.get("weights")):
        return ""
    column, total = truncate_middle(weights["column"]), format_weight(weights["total"])
    sentence = f"Shares and means are weighted by {column}, which totals {total}."
    if weights["observations"] > run["rows"]["total"]:
        sentence += " Its integers count as observed rows; divide a survey's weights by their mean."
    return sentence


def describe_repeated_ids(run: Mapping[str, Any]) -> str:
    """Return the sentence that `run` clustered an event log's rows; "" if no id repeats."""
    sizes = [
        f"each {truncate_middle(entry['column'])} has about {entry['rows_per_id']:,.0f} rows"
        for entry in run.get("repeated_ids", ())
    ]
    if not sizes:
        return ""
    return f"Rows were clustered, not customers or other entities: {' and '.join(sizes)}."
