"""The coreset: the weighted points (units) that members and consensus functions run on."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints, sum_by_group
from ensemble_lib.core.numerics.groups import find_distinct_rows
from ensemble_lib.core.numerics.kmeans import run_lloyd
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.quantization import quantize_values

SEEDING_ROUNDS = 5
LLOYD_STEPS = 2


@dataclass(frozen=True)
class Coreset:
    """The distinct rows of small data, or landmarks of large data, with the underlying sample.

    A unit of weight w counts as w identical rows. All coordinates are quantised, and all
    orderings depend on the values alone.
    """

    points: Floats
    """units × dimensions."""
    weights: Floats
    """The number of table rows that each unit represents."""
    rows: Floats
    """The sample's distinct rows × dimensions; `points` itself on small data."""
    row_weights: Floats
    unit_index: Ints
    """For each of `rows`, the index of the unit that represents it."""
    has_landmarks: bool = False
    """Whether the points are the means of their rows, and not rows themselves."""
    incomplete_sample: tuple[Floats, Floats] | None = None
    """The sample with NaN where `rows` has an imputed value, and its weights; None without any."""

    @classmethod
    def from_rows(cls, rows: Floats, weights: Floats) -> Self:
        """Build a coreset in which each row is its own unit."""
        return cls(rows, weights, rows, weights, np.arange(len(rows)))

    def __len__(self) -> int:
        return len(self.points)

    @property
    def is_exact(self) -> bool:
        """Whether every row of the sample is a unit."""
        return len(self.rows) == len(self.points)


def build_coreset(
    points: Floats, weights: Floats, n_units: int, rng: np.random.Generator
) -> Coreset:
    """Build a coreset of the distinct points, or of `n_units` landmarks if there are more.

    Landmarks are seeded by squared-distance sampling, so that a small distant cluster gets its
    own, and then moved to the means of their rows. Time: points × `n_units` × dimensions.
    """
    rows, inverse = find_distinct_rows(points)
    row_weights = sum_by_group(inverse, weights)
    if len(rows) <= n_units:
        return Coreset.from_rows(rows, row_weights)
    unit_index = _assign_to_seeds(rows, row_weights, n_units, rng)
    landmarks, unit_index = run_lloyd(rows, row_weights, unit_index, LLOYD_STEPS, _quantize_means)
    return Coreset(
        landmarks,
        sum_by_group(unit_index, row_weights),
        rows,
        row_weights,
        unit_index,
        has_landmarks=True,
    )


def _quantize_means(means: Floats) -> Floats:
    """Round the means to the grid, and drop those that then coincide."""
    return find_distinct_rows(quantize_values(means))[0]


def _assign_to_seeds(rows: Floats, weights: Floats, n_units: int, rng: np.random.Generator) -> Ints:
    """Draw seed rows in rounds, by weight × squared distance; return each row's nearest seed."""
    unit_index, squared_distances = np.zeros(len(rows), np.intp), np.full(len(rows), np.inf)
    sampling_weights = weights
    for count in np.diff(np.linspace(0, n_units, min(SEEDING_ROUNDS, n_units) + 1).astype(int)):
        drawn = np.argsort(-sampling_weights / rng.exponential(size=len(rows)), kind="stable")[
            :count
        ]
        found = find_nearest(rows, rows[drawn])
        closer = found.squared[:, 0] < squared_distances
        unit_index[closer], squared_distances[closer] = (
            drawn[found.index[closer, 0]],
            found.squared[closer, 0],
        )
        sampling_weights = weights * squared_distances
    return unit_index
