"""The shares of a run record: of the total weight if it has row weights, and else of the rows."""

from collections.abc import Mapping
from typing import Any


def get_totals(run: Mapping[str, Any]) -> Mapping[str, float]:
    """Return the run's `weights`, or else its `rows`; both have `total`, `core` and so on."""
    return run["weights"] if "weights" in run else run["rows"]


def get_cluster_weight(cluster: Mapping[str, Any]) -> float:
    """Return the `weight` of an entry of `clusters`, or else its `rows`."""
    return cluster.get("weight", cluster["rows"])


def get_core_weight(cluster: Mapping[str, Any]) -> float:
    """Return the `core_weight` of an entry of `clusters`, or else its `core` row count."""
    return cluster.get("core_weight", cluster["core"])


def compute_total_share(run: Mapping[str, Any], key: str) -> float:
    """Return the share of the rows that `key` counts, such as "core" or "unassigned"."""
    totals = get_totals(run)
    return totals[key] / (totals["total"] or 1)


def compute_cluster_share(cluster: Mapping[str, Any], run: Mapping[str, Any]) -> float:
    """Return the cluster's share of all rows, assigned or not."""
    return get_cluster_weight(cluster) / (get_totals(run)["total"] or 1)


def compute_core_share(cluster: Mapping[str, Any]) -> float:
    """Return the core's share of the cluster; 0 for an empty one."""
    return get_core_weight(cluster) / (get_cluster_weight(cluster) or 1)
