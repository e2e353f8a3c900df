import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fit_helpers import assign_points, build_table, fit_points

import ensemble_lib as el
from ensemble_lib import Members, Recipe
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.tables import MemoryTable
from ensemble_lib.fitting import pipeline
from ensemble_lib.fitting.rare.search import RareClusterSearch
from ensemble_lib.preprocessing.sampling import priority_sample
from ensemble_lib.preprocessing.sampling.priority_sample import (
    PrioritySampler,
    merge_optional_samples,
)
from ensemble_lib.preprocessing.sampling.sample_sizes import SampleSizes

RECIPE = Recipe([Members("kmeans", 3, "k")])
ROW_COUNT, RARE_COUNT = 30_000, 40
CENTRES = np.array([[0, 0, 0, 0], [12, 0, 12, 0], [0, 12, 12, 12.0]])
RARE_CENTRE = np.array([12, 12, 0, 12.0])
"""Within the range of every column."""


def make_points(seed=0, rare_count=RARE_COUNT, rare_centre=RARE_CENTRE):
    """Return three clusters, after `rare_count` rows of a fourth."""
    rng = np.random.default_rng(seed)
    centres = CENTRES[rng.integers(3, size=ROW_COUNT)]
    centres[:rare_count] = rare_centre
    return centres + rng.normal(size=centres.shape)


def read_output(directory):
    clusters = pq.read_table(directory / "assignments")["cluster"].to_numpy()
    return json.loads((directory / "run.json").read_text()), clusters


def assert_is_whole(clusters, number, count=RARE_COUNT):
    assert np.array_equal(np.flatnonzero(clusters == number), np.arange(count))


@pytest.fixture(scope="module", autouse=True)
def use_small_sample():
    """Sample one row in a hundred, so that a few dozen rows are rare."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "compute_sample_sizes", lambda _: SampleSizes(*[300] * 4))
        yield


@pytest.fixture(scope="module")
def fitted_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rare") / "output"
    el.cluster(build_table(make_points()), directory)
    return directory


@pytest.fixture(scope="module")
def search_points():
    """Return a function that searches other rows with one fit of the three common clusters."""
    fit = fit_points(make_points(rare_count=0))
    search = RareClusterSearch.from_fit(fit, FitContext())
    return lambda points: search.search_table(MemoryTable(build_table(points)), None).model


def test_rare_cluster_comes_back_whole_and_is_explained(fitted_directory):
    record, clusters = read_output(fitted_directory)
    assert_is_whole(clusters, 3)
    assert [entry.get("rare") for entry in record["clusters"]] == [None, None, None, True]
    entry = record["clusters"][3]
    assert entry["core"] >= 0.9 * RARE_COUNT and entry["recall"] > 0.8 and "low x2" in entry["name"]


def test_result_is_the_same_on_each_engine_in_any_row_order(
    fitted_directory, run_command, tmp_path
):
    rows = build_table(make_points()).append_column("id", [np.arange(ROW_COUNT)])
    (tmp_path / "input").mkdir()
    for start in range(3):
        pq.write_table(rows[start::3], tmp_path / "input" / f"{2 - start}.parquet")
    arguments = tmp_path / "input", tmp_path / "output", "--features", "x0,x1,x2,x3"
    assert run_command("cluster", *arguments).code == 0
    actual = pq.read_table(tmp_path / "output/assignments").sort_by("id")
    expected = pq.read_table(fitted_directory / "assignments")
    assert actual.select(["cluster", "belief"]).equals(expected.select(["cluster", "belief"]))


def test_estimator_finds_a_rare_cluster_and_keeps_its_weight():
    weights = np.where(np.arange(ROW_COUNT) < RARE_COUNT, 0.75, 0.25)
    estimator = el.EnsembleClustering(method=RECIPE).fit(make_points(), sample_weight=weights)
    assert_is_whole(estimator.labels_, 3)
    assert estimator.model_.baseline.shares[3] == pytest.approx(3 * RARE_COUNT / ROW_COUNT, rel=0.2)


@pytest.mark.parametrize(
    ("settings", "expected_k"),
    [({"max_k": 4}, 4), ({"k": 3}, 3), ({"max_k": 3}, 3), ({"min_cluster_size": 50}, 3)],
)
def test_settings_can_exclude_a_rare_cluster(settings, expected_k):
    assert fit_points(make_points(), recipe=RECIPE, **settings).model.k == expected_k


def test_few_sampled_rows_do_not_hide_a_rare_cluster():
    points = make_points(rare_count=350)
    fit = fit_points(points)
    assert fit.sample.added_count > 300
    assert_is_whole(assign_points(fit.model, points)["cluster"], 3, 350)


def test_rare_cluster_is_found_far_out_of_range_and_among_scattered_outliers(search_points):
    points = make_points(rare_centre=[500, 0, 12, 0])
    points[-300:] = np.random.default_rng(0).uniform(-100, 100, (300, 4))
    model = search_points(points)
    assigned = assign_points(model, points)
    assert model.k == 4
    assert_is_whole(assigned["cluster"].where(assigned["core"]), 3)


@pytest.mark.parametrize("kind", ["missing", "repeated", "adjacent", "huge"])
def test_awkward_distant_rows_form_one_cluster(search_points, kind):
    points = make_points(rare_count=100, rare_centre=[50, 60, 70, 80])
    match kind:
        case "missing":
            points[:100, 1] = np.nan
        case "repeated":
            points[:100] = [50, 60, 70, 80]
        case "adjacent":
            points[:50, 0] += 8
        case "huge":
            points[:100, 0] += np.repeat([1e4, 2e4], 50)
    assert_is_whole(assign_points(search_points(points), points)["cluster"], 3, 100)


@pytest.mark.parametrize(
    "kind", ["scattered", "sentinel", "two sentinels", "unit", "row unit", "few"]
)
def test_errors_start_no_cluster(search_points, kind):
    points, rng = make_points(rare_count=200, rare_centre=CENTRES[1]), np.random.default_rng(0)
    match kind:
        case "scattered":
            points[:200] = rng.uniform(0, 5_000, (200, 4))
        case "sentinel":
            points[:200, 1] = -999
        case "two sentinels":
            points[:200, :2] = 99
        case "unit":
            points[:200, 0] *= 100
        case "row unit":
            points[:200] *= 100
        case "few":
            points[:12] += 50
    assert search_points(points).k == 3


@pytest.mark.parametrize("afresh", [False, True])
def test_rare_cluster_keeps_its_number_in_a_refit(fitted_directory, tmp_path, afresh):
    points = make_points(seed=1)
    points[(points[:, 0] < 6) & (points[:, 1] < 6), 3] += 1  # so that the model is not just kept
    el.cluster(build_table(points), tmp_path / "output", previous=fitted_directory, afresh=afresh)
    record, clusters = read_output(tmp_path / "output")
    assert record["refit"] == ("afresh" if afresh else "adjusted")
    assert record["lineage"]["kept"] == [0, 1, 2, 3]
    assert_is_whole(clusters, 3)


def test_refit_reports_an_emptied_and_a_new_rare_cluster(fitted_directory, tmp_path):
    points = make_points(seed=1, rare_centre=[-20, 30, 6, -20])
    el.cluster(build_table(points), tmp_path / "output", previous=fitted_directory)
    record, clusters = read_output(tmp_path / "output")
    assert (record["lineage"]["gone"], record["lineage"]["born"]) == ([3], [4])
    assert_is_whole(clusters, 4)


def test_spark_ml_finds_the_same_clusters(spark, fitted_directory):
    from ensemble_lib.ml import EnsembleClustering

    frame = spark.createDataFrame(build_table(make_points()))
    model = EnsembleClustering(featuresCols=frame.columns).fit(frame)
    clusters = model.transform(frame).toArrow()["prediction"].to_numpy()
    assert np.array_equal(clusters, read_output(fitted_directory)[1])


def test_outlier_sample_is_bounded_unbiased_and_independent_of_the_batches(monkeypatch):
    monkeypatch.setattr(priority_sample, "MAX_ROWS", 500)
    sampler = PrioritySampler.create(["x"], (), seed=0, weight_unit=1)
    batch, priorities = pa.record_batch({"x": np.arange(10_000.0)}), np.ones(10_000)
    priorities[:50], priorities[9_000:] = 50, 0
    whole = sampler.finish_sample(sampler.sample_batch(batch, priorities, None))
    merged = None
    for start in range(9_000, -1, -1_000):
        rows = slice(start, start + 1_000)
        merged = merge_optional_samples(
            merged, sampler.sample_batch(batch[rows], priorities[rows], None)
        )
    merged = sampler.finish_sample(merged)
    assert merged.rows.equals(whole.rows) and np.array_equal(merged.weights, whole.weights)
    assert len(whole.rows) == 500 and set(range(50)) <= set(whole.rows["x"].to_pylist())
    assert whole.weights.sum() == pytest.approx(9_000, rel=0.15)
