"""Each row's cluster, belief, core flag and fringe, derived from its support."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group

RESULT_SCHEMA = pa.schema(
    {
        "cluster": pa.int32(),
        "belief": pa.float32(),
        "core": pa.bool_(),
        "fringe": pa.list_(pa.int32()),
    }
)
BELIEF_TOLERANCE = 2e-6
"""Rounding tolerance of thresholds: 40 of 50 votes must reach 0.8."""


@dataclass(frozen=True)
class Assignments:
    """The result for some rows. A row with no cluster has -1, belief 0 and no fringe."""

    cluster: Ints
    belief: Floats
    core: Bools
    fringe_rows: Ints
    fringe_clusters: Ints
    """Pairs of a row and a cluster whose fringe contains it, by row and then by falling support."""

    def map_clusters(self, numbers: Ints) -> "Assignments":
        """Return a copy with each cluster c replaced by `numbers[c]`."""
        lookup = np.empty(len(numbers) + 1, np.int32)
        lookup[:-1], lookup[-1] = numbers, -1
        cluster, fringe_clusters = lookup.take(self.cluster), numbers[self.fringe_clusters]
        return Assignments(cluster, self.belief, self.core, self.fringe_rows, fringe_clusters)

    def to_arrow(self) -> pa.RecordBatch:
        """Return a batch of `RESULT_SCHEMA`, with null for cluster -1 and fringes as lists."""
        starts = np.arange(len(self.fringe_rows) + 1, dtype=np.int32)
        starts = starts.repeat(np.diff(self.fringe_rows, prepend=-1, append=len(self.cluster)))
        unassigned = self.cluster < 0
        columns = [
            pa.array(self.cluster, pa.int32(), mask=unassigned if unassigned.any() else None),
            pa.array(self.belief, pa.float32()),
            pa.array(self.core),
            pa.ListArray.from_arrays(starts, pa.array(self.fringe_clusters, pa.int32())),
        ]
        return pa.record_batch(columns, RESULT_SCHEMA)


def assign_by_support(
    support: Floats, core_belief: float | Floats, fringe_floor: float, outlier: Bools | None = None
) -> Assignments:
    """Assign each row to the cluster with its highest `support`, rows × clusters.

    `core_belief` is one threshold, or one for each cluster; an `outlier` is never core. A row
    that is not core is in the fringe of its own cluster and of those whose support exceeds
    `fringe_floor`. A row without support gets no cluster.
    """
    cluster = support.argmax(axis=1)
    belief = support[np.arange(len(support)), cluster]
    thresholds = core_belief[cluster] if isinstance(core_belief, np.ndarray) else core_belief
    core = belief >= np.subtract(thresholds, BELIEF_TOLERANCE)
    if outlier is not None:
        core &= ~outlier
    cluster[belief <= 0] = -1
    (non_core,) = (~core & (belief > 0)).nonzero()
    belief = np.minimum(belief, 1).astype(np.float32)
    if not len(non_core):
        return Assignments(cluster, belief, core, non_core, non_core)
    shares = support[non_core]
    shares[np.arange(len(non_core)), cluster[non_core]] = np.inf
    rows, clusters = (shares > fringe_floor + BELIEF_TOLERANCE).nonzero()
    # Positive floats sort like their bits, and one sort of integers is ten times a lexsort's speed.
    bits = shares[rows, clusters].astype(np.float32).view(np.int32)
    order = ((rows << 32) - bits).argsort(kind="stable")
    return Assignments(cluster, belief, core, non_core[rows], clusters[order])


def assign_unambiguous(cluster: Ints, support: Floats, core_belief: float | Floats) -> Assignments:
    """Assign inliers to the given `cluster`, the only one with `support`, one value a row."""
    core, assigned = support >= core_belief - BELIEF_TOLERANCE, support > 0
    non_core, belief = np.flatnonzero(assigned & ~core), np.minimum(support, 1).astype(np.float32)
    return Assignments(np.where(assigned, cluster, -1), belief, core, non_core, cluster[non_core])


def merge_assignments(parts: Sequence[tuple[Ints, Assignments]], n_rows: int) -> Assignments:
    """Merge (row indices, assignments) pairs into the assignments of `n_rows` rows.

    A row in no part gets no cluster. A row that one part leaves unassigned may recur later.
    """
    if n_rows == len(parts) == 1 and len(parts[0][0]):
        return parts[0][1]
    cluster = np.full(n_rows, -1, np.int32)
    belief, core = np.zeros(n_rows, np.float32), np.zeros(n_rows, bool)
    fringe_rows: list[Ints] = [np.empty(0, np.intp)]
    fringe_clusters: list[Ints] = [np.empty(0, np.intp)]
    for rows, assignments in parts:
        cluster[rows], belief[rows], core[rows] = (
            assignments.cluster,
            assignments.belief,
            assignments.core,
        )
        fringe_rows.append(rows[assignments.fringe_rows])
        fringe_clusters.append(assignments.fringe_clusters)
    owners = np.concatenate(fringe_rows)
    order = np.argsort(owners, kind="stable")
    return Assignments(cluster, belief, core, owners[order], np.concatenate(fringe_clusters)[order])


def sum_by_cluster(clusters: Ints, weights: Floats, k: int) -> Floats:
    """Return the total weight of each of `k` clusters, without the unassigned rows (-1)."""
    return sum_by_group(clusters + 1, weights, k + 1)[1:]
