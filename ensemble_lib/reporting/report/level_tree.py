"""The levels as a tree, whose leaves are the clusters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ensemble_lib.reporting.explanation.records import get_display_names
from ensemble_lib.reporting.shares import get_cluster_weight

MAX_LISTED_CLUSTERS = 2_000
"""The page lists no more clusters than these, the largest."""
MAX_NAME_PARTS = 4
"""Clusters, the largest first, that contribute to a group's name."""


class Node(NamedTuple):
    column: str
    """The output column that holds `number`."""
    number: int
    name: str
    weight: float
    """The row count, unless the rows have weights."""
    n_clusters: int
    children: list["Node"]


def build_level_tree(run: Mapping[str, Any]) -> list[Node]:
    """Return the coarsest level's groups, the largest first; [] if no level groups the clusters."""
    names = get_display_names(run)
    leaves = {}
    for cluster in run["clusters"]:
        number = cluster["cluster"]
        leaves[number] = Node("cluster", number, names[number], get_cluster_weight(cluster), 1, [])
    # Each subtree without a parent yet is keyed by the number of one of its clusters.
    subtrees = dict(leaves)
    roots: list[Node] = []
    listed = {leaf.number for leaf in _sort_by_size(list(leaves.values()))[:MAX_LISTED_CLUSTERS]}
    coarser_levels = [level for level in run.get("levels", ()) if level["k"] < len(leaves)]
    for level in reversed(coarser_levels):
        roots = []
        for group in level["clusters"]:
            numbers = group["holds"]
            clusters = _sort_by_size([leaves[number] for number in numbers])
            children = _sort_by_size([subtrees.pop(n) for n in numbers if n in subtrees])
            children = [one for one in children if one.column != "cluster" or one.number in listed]
            name, weight = _build_group_name(clusters), sum(leaf.weight for leaf in clusters)
            node = Node(level["column"], group["cluster"], name, weight, len(clusters), children)
            roots.append(node)
            subtrees[numbers[0]] = node
    return _sort_by_size(roots)


def _sort_by_size(nodes: list[Node]) -> list[Node]:
    """Return `nodes` by descending weight."""
    return sorted(nodes, key=lambda node: -node.weight)


def _build_group_name(clusters: list[Node]) -> str:
    """Join up to `MAX_NAME_PARTS` distinct first phrases; a single cluster keeps its full name."""
    if len(clusters) == 1:
        return clusters[0].name
    phrases = list(dict.fromkeys(leaf.name.split(", ")[0] for leaf in clusters))
    if len(phrases) > MAX_NAME_PARTS:
        phrases[MAX_NAME_PARTS:] = ["…"]
    return " · ".join(phrases)
