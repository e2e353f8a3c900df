"""Assignment of rows to the nearest of thousands of centres, through an inverted index."""

from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.numerics.centre_index import CentreIndex
from ensemble_lib.core.numerics.neighbours import Neighbours, find_nearest
from ensemble_lib.core.serialization import stored
from ensemble_lib.model.assignment.assigner import Assigner, AssignerOutput
from ensemble_lib.model.assignment.row_assignments import Assignments, assign_by_support

CANDIDATE_COUNT = 3
"""The nearest centres that share a row's support."""
DRIFT_GROUP_COUNT = 64


@stored("centroid_assigner")
@dataclass(frozen=True, kw_only=True)
class CentroidAssigner(Assigner):
    """An assigner with one unit for each cluster, its centre; the regions are the index's cells.

    There is no metric, and `ranks` is the identity. Support is the posterior of spherical
    Gaussians that all have the variance of the row's own cluster.
    """

    variances: Floats
    """Each cluster's variance along one dimension."""
    probe_count: int
    """The cells that are searched for a row that its first cell leaves in doubt."""
    accepted_squared: Floats
    """For each centre, the squared distance within which a row needs no second cell."""

    def assign(
        self, points: Floats, known: Floats | None = None, extreme: Bools | None = None
    ) -> AssignerOutput:
        clusters, support, outlier, noise = self._score_candidates(points, known, extreme)
        slots = assign_by_support(support, self.core_thresholds[0], self.fringe_floor, outlier)
        cluster = np.where(slots.cluster < 0, -1, clusters[:, 0]).astype(np.int32)
        fringe = clusters[slots.fringe_rows, slots.fringe_clusters]
        assignments = Assignments(cluster, slots.belief, slots.core, slots.fringe_rows, fringe)
        return AssignerOutput(assignments, outlier, noise)

    def compute_support(
        self, points: Floats, known: Floats | None = None, extreme: Bools | None = None
    ) -> Floats:
        clusters, support, _, _ = self._score_candidates(points, known, extreme)
        all_support = np.zeros((len(points), self.k))
        np.add.at(all_support, (np.arange(len(points))[:, None], clusters), support)
        return all_support

    def find_candidates(self, points: Floats, count: int) -> Neighbours:
        """Return the `count` nearest centres that the index finds for each of `points`."""
        found = self.index.search(points, count)
        is_doubtful = found.squared[:, 0] > self.accepted_squared[found.index[:, 0]]
        if self.probe_count > 1 and is_doubtful.any():
            wider = self.index.search(points[is_doubtful], count, self.probe_count)
            found.index[is_doubtful], found.squared[is_doubtful] = wider
        return found

    def pool_shares(self, shares: Floats) -> Floats:
        """Sum the clusters' `shares` over a few regions, where sampling error hides no drift."""
        return sum_by_group(self._drift_groups, shares, DRIFT_GROUP_COUNT)

    @cached_property
    def index(self) -> CentreIndex:
        return CentreIndex(self.points, self.region_centres, self.region_starts, self.region_units)

    @cached_property
    def _drift_groups(self) -> Ints:
        seeds = self.points[:: -(-self.k // DRIFT_GROUP_COUNT)]
        return find_nearest(self.points, seeds).index[:, 0]

    def _score_candidates(
        self, points: Floats, known: Floats | None, extreme: Bools | None
    ) -> tuple[Ints, Floats, Bools, Bools]:
        """Return the nearest clusters and their support, rows × candidates, and the two flags."""
        clusters, squared = self.find_candidates(points, CANDIDATE_COUNT)
        discount, outlier, noise = self._compute_outlier_discount(
            np.sqrt(squared[:, 0]), clusters[:, 0], False if extreme is None else extreme
        )
        excess = squared - squared[:, :1]
        support = np.exp(excess / (-2 * self.variances[clusters[:, :1]]))
        if known is not None:
            discount, outlier = discount * known, outlier & (known > 0)
        support *= (discount / support.sum(axis=1))[:, None]
        return clusters, support, outlier, noise

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return partial(CentroidAssigner, **values), ()
