"""Whether a cluster is low, mid or high in a column. Names and cards share this one rule."""

import numpy as np

from ensemble_lib.core.arrays import Floats, compute_weighted_quantile, sum_by_group
from ensemble_lib.fitting.fit_result import Fit

MAX_MID_RANK_SHIFT = 0.12
"""A cluster whose mean quantile rank is this close to 0.5 is neither high nor low."""
TYPICAL_QUANTILES = np.array([0.15, 0.85])
DIRECTION_WORDS = {-1: "low", 0: "mid", 1: "high"}
DATE_DIRECTION_WORDS = {-1: "early", 0: "mid", 1: "late"}


def read_direction(cluster_name: str, column_name: str) -> int | None:
    """Return the direction that a generated `cluster_name` states for a column, if any."""
    for direction, word in (*DIRECTION_WORDS.items(), *DATE_DIRECTION_WORDS.items()):
        if f", {word} {column_name} (" in f", {cluster_name}":
            return direction
    return None


class DirectionFinder:
    """Compares each cluster with the whole labelled sample, so that no subset decides a word."""

    def __init__(self, fit: Fit) -> None:
        self._sample = fit.labelled_sample
        self._ranks: dict[int, Floats] = {}

    def find_direction(self, cluster: int, column: int) -> int:
        """Return -1, 0 or 1 for a cluster index and an encoded column in which it has a value."""
        sample, ranks = self._sample, self._get_ranks(column)
        rows = (sample.assignments.cluster == cluster) & ~np.isnan(ranks)
        shift = float(np.average(ranks[rows], weights=sample.weights[rows])) - 0.5
        if abs(shift) > MAX_MID_RANK_SHIFT:
            return 1 if shift > 0 else -1
        # Where most rows share an extreme value, a cluster in the middle is also at that extreme.
        low, high = compute_weighted_quantile(ranks[rows], sample.weights[rows], TYPICAL_QUANTILES)
        return int(np.nanmin(ranks) < low) - int(high < np.nanmax(ranks))

    def _get_ranks(self, column: int) -> Floats:
        """Return each row's quantile rank in `column`, the mean one for ties; NaN if missing."""
        if column not in self._ranks:
            values = self._sample.values[:, column]
            present = ~np.isnan(values)
            codes = np.unique(values[present], return_inverse=True)[1]
            totals = sum_by_group(codes, self._sample.weights[present])
            self._ranks[column] = ranks = np.full(len(values), np.nan)
            ranks[present] = ((totals.cumsum() - totals / 2) / totals.sum())[codes]
        return self._ranks[column]
