"""Reading the `groups` of a run record."""

from collections.abc import Mapping
from typing import Any

from ensemble_lib.core.json_types import Record
from ensemble_lib.model.group_keys import GroupKey, format_key_value

MIN_GROUP_ROWS = 20
"""A group with fewer rows is not fitted, and its shares are not gated."""
REFIT_STATUSES = ("kept", "adjusted", "afresh", "new", "not fitted", "absent")


def list_group_runs(run: Mapping[str, Any]) -> list[Record]:
    """Return each entry of `groups` in the form of a run record, with its clusters' entries."""
    clusters = {entry["cluster"]: entry for entry in run.get("clusters", ())}
    return [
        group | {"clusters": [clusters[number] for number in group["clusters"]]}
        for group in run.get("groups", ())
    ]


def get_group_key(group: Mapping[str, Any]) -> GroupKey:
    """Return the canonical key of an entry of `groups`."""
    return tuple(map(format_key_value, group["key"].values()))


def get_refit_status(group: Mapping[str, Any]) -> str | None:
    """Return which of `REFIT_STATUSES` applies to an entry of `groups`; None outside a refit."""
    if "lineage" not in group:
        return None
    if not group["rows"]["total"]:
        return "absent"
    if group.get("is_new"):
        return "new"
    return "not fitted" if "skipped" in group else str(group.get("refit", "afresh"))
