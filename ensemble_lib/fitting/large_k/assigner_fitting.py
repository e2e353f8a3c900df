"""Construction of a `CentroidAssigner`, and the calibration of its beliefs and of its search."""

from dataclasses import replace

import numpy as np

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.numerics.centre_index import CentreIndex
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.quantization import GRID_STEP
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.model.assignment.outlier_distance import compute_tukey_fence

PRIOR_POINTS = 2
"""The weight of the pooled variance in each cluster's own."""
CALIBRATION_ROWS = 3_000
MAX_MISS_SHARE = 0.002
"""Each of the search's two shortcuts may miss the nearest centre of this share of the rows."""
SPACING_PROBES = 2


def build_centroid_assigner(centres: Floats, rng: np.random.Generator) -> CentroidAssigner:
    """Return an uncalibrated assigner of quantised `centres`, under which no row is an outlier."""
    k, index, defaults = len(centres), CentreIndex.from_centres(centres, rng), FitSettings()
    return CentroidAssigner(
        points=centres,
        counts=np.ones(k),
        clusters=np.arange(k, dtype=np.int32)[:, None],
        supports=np.ones((k, 1, 1), np.float32),
        neighbour_counts=np.ones(k, np.int32),
        isolation=np.zeros(k),
        outlier_threshold=np.full(k, np.inf),
        region_centres=index.cell_centres,
        region_starts=index.cell_starts,
        region_units=index.cell_members,
        exact=False,
        fusion="votes",
        neighbours=1,
        fusion_weights=np.ones(1),
        ranks=np.arange(k),
        core_thresholds=np.full(k, defaults.core_belief),
        fringe_floor=defaults.fringe_floor,
        metric=None,
        classifier=None,
        variances=np.ones(k),
        probe_count=1,
        accepted_squared=np.zeros(k),
    )


def calibrate_assigner(
    assigner: CentroidAssigner, mean_squares: Floats, point_counts: Floats, points: Floats
) -> CentroidAssigner:
    """Fit the variances, the outlier thresholds and the search to a random sample of `points`.

    `mean_squares` is the mean squared distance of each cluster's `point_counts` to its centre.
    """
    points, centres = points[:CALIBRATION_ROWS], assigner.points
    nearest, squared = find_nearest(points, centres).get_nearest()
    spacings = assigner.index.search(centres, 2, SPACING_PROBES).squared[:, -1]
    spacings = np.nan_to_num(spacings, posinf=0).clip(GRID_STEP**2)

    # A centre is fitted to its own points, so new rows are farther from it than those are.
    degrees, sums = np.maximum(point_counts - 1, 0), mean_squares * point_counts
    pooled = float(np.median(spacings)) / 16
    if (has_spread := (degrees > 0) & (sums > 0)).any():
        pooled = float(np.median(sums[has_spread] / degrees[has_spread]))
    squared_radii = (sums + PRIOR_POINTS * pooled) / (degrees + PRIOR_POINTS)
    squared_radii = np.maximum(squared_radii * (1 + 1 / point_counts.clip(1)), GRID_STEP**2)
    fence = max(compute_tukey_fence(np.sqrt(squared / squared_radii[nearest])), 1.5)
    assigner = replace(
        assigner,
        variances=squared_radii / centres.shape[1],
        outlier_threshold=fence * np.sqrt(squared_radii),
    )
    return _calibrate_search(assigner, points, squared, spacings)


def _calibrate_search(
    assigner: CentroidAssigner, points: Floats, exact_squared: Floats, spacings: Floats
) -> CentroidAssigner:
    """Return `assigner` with the cheapest search that keeps to `MAX_MISS_SHARE` on `points`.

    `spacings` is each centre's squared distance to the next. Within a quarter of it, a row can
    have no nearer centre; the calibration extends that bound as far as the `points` allow.
    """
    index, max_misses = assigner.index, int(MAX_MISS_SHARE * len(points))
    found, squared = index.search(points, 1).get_nearest()
    ratios, is_missed = squared / spacings[found], squared > exact_squared
    # A row beyond most others gets the wide search even if none of `points` needed it.
    limits = [np.quantile(ratios, 0.95), *np.sort(ratios[is_missed])[max_misses:][:1]]
    max_ratio = max(float(min(limits)), 1 / 4)
    pending, probe_count = np.flatnonzero(is_missed & (ratios > max_ratio)), 1
    while probe_count < index.exhaustive_probe_count and (
        probe_count == 1 or len(pending) > max_misses
    ):
        probe_count *= 2
        squared = index.search(points[pending], 1, probe_count).squared[:, 0]
        pending = pending[squared > exact_squared[pending]]
    return replace(assigner, probe_count=probe_count, accepted_squared=max_ratio * spacings)
