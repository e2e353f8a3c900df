"""The per-cluster statistics that tasks return, so that the driver never holds their rows."""

from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.numerics.distances import compute_squared_norms
from ensemble_lib.core.numerics.groups import compute_group_means


class ClusterSummaries(NamedTuple):
    """One entry for each cluster in each array."""

    centres: Floats
    weights: Floats
    errors: Floats
    """The weighted sum of the rows' squared distances to the centre."""
    is_movable: Bools
    """False for a cluster that a refit leaves as it is."""

    @classmethod
    def from_points(cls, points: Floats, weights: Floats) -> "ClusterSummaries":
        """Return each point as a movable cluster."""
        return cls(points, weights, np.zeros(len(points)), np.ones(len(points), bool))

    @classmethod
    def concatenate(cls, parts: list["ClusterSummaries"]) -> "ClusterSummaries":
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    @property
    def k(self) -> int:
        return len(self.weights)

    def take(self, selection: Bools | Ints) -> "ClusterSummaries":
        return ClusterSummaries._make(values[selection] for values in self)

    def merge_groups(self, groups: Ints) -> "ClusterSummaries":
        """Return the union of each of `groups`, which are numbered from 0 without gaps."""
        centres = compute_group_means(self.centres, self.weights, groups)
        offsets = centres[groups]
        offsets -= self.centres
        errors = self.errors + self.weights * compute_squared_norms(offsets)
        is_movable = (np.bincount(groups) > 1) | (sum_by_group(groups, self.is_movable) > 0)
        return ClusterSummaries(
            centres, sum_by_group(groups, self.weights), sum_by_group(groups, errors), is_movable
        )
