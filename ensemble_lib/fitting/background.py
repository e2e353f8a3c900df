"""Detecting background noise: rows that are spread uniformly around the clusters.

Reference points are drawn uniformly too. In any number of dimensions, a noise row has the same
sparsity (mean kNN distance) as a reference point. So the rows that are as sparse as the reference
show whether there is background noise, how much, and where it outweighs the clusters.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, divide_or_default, sum_by_group
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.numerics.links import search_targets
from ensemble_lib.core.numerics.neighbours import MAX_KD_TREE_DIMENSIONS, find_nearest
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample

MAX_REFERENCE_POINTS = 1_000
MAX_TESTED_ROWS = 3_000
MAX_OPERATIONS = 3e8
"""Bound on tested rows² × columns."""
NEIGHBOURS = 10
MIN_DISTINCT_STEPS = 12
"""A column with no more distinct values than this is discrete, and is ignored."""
MIN_SPARSE_ROWS = 8
"""Fewer sparse rows count as outliers: their distribution cannot be tested."""
MIN_QUARTILE_RATIO = 0.5
"""The sparsest quarter of the space holds at least this fraction of the next quarter's rows.
The tail of a cluster decays faster."""
CELL_COUNT, MAX_TOTAL_VARIATION = 8, 0.1
"""Over this many Voronoi cells, noise differs from the reference by at most this much plus
sampling error. A wide cluster fills only some cells."""
MIN_ENCLOSED_SHARE = 0.85
"""The share of the clusters' values that must be within the ranges of the noise."""
THRESHOLD_TOLERANCE_ROWS = 3
MIN_DENSITY_RATIO = 4
"""Clusters must be at least this many times as dense as the noise."""


class _KnnDistances(NamedTuple):
    points: Floats
    nearest_distance: Floats
    sparsity: Floats
    """The mean distance to the `NEIGHBOURS` nearest rows."""


@dataclass(frozen=True)
class _NeighbourIndex:
    """The rows among which neighbours are searched."""

    points: Floats
    counts: Floats
    """The multiplicity of each point, where a typical point has 1."""

    @classmethod
    def from_weights(cls, points: Floats, weights: Floats) -> Self:
        """Build an index whose counts are `weights` over their 10th percentile, at least 1."""
        min_weight = np.quantile(weights, 0.1)
        return cls(points, np.maximum(weights / min_weight, 1))

    def measure_distances(self, points: Floats) -> _KnnDistances:
        """Return kNN distances that count a point's duplicates, but not the point itself."""
        distances, indices = search_targets(points, self.points, NEIGHBOURS + 1)
        counts = self.counts[indices]
        counts[:, 0] -= distances[:, 0] == 0
        cumulative = np.cumsum(counts, axis=1)

        def compute_mean_distance(neighbour_count: int) -> Floats:
            used = np.diff(cumulative.clip(max=neighbour_count), axis=1, prepend=0)
            return (used / neighbour_count * distances).sum(axis=1)

        return _KnnDistances(points, compute_mean_distance(1), compute_mean_distance(NEIGHBOURS))


class _ContinuousSubspace(NamedTuple):
    """The continuous columns, scaled but not projected."""

    transformer: FeatureTransformer
    columns: Ints
    fill_values: Floats
    """A constant for each column, which replaces the values of the discrete ones."""
    axes: Bools | slice = slice(None)
    """The transformer's output dimensions that depend on `columns`."""

    def transform_values(self, values: Floats) -> Floats:
        """Map rows × `columns` to rows × `axes`."""
        parts = []
        for block in split_row_blocks(len(values), len(self.fill_values)):
            full_rows = np.tile(self.fill_values, (len(values[block]), 1))
            full_rows[:, self.columns] = values[block]
            parts.append(self.transformer.transform(full_rows).points[:, self.axes])
        return np.concatenate(parts)


def detect_background_noise(
    values: Floats,
    weights: Floats,
    extreme: Bools,
    transformer: FeatureTransformer,
    expects_noise: bool = False,
) -> Bools:
    """Flag the sample's distinct rows that are background noise; all False if there is none.

    Unless `expects_noise` is set, only noise that is uniform over the columns' ranges counts, as
    anything else may be a wide cluster.
    """
    no_noise = np.zeros(len(values), bool)
    rng = np.random.default_rng(0)  # the result must not depend on the user's seed
    affordable = math.sqrt(MAX_OPERATIONS / values.shape[1])
    row_count = int(np.clip(affordable, MAX_TESTED_ROWS // 10, MAX_TESTED_ROWS))
    tested, tested_weights = draw_priority_sample(weights, row_count, rng)
    rows = values[tested]

    # Restrict the test to the continuous columns.
    step_counts = (np.diff(np.sort(rows, axis=0), axis=0) > 0).sum(axis=0)
    columns = np.flatnonzero(step_counts >= MIN_DISTINCT_STEPS)
    if len(columns) < min(2, values.shape[1]) or len(rows) < 4 * NEIGHBOURS:
        return no_noise
    unprojected = replace(transformer, projection=None, origin=None, rescaling=None)
    subspace = _ContinuousSubspace(unprojected, columns, np.nan_to_num(np.fmax.reduce(rows)))
    rows = rows[:, columns]
    points = subspace.transform_values(rows)
    if not (axes := np.ptp(points, axis=0) > 0).any():
        return no_noise
    subspace = subspace._replace(axes=axes)

    # Test whether the sparse rows enclose the others and are uniform.
    index = _NeighbourIndex.from_weights(points[:, axes], tested_weights)
    observed = index.measure_distances(index.points)
    sparse = _find_sparse_rows(observed.sparsity, index.counts) & ~extreme[tested]
    if sparse.sum() < MIN_SPARSE_ROWS:
        return no_noise
    low, high = np.fmin.reduce(rows[sparse]), np.fmax.reduce(rows[sparse])
    if np.mean((rows[~sparse] < low) | (rows[~sparse] > high)) > 1 - MIN_ENCLOSED_SHARE:
        return no_noise
    uniform = _draw_uniform_rows(rows, low, high, min(MAX_REFERENCE_POINTS, row_count), rng)
    reference = index.measure_distances(subspace.transform_values(uniform))
    if not _is_uniform(observed, reference):
        if not expects_noise:
            return no_noise
        # Non-uniform noise is modelled by its own rows, permuted in each column.
        repeated = np.resize(index.points[sparse], reference.points.shape)
        candidates = reference, index.measure_distances(rng.permuted(repeated, axis=0))
        reference = max(candidates, key=lambda one: _flag_noise(observed, index.counts, one).sum())

    # Classify all rows.
    if len(rows) < len(values):
        points = subspace.transform_values(values[:, columns])
        if axes.sum() <= MAX_KD_TREE_DIMENSIONS:  # more rows sharpen the border, and are cheap here
            index = _NeighbourIndex.from_weights(points, weights)
        observed = index.measure_distances(points)
        reference = index.measure_distances(reference.points)
    noise = _flag_noise(observed, weights, reference)
    if len(index.points) < len(values) and noise.sum() > NEIGHBOURS:
        clustered = _find_dense_rows(observed.points[noise], weights[noise], reference.points, rng)
        noise[noise] = ~clustered
    return noise


def _find_sparse_rows(sparsity: Floats, weights: Floats) -> Bools:
    """Flag the rows above Otsu's threshold (1979) on the logarithm of `sparsity`."""
    order = np.flatnonzero(sparsity > 0)
    if len(order) < 2:
        return sparsity > 0
    order = order[np.argsort(sparsity[order], kind="stable")]
    logs, shares = np.log(sparsity[order]), weights[order] / weights[order].sum()
    share_below = np.cumsum(shares)[:-1]
    deviation_below = np.cumsum(shares * (logs - shares @ logs))[:-1]
    between_variance = divide_or_default(deviation_below**2, share_below * (1 - share_below))
    return sparsity > sparsity[order[between_variance.argmax()]]


def _draw_uniform_rows(
    rows: Floats, low: Floats, high: Floats, count: int, rng: np.random.Generator
) -> Floats:
    """Draw rows between `low` and `high`, with the missing values and integer columns of `rows`."""
    fractions = rng.random((count, len(low)))
    uniform = low * (1 - fractions) + high * fractions
    is_integer = ~(np.abs(rows - np.rint(rows)) > 0).any(axis=0)
    uniform[:, is_integer] = np.rint(uniform[:, is_integer])
    uniform[np.isnan(rows[rng.integers(len(rows), size=count)])] = np.nan
    return uniform


def _is_uniform(observed: _KnnDistances, reference: _KnnDistances) -> bool:
    """Test whether the rows in the sparser half of the space are distributed like `reference`."""
    # Only the nearest-neighbour distance distinguishes a tiny cluster from noise.
    for actual, expected in (
        (observed.nearest_distance, reference.nearest_distance),
        (observed.sparsity, reference.sparsity),
    ):
        median, quartile = np.quantile(expected, [0.5, 0.75])
        in_half, in_quarter = np.count_nonzero(actual > median), np.count_nonzero(actual > quartile)
        if in_half < MIN_SPARSE_ROWS or in_quarter < MIN_QUARTILE_RATIO * (in_half - in_quarter):
            return False
    rows, uniform = observed.points[actual > median], reference.points[expected >= median]

    def compute_cell_shares(points: Floats) -> Floats:
        cells = find_nearest(points, uniform[:CELL_COUNT]).index[:, 0]
        return sum_by_group(cells, np.full(len(points), 1 / len(points)), CELL_COUNT)

    total_variation = np.abs(compute_cell_shares(rows) - compute_cell_shares(uniform)).sum() / 2
    sampling_error = 1.5 * math.sqrt(1 / len(rows) + 1 / len(uniform))
    return bool(total_variation <= MAX_TOTAL_VARIATION + sampling_error)


def _flag_noise(observed: _KnnDistances, weights: Floats, reference: _KnnDistances) -> Bools:
    """Flag the rows above the sparsity from which noise outweighs the clusters.

    All False unless the remaining rows are `MIN_DENSITY_RATIO` times as dense as the noise.
    """
    order = np.argsort(observed.sparsity, kind="stable")
    sparsity = observed.sparsity[order]
    row_cdf = np.cumsum(weights[order]) / weights.sum()
    volume_cdf = np.searchsorted(np.sort(reference.sparsity), sparsity) / len(reference.sparsity)
    # Clusters may extend into the sparser half of the space, which can only raise an estimate.
    noise_share = min(
        weights[order][volume_cdf > 1 - tail].sum() / weights.sum() / tail for tail in (0.5, 0.25)
    )
    gain = row_cdf - 2 * noise_share * volume_cdf
    # Among the nearly optimal thresholds, the one at the largest relative jump is the most robust.
    jumps = divide_or_default(np.diff(sparsity, append=0), sparsity)
    nearly_optimal = gain >= gain.max() - THRESHOLD_TOLERANCE_ROWS / len(gain)
    last = np.where(nearly_optimal, jumps, -np.inf).argmax()
    min_share = max(MIN_DENSITY_RATIO * noise_share * volume_cdf[last], 1 / MIN_DENSITY_RATIO)
    return (row_cdf[last] >= min_share) & (observed.sparsity > sparsity[last])


def _find_dense_rows(
    points: Floats, weights: Floats, reference_points: Floats, rng: np.random.Generator
) -> Bools:
    """Flag the noise rows that form clusters too small to show among the tested rows."""
    drawn, drawn_weights = draw_priority_sample(weights, MAX_TESTED_ROWS, rng)
    index = _NeighbourIndex.from_weights(points[drawn], drawn_weights)
    min_noise_sparsity = index.measure_distances(reference_points).sparsity.min()
    return index.measure_distances(points).sparsity < 0.75 * min_noise_sparsity
