"""The user's merges and splits, as a layer on the assigner, so that no other row can move.

The assigner's clusters are the first parts. Each split divides one part and appends another.
A published cluster is a set of parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, divide_or_default
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.serialization import stored
from ensemble_lib.model.assignment.assigner import Assigner, AssignerOutput
from ensemble_lib.model.assignment.row_assignments import assign_by_support, merge_assignments
from ensemble_lib.preprocessing.features.transformer import TransformedRows

if TYPE_CHECKING:
    from ensemble_lib.model.feature_model import Baseline

MAX_RELATIVE_SUPPORT = 1 - 1e-6
"""Cap on another cluster's support, as a fraction of that for the row's own."""


@stored("part_split")
@dataclass(frozen=True)
class PartSplit:
    """Divides the rows of `part` into side 0, which stays, and side 1, which is a new part."""

    part: int
    assigner: Assigner
    """Assigns transformed rows to the two sides."""
    centres: Floats
    """The mean of each side, in the order and metric of `assigner`; a refit tracks them."""
    mean: Floats
    """The mean of both sides together, in that metric."""

    def compute_shares(self, points: Floats) -> Floats:
        """Return points × 2 shares that sum to 1; a row belongs to the side with the larger."""
        support = self.assigner.compute_support(points)
        return divide_or_default(support, support.sum(axis=1, keepdims=True), 0.5)


def assign_parts(
    assigner_clusters: Ints, assigner_k: int, splits: Sequence[PartSplit], points: Floats
) -> Ints:
    """Return the part of each of `points`, given its cluster under the assigner; -1 stays -1."""
    parts = assigner_clusters.astype(np.intp)
    for new_part, split in enumerate(splits, assigner_k):
        if len(rows := np.flatnonzero(parts == split.part)):
            parts[rows[split.compute_shares(points[rows]).argmax(axis=1) == 1]] = new_part
    return parts


@stored("regrouping")
@dataclass(frozen=True)
class Regrouping:
    splits: tuple[PartSplit, ...]
    clusters: Ints
    """For each part, the index of its published cluster."""
    assigner_baseline: "Baseline"
    """Of the assigner's own clusters, which a refit tests and adjusts."""
    part_baseline: "Baseline"
    """The parts' shares and centres, by which a refit matches them."""

    @property
    def roots(self) -> Ints:
        """For each part, the assigner's cluster that contains it."""
        roots = list(range(len(self.clusters) - len(self.splits)))
        for split in self.splits:
            roots.append(roots[split.part])
        return np.array(roots)

    @property
    def is_part_edited(self) -> Bools:
        """For each part, whether it is less than its root or less than its published cluster."""
        roots, clusters = self.roots, self.clusters
        return (np.bincount(roots)[roots] > 1) | (np.bincount(clusters)[clusters] > 1)

    def assign(self, assigner: Assigner, rows: TransformedRows) -> AssignerOutput:
        """Assign `rows` to published clusters; only those near an edit are scored again."""
        output = assigner.assign(*rows)
        initial, is_edited = output.assignments, np.append(self.is_part_edited, False)
        is_split = np.isin(initial.cluster, [split.part for split in self.splits])
        is_affected = is_split | (is_edited[initial.cluster] & (initial.belief < 1))
        is_affected[initial.fringe_rows[is_edited[initial.fringe_clusters]]] = True
        kept = ~is_affected[initial.fringe_rows]
        unaffected = replace(
            initial,
            fringe_rows=initial.fringe_rows[kept],
            fringe_clusters=initial.fringe_clusters[kept],
        )
        results = [(np.arange(len(is_affected)), unaffected.map_clusters(self.clusters))]

        thresholds = np.full(self.clusters.max() + 1, np.inf)
        root_thresholds = assigner.core_thresholds[np.argsort(assigner.ranks)]
        np.minimum.at(thresholds, self.clusters, root_thresholds[self.roots])
        affected = np.flatnonzero(is_affected)
        for block in split_row_blocks(len(affected), len(self.clusters)):
            indices = affected[block]
            block_rows = TransformedRows._make(field[indices] for field in rows)
            support = self._regroup_support(assigner, block_rows, initial.cluster[indices])
            assignments = assign_by_support(
                support, thresholds, assigner.fringe_floor, output.outlier[indices]
            )
            results.append((indices, assignments))
        return output._replace(assignments=merge_assignments(results, len(is_affected)))

    def compute_support(self, assigner: Assigner, rows: TransformedRows) -> Floats:
        """Return the support, rows × published clusters; its maximum is the belief."""
        return self._regroup_support(assigner, rows, assigner.assign(*rows).assignments.cluster)

    def _regroup_support(
        self, assigner: Assigner, rows: TransformedRows, assigner_clusters: Ints
    ) -> Floats:
        """Divide the assigner's support among the parts, and sum it by published cluster."""
        support = np.pad(assigner.compute_support(*rows), ((0, 0), (0, len(self.splits))))
        parts = assigner_clusters.astype(np.intp)
        for new_part, split in enumerate(self.splits, assigner.k):
            if len(near := np.flatnonzero((support[:, split.part] > 0) | (parts == split.part))):
                shares = split.compute_shares(rows.points[near])
                divided = support[near, split.part, None] * shares
                support[near, split.part], support[near, new_part] = divided.T
                parts[near[(parts[near] == split.part) & (shares.argmax(axis=1) == 1)]] = new_part
        order = np.argsort(self.clusters, kind="stable")
        starts = np.unique(self.clusters[order], return_index=True)[1]
        support = np.add.reduceat(support[:, order], starts, axis=1)
        # Neither a sum of two parts nor the division of its own may change the row's cluster.
        own = np.arange(len(parts)), self.clusters[parts]
        belief = np.minimum(support[own], 1)
        support = np.minimum(support, MAX_RELATIVE_SUPPORT * belief[:, None])
        support[own] = belief
        return support
