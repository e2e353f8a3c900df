"""Linear scores that compare a row's distances to all cluster centres."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.numerics.distances import compute_squared_norms
from ensemble_lib.core.numerics.quantization import GRID_LIMIT, quantize_values


@dataclass(frozen=True)
class CentreScores:
    """Squared distances to the centres, up to a constant for each row; exact on quantised rows."""

    directions: Floats
    """clusters × dimensions, before the metric."""
    intercepts: Floats

    @classmethod
    def from_centres(cls, centres: Floats, metric: Floats | None) -> Self:
        """Fold `metric` into the scores; `centres` are quantised and already under it."""
        directions = -2 * (centres - quantize_values(centres.mean(axis=0)))
        if metric is not None:
            directions = directions @ metric.T
        # A power of two keeps the products exact.
        scale = 2.0 ** np.frexp(np.abs(directions).max() / GRID_LIMIT)[1]
        return cls(quantize_values(directions / scale) * scale, compute_squared_norms(centres))

    def compute_scores(self, points: Floats) -> Floats:
        """Return clusters × points; a lower score is a nearer centre."""
        scores: Floats = self.directions @ points.T
        scores += self.intercepts[:, None]
        return scores
