"""The bounded history of past runs that a refit carries in run.json."""

from collections.abc import Mapping
from typing import Any

from ensemble_lib.core.json_types import Record
from ensemble_lib.reporting.shares import compute_cluster_share

MAX_HISTORY_RUNS = 120
MAX_HISTORY_CLUSTERS = 20
"""The shares of only the largest clusters are recorded."""


def extend_history(previous_record: Mapping[str, Any]) -> list[Record]:
    """Return a refit's `history`: the runs up to that of `previous_record`, oldest first."""
    if "clusters" not in previous_record:  # a model that an estimator saved
        return []
    history = [*previous_record.get("history", ()), summarise_run(previous_record)]
    return history[-MAX_HISTORY_RUNS:]


def summarise_run(record: Mapping[str, Any]) -> Record:
    """Return the entry of `history` for the run.json `record`; a first run has no drift."""
    shares = {c["cluster"]: compute_cluster_share(c, record) for c in record["clusters"]}
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:MAX_HISTORY_CLUSTERS]
    drift = record.get("drift", {})
    return {
        "finished": record.get("finished"),
        "run_id": record.get("run_id"),
        "refit": record.get("refit"),
        "drift": drift.get("score"),
        "since_baseline": drift.get("since_baseline"),
        "shares": {str(number): round(shares[number], 4) for number in sorted(largest)},
    }
