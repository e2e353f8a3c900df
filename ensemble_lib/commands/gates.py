"""Quality gates: comparing a run's measurements with the user's limits."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from operator import itemgetter
from typing import Any

from ensemble_lib.core.errors import GateError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.output_settings import GateSettings
from ensemble_lib.model.monitoring.column_drift import format_changes
from ensemble_lib.reporting.group_runs import MIN_GROUP_ROWS, get_group_key, list_group_runs
from ensemble_lib.reporting.shares import compute_cluster_share, compute_total_share

_GATE_DESCRIPTIONS = {
    "min_core_share": "the share of core rows",
    "max_cluster_share": "the largest cluster's share",
    "max_unassigned_share": "the share of unassigned rows",
    "max_drift": "the drift",
    "max_changed_share": "the share of today's rows that changed cluster between the two models",
    "max_migration_share": "the share of entities that changed cluster since the previous run",
    "max_row_change": "the change in the number of rows",
}


def evaluate_gates(
    gates: GateSettings, record: Record, previous_record: Record | None, progress: Progress
) -> list[dict[str, Any]]:
    """Return the limit, value and outcome of each gate that is set; warn of unmeasurable ones."""
    limits = {gate: limit for gate, limit in asdict(gates).items() if limit is not None}
    values = _compute_gate_values(record, previous_record) if limits else {}
    scopes = [*(_compute_group_values(record, previous_record) if limits else ()), ("", values)]
    results = []
    for gate, limit in limits.items():
        # Each group must pass, and so must the whole table, which has the label "".
        if not (measured := [(label, scope[gate]) for label, scope in scopes if gate in scope]):
            cause = "there is no previous run to compare"
            if gate == "max_migration_share":
                cause = "no previous assignments were joined by --id-column"
            progress.warn(f"The gate {gate} was not applied: {cause}.")
            continue
        is_minimum = gate.startswith("min")
        label, value = (min if is_minimum else max)(measured, key=itemgetter(1))
        failed = [name for name, each in measured if (each < limit if is_minimum else each > limit)]
        result = {"gate": gate, "limit": limit, "value": value, "passed": not failed}
        groups = {"group": label, "failed_groups": list(filter(None, failed))} if label else {}
        results.append(result | groups)
    return results


def enforce_gates(
    results: list[dict[str, Any]], changes: Mapping[str, str] | None = None, key_drift: float = 0
) -> None:
    """Raise GateError if any of `results` failed; `changes` describes each drifted column."""
    reasons = [
        f"{_GATE_DESCRIPTIONS[result['gate']]} is {result['value']:.4g}{_format_groups(result)} "
        f"and {result['gate']} is {result['limit']:g}"
        for result in results
        if not result["passed"]
    ]
    if not reasons:
        return
    if key_drift and any(r["value"] == key_drift and not r["passed"] for r in results):
        reasons.append(f"{key_drift:.0%} of the rows have new group keys")
    if changes:
        reasons.append(format_changes(changes))
    if any(result["gate"] == "max_drift" and not result["passed"] for result in results):
        reasons.append(
            "if the change is real, raise --max-drift for one run, or --exclude a lost column"
        )
    raise GateError(f"A quality gate failed, so nothing was published: {'; '.join(reasons)}.")


def _format_groups(result: Mapping[str, Any]) -> str:
    """Return the end of a clause that names the worst group, and counts the others that failed."""
    if "group" not in result:
        return ""
    others = len(result["failed_groups"]) - 1
    return f" in the group {result['group']!r}" + (f" ({others:,} more fail too)" if others else "")


def _compute_group_values(
    record: Record, previous_record: Record | None
) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each group's label, and its values of the gates that apply to it."""
    previous_runs = {get_group_key(run): run for run in list_group_runs(previous_record or {})}
    for run in list_group_runs(record):
        previous = previous_runs.get(get_group_key(run), {})
        values = _compute_gate_values(run, None if "skipped" in previous else previous)
        if run.get("drift", {}).get("accepted"):
            del values["max_drift"]
        has_model = "skipped" not in run or "drift" in run
        if not has_model or run["rows"]["total"] < MIN_GROUP_ROWS:  # its shares mean nothing
            values = {
                gate: values[gate] for gate in values.keys() & {"max_drift", "max_row_change"}
            }
        yield run["label"], values


def _compute_gate_values(record: Record, previous_record: Record | None) -> dict[str, float]:
    """Return the measured value by gate name, for the gates that the records allow."""
    values = {
        "min_core_share": compute_total_share(record, "core"),
        "max_cluster_share": max(compute_cluster_share(c, record) for c in record["clusters"]),
        "max_unassigned_share": compute_total_share(record, "unassigned"),
    }
    if "drift" in record:
        values["max_drift"] = record["drift"]["score"]
    if "lineage" in record:
        values["max_changed_share"] = record["lineage"]["changed_share"]
    if "key_drift" in record:  # the `drift` of a run with groups is that of one group
        values["max_drift"] = record["key_drift"]
        if "lineage" in record:
            values["max_changed_share"] = max(values["max_changed_share"], record["key_drift"])
    if "migration" in record:
        moved_share = record["migration"]["moved_share"]  # None if no id matched
        values["max_migration_share"] = 1.0 if moved_share is None else moved_share
    if previous_record and "rows" in previous_record:
        # Rows without weights cannot be compared with a weighted total.
        key = "weights" if "weights" in record and "weights" in previous_record else "rows"
        if previous_total := previous_record[key].get("total"):
            change = record[key]["total"] - previous_total
            values["max_row_change"] = abs(change) / previous_total
    return values
