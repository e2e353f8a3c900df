"""Seeds: the labelled points from which clusters are grown."""

from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.numerics.contingency import cross_tabulate

FOLD_COUNT = 5


class Seeds(NamedTuple):
    indices: Ints
    """Into the points; a point with contradictory hints occurs more than once."""
    clusters: Ints
    k: int
    """The number of clusters; each has a seed."""

    @property
    def counts(self) -> Ints:
        """The number of seeds of each cluster."""
        return np.bincount(self.clusters, minlength=self.k)

    def select(self, mask: Bools) -> "Seeds":
        return Seeds(self.indices[mask], self.clusters[mask], self.k)

    def count_by_group(self, groups: Ints) -> Floats:
        """Return groups × k seed counts, where `groups` labels all points from 0."""
        shape = int(groups.max()) + 1, self.k
        return cross_tabulate(
            groups[self.indices], self.clusters, np.ones(len(self.indices)), shape
        )

    def assign_folds(self) -> Ints:
        """Return each seed's fold, stratified by cluster; -1 for a cluster's only seed."""
        folds = np.empty(len(self.indices), np.intp)
        folds[np.argsort(self.clusters, kind="stable")] = np.arange(len(folds)) % FOLD_COUNT
        return np.where(self.counts[self.clusters] > 1, folds, -1)
