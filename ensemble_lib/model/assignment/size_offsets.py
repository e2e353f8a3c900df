"""Offsets that move the rows with the smallest margins out of oversized clusters.

A row goes to the cluster with the lowest margin plus offset, so it depends on no other row.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.numerics.neighbours import CACHE_CELLS
from ensemble_lib.core.serialization import stored
from ensemble_lib.model.assignment.centre_scores import CentreScores
from ensemble_lib.model.assignment.row_assignments import Assignments

MOVED_SUPPORT = 0.6
"""The share of its support that a moved row or unit gives to its new cluster."""


@stored("size_offsets")
@dataclass(frozen=True)
class SizeOffsets:
    centres: Floats
    """clusters × dimensions, quantised and under the assigner's metric."""
    offsets: Floats
    """For each cluster; 0 for one that is below the limit."""
    min_linear_margin: float
    """Smaller margins, negative ones included, are compressed to stay positive and in order."""

    def take(self, clusters: Ints) -> Self:
        """Return the offsets with their clusters in the order of `clusters`."""
        return replace(self, centres=self.centres[clusters], offsets=self.offsets[clusters])

    def compute_margins(self, scores: Floats, clusters: Ints) -> Floats:
        """Return points × clusters: how much farther each centre is than that of the own cluster.

        `scores` are `CentreScores`. Only the margin of a row's own cluster in `clusters` is 0.
        """
        rows, knee = np.arange(len(clusters)), self.min_linear_margin
        margins = np.ascontiguousarray((scores - scores[clusters, rows]).T)
        is_small = margins < knee
        margins[is_small] = knee**2 / (2 * knee - margins[is_small])
        margins[rows, clusters] = 0
        return margins

    def find_moves(self, scorer: CentreScores, points: Floats, clusters: Ints) -> tuple[Ints, Ints]:
        """Return the indices of the rows that leave their `clusters`, and their new clusters."""
        moved, targets = [np.empty(0, np.intp)], [np.empty(0, np.intp)]
        for block in split_row_blocks(len(points), len(self.offsets), CACHE_CELLS):
            own = clusters[block]
            rows = np.flatnonzero(np.append(self.offsets, 0).take(own))
            scores, own = scorer.compute_scores(points[block]).take(rows, axis=1), own[rows]
            # Compression only raises a margin, so most rows are ruled out without it.
            costs = scores + self.offsets[:, None]
            candidates = np.flatnonzero(costs.min(axis=0) < costs[own, np.arange(len(own))])
            margins = self.compute_margins(scores[:, candidates], own[candidates])
            best = (margins + self.offsets).argmin(axis=1)
            is_moved = best != own[candidates]
            moved.append(block.start + rows[candidates[is_moved]])
            targets.append(best[is_moved])
        return np.concatenate(moved), np.concatenate(targets)


def move_assignments(
    assignments: Assignments, rows: Ints, targets: Ints, fringe_floor: float
) -> Assignments:
    """Put `rows` in the fringe of their `targets`, and next in that of their former clusters."""
    cluster, belief = assignments.cluster.copy(), assignments.belief.copy()
    core = assignments.core.copy()
    sources = rows[(1 - MOVED_SUPPORT) * belief[rows] > fringe_floor]
    is_kept = np.ones(len(cluster), bool)
    is_kept[rows] = False
    kept = is_kept[assignments.fringe_rows]
    owners = np.concatenate([assignments.fringe_rows[kept], rows, sources])
    fringe = np.concatenate([assignments.fringe_clusters[kept], targets, cluster[sources]])
    order = np.argsort(owners, kind="stable")
    cluster[rows], belief[rows], core[rows] = targets, MOVED_SUPPORT * belief[rows], False
    return Assignments(cluster, belief, core, owners[order], fringe[order])


def move_support(support: Floats, rows: Ints, sources: Ints, targets: Ints) -> None:
    """Divide the support of `rows` for their `sources` between those and `targets`, in place."""
    belief = support[rows, sources]
    support[rows] = 0
    support[rows, sources] = (1 - MOVED_SUPPORT) * belief
    support[rows, targets] = MOVED_SUPPORT * belief
