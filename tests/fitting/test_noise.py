"""Background noise, `noise` and `min_cluster_size`."""

import numpy as np
import pyarrow as pa
import pytest
from fit_helpers import assign_points, build_table, fit_points, fit_table, make_blob_points
from sklearn.cluster import HDBSCAN
from sklearn.datasets import make_blobs, make_moons
from sklearn.metrics import adjusted_rand_score

import ensemble_lib as el
from ensemble_lib import EnsembleClustering, Members, Recipe
from ensemble_lib.commands.assignment_counts import AssignmentCounts
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.serialization import deserialize_value, serialize_value
from ensemble_lib.fitting import background

pytestmark = pytest.mark.slow

QUICK = Recipe([Members("kmeans", 8, "k")])


def add_noise(points, truth, count):
    low, high = points.min(axis=0), points.max(axis=0)
    margin, shape = (high - low) / 10, (count, points.shape[1])
    noise = np.random.default_rng(count).uniform(low - margin, high + margin, shape)
    return np.vstack([points, noise]), np.append(truth, [-1] * count)


def make_noisy_blobs(n=600, width=8, count=120):
    return add_noise(*make_blobs(n, width, centers=5, center_box=(-8, 8), random_state=3), count)


def predict_clusters(model, points):
    return assign_points(model, points)["cluster"].fillna(-1).to_numpy(int)


def measure_background_share(points, **settings):
    return fit_points(points, k=1, **settings).record["sample"]["background"]


@pytest.mark.parametrize("method", ["auto", "bcesf", "twce", "tsec"])
def test_noise_forms_no_cluster_and_is_never_core(method):
    (points, truth), progress = make_noisy_blobs(300, count=60), Progress()
    actual = assign_points(fit_points(points, k=5, method=method, progress=progress).model, points)
    assert adjusted_rand_score(truth[truth >= 0], actual["cluster"][truth >= 0]) > 0.98
    assert actual["cluster"].notna().all() and not actual["noise"].any()
    assert not actual["core"][truth < 0].any() and actual["core"][truth >= 0].mean() > 0.9
    assert any("background noise" in warning for warning in progress.warnings)


@pytest.mark.parametrize("units", ["auto", 100])
def test_noise_gets_no_cluster_in_new_rows_too(units):
    points, truth = make_noisy_blobs(1200, count=300)
    model = fit_points(points[::2], k=5, noise=True, units=units, recipe=QUICK).model
    assert adjusted_rand_score(truth[1::2], predict_clusters(model, points[1::2])) > 0.98


def test_around_moons_it_is_as_good_as_the_best_hdbscan():
    points, truth = add_noise(*make_moons(800, noise=0.06, random_state=7), 200)
    peers = (HDBSCAN(size, copy=True).fit_predict(points) for size in (5, 10, 20, 40))
    actual = EnsembleClustering(2, noise=True).fit_predict(points)
    assert adjusted_rand_score(truth, actual) >= max(adjusted_rand_score(truth, p) for p in peers)


def test_noise_is_counted_among_the_unassigned_rows():
    points, _ = make_noisy_blobs()
    fitted = fit_points(points, k=5, noise=True, recipe=QUICK)
    rows = build_table(np.vstack([points, np.full((3, 8), np.nan)])).to_batches()[0]
    assigned = fitted.model.assign(rows)
    counts = AssignmentCounts.from_batch(fitted.model.numbers, assigned).to_record()["rows"]
    assert counts["noise"] == pytest.approx(120, abs=5)
    assert counts["unassigned"] == counts["noise"] + 3
    assert counts["core"] + counts["fringe"] + counts["unassigned"] == counts["total"]
    noise = assigned.filter(assigned["noise"]).to_pylist()
    assert all(
        (r["cluster"], r["belief"], r["fringe"], r["far"]) == (None, 0, [], True) for r in noise
    )
    assert fitted.model.baseline.shares.sum() == pytest.approx(1)


@pytest.mark.filterwarnings("ignore:The rows have drifted")
def test_as_much_noise_as_before_is_no_drift_and_more_is():
    points, truth = make_noisy_blobs()
    run = el.cluster(build_table(points), k=5, noise=True)
    noisier = add_noise(points[truth >= 0], truth[truth >= 0], 600)[0]
    for rows, expected in ((points, 0), (noisier, 1 / 2 - 1 / 6)):
        for next_run in (
            el.predict(run, build_table(rows)),
            el.cluster(build_table(rows), previous=run),
        ):
            assert next_run.record["drift"]["score"] == pytest.approx(expected, abs=0.02)


def test_noise_flags_are_independent_of_saving_and_batch_size():
    points, _ = make_noisy_blobs(width=2)
    model, arrays = fit_points(points, k=4, noise=True, recipe=QUICK).model, {}
    loaded = deserialize_value(serialize_value(model, arrays), arrays)
    batches = build_table(points).to_batches(7)
    whole = pa.Table.from_batches([model.assign(build_table(points).to_batches()[0])])
    assert whole["cluster"].null_count
    assert pa.Table.from_batches(map(loaded.assign, batches)).equals(whole)


def test_without_background_noise_only_outliers_are_noise():
    points, _ = make_blobs(400, 8, centers=3, random_state=0)
    model = fit_points(points, k=3, noise=True, recipe=QUICK).model
    assert np.mean(predict_clusters(model, points) < 0) < 0.01
    assert predict_clusters(model, points[:1] + 15).tolist() == [-1]


def test_the_seed_and_other_kinds_of_column_do_not_change_what_is_noise():
    points, _ = make_noisy_blobs()
    flagged = np.column_stack([points, np.arange(len(points)) % 2])
    shares = {
        measure_background_share(points),
        measure_background_share(points, seed=5),
        measure_background_share(flagged),
    }
    assert max(shares) - min(shares) < 0.005 and min(shares) == pytest.approx(1 / 6, abs=0.01)


def generate_clean_tables():
    rng = np.random.default_rng(0)
    tight = make_blob_points(900, dimensions=3, spread=0.2)[0]
    yield np.vstack([tight, rng.normal([20, 0, 0], 3, (200, 3))])
    yield np.vstack([tight, rng.uniform([12, -5, -5], [30, 5, 5], (200, 3))])
    yield np.vstack([tight, rng.normal([4, 0, 0], 6, (400, 3))])
    corners = np.repeat([[-20, -20], [-20, 20], [20, -20], [20, 20]], 3, axis=0)
    yield np.vstack([make_blob_points(600)[0], corners + rng.normal(0, 0.1, corners.shape)])
    yield rng.lognormal(size=(1500, 4))
    yield rng.random((1500, 3))


@pytest.mark.parametrize("points", list(generate_clean_tables()))
def test_wide_clusters_tiny_ones_and_tails_are_no_background(points):
    assert measure_background_share(points) == 0


def test_non_uniform_noise_is_detected_if_noise_is_expected():
    points, _ = make_blobs(600, 8, centers=4, random_state=0)
    points = np.vstack([points, np.random.default_rng(0).normal(0, 9, (150, 8))])
    assert measure_background_share(points) == 0
    assert measure_background_share(points, noise=True) == pytest.approx(0.2, abs=0.02)


def test_a_cluster_too_small_for_the_tested_rows_is_not_noise(monkeypatch):
    monkeypatch.setattr(background, "MAX_TESTED_ROWS", 500)
    points, truth = make_blobs([2000, 2000, 25], 8, random_state=1)
    points, truth = add_noise(points, truth, 400)
    actual = predict_clusters(fit_points(points, k=3, noise=True, recipe=QUICK).model, points)
    assert np.mean(actual[truth == 2] >= 0) > 0.9


def make_blobs_with_distant_groups():
    """Return three adjacent clusters and two distant groups of six rows."""
    points, truth = make_blob_points(300)
    distant = np.repeat([[40, 30], [-30, 40]], 6, axis=0) + make_blob_points(12, k=1)[0]
    return np.vstack([points, distant]), truth


@pytest.mark.parametrize("min_size", [20, 0.05])
@pytest.mark.parametrize("options", [{"k": 3}, {}, {"k": 3, "recipe": QUICK}])
def test_small_distant_groups_form_no_clusters(min_size, options):
    points, truth = make_blobs_with_distant_groups()
    actual = assign_points(
        fit_points(points, min_cluster_size=min_size, scaling="none", **options).model, points
    )
    assert adjusted_rand_score(truth, actual["cluster"][:300]) > 0.98
    assert actual["cluster"].nunique() == 3 and not actual["core"][300:].any()


@pytest.mark.parametrize("options", [{}, {"method": "twce"}, {"recipe": QUICK, "units": 200}])
def test_segments_of_unimodal_data_grow_to_the_minimum_size(options):
    points = np.random.default_rng(1).gamma(2, size=(800, 3))
    assert (
        np.bincount(predict_clusters(fit_points(points, k=5, **options).model, points)).min() < 136
    )
    sizes = np.bincount(
        predict_clusters(fit_points(points, k=5, min_cluster_size=0.17, **options).model, points)
    )
    assert len(sizes) == 5 and sizes.min() >= 136


def test_an_infeasible_minimum_size_reduces_k_with_a_warning():
    (points, _), progress = make_blob_points(300), Progress()
    model = fit_points(points, k=3, min_cluster_size=0.4, progress=progress).model
    assert np.bincount(predict_clusters(model, points)).min() >= 120
    assert any("Only 2 of the 3 clusters" in warning for warning in progress.warnings)
    with pytest.raises(InputError, match="only 300 rows"):
        fit_table(build_table(points), min_cluster_size=301)


def test_clusters_of_exactly_the_minimum_size_are_kept():
    points, truth = make_blob_points([30, 60, 90])
    assert (
        adjusted_rand_score(
            truth, predict_clusters(fit_points(points, k=3, min_cluster_size=30).model, points)
        )
        == 1
    )
