import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from ensemble_lib.core.numerics.centre_index import CentreIndex
from ensemble_lib.core.numerics.centre_resizing import merge_by_ward
from ensemble_lib.core.numerics.quantization import quantize_values
from ensemble_lib.fitting.large_k.assigner_fitting import (
    build_centroid_assigner,
    calibrate_assigner,
)


def test_index_returns_distinct_centres_nearest_first_whatever_the_batch():
    rng = np.random.default_rng(0)
    centres, points = (quantize_values(rng.normal(size=(n, 3))) for n in (2_000, 500))
    index = CentreIndex.from_centres(centres, rng)
    assert np.diff(index.cell_starts).max() < len(centres) / 5
    found = index.search(points, 3, probe_count=3)
    assert np.array_equal(found.index, cdist(points, centres).argsort(axis=1)[:, :3])
    assert np.array_equal(index.search(points[7:8], 3, probe_count=3).squared, found.squared[7:8])


@pytest.mark.parametrize("spread", [0.5, 3])
def test_calibrated_search_finds_the_nearest_centre_of_new_rows_in_many_dimensions(spread):
    rng = np.random.default_rng(0)
    centres = quantize_values(rng.normal(size=(3_000, 32)))
    sample, points = quantize_values(centres + spread * rng.normal(size=(2, *centres.shape)))
    mean_squares, counts = np.full(len(centres), 32.0 * spread**2), np.full(len(centres), 50.0)
    uncalibrated = build_centroid_assigner(centres, rng)
    assigner = calibrate_assigner(uncalibrated, mean_squares, counts, sample)
    expected = cdist(points, centres).argmin(axis=1)
    assert np.mean(uncalibrated.assign(points).assignments.cluster == expected) < 0.97
    assert np.mean(assigner.assign(points).assignments.cluster == expected) > 0.99


@pytest.mark.parametrize("count", [40, 300])
def test_sparse_ward_agrees_with_scipy_and_takes_weights_as_copies(count):
    rng = np.random.default_rng(0)
    points, copies = rng.normal(size=(900, 3)), rng.integers(1, 4, 900)
    groups = merge_by_ward(points, copies.astype(float), count, rng)
    expected = fcluster(linkage(points.repeat(copies, axis=0), "ward"), count, "maxclust")
    assert groups.max() + 1 == count
    assert adjusted_rand_score(expected, groups.repeat(copies)) > 0.97
