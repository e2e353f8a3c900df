import json
import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fit_helpers import build_table, fit_table
from sklearn.metrics import adjusted_rand_score

import ensemble_lib as el
from ensemble_lib.core.errors import InputError
from ensemble_lib.fitting import pipeline
from ensemble_lib.fitting.large_k import centre_search, measurement
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.preprocessing.sampling.sample_sizes import SampleSizes
from ensemble_lib.reporting.explanation import cluster_explanation
from ensemble_lib.reporting.report import level_tree, page

K, WIDTH = 300, 20
CENTRES = np.random.default_rng(0).normal(size=(K + 1, WIDTH))


def make_vectors(seed, clusters=range(K), rows_per_cluster=30):
    """Return a table of vectors around the `clusters` of `CENTRES`, and the true labels."""
    rng = np.random.default_rng(seed)
    truth = rng.permutation(np.repeat(clusters, rows_per_cluster))
    points = CENTRES[truth] + 0.25 * rng.normal(size=(len(truth), WIDTH))
    return pa.table({"v": pa.FixedSizeListArray.from_arrays(points.ravel(), WIDTH)}), truth


def read_output(directory):
    """Return the run record and the clusters of an OUTPUT."""
    clusters = pq.read_table(directory / "assignments")["cluster"].to_numpy()
    return json.loads((directory / "run.json").read_text()), clusters


@pytest.fixture(scope="module", autouse=True)
def use_small_first_sample():
    """Give the driver a few rows of each cluster, as a large table does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "SIZES_FOR_PARTS", SampleSizes(*[1_000] * 4))
        yield


@pytest.fixture(scope="module")
def fitted_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large_k") / "output"
    el.cluster(make_vectors(1)[0], k=K, levels="3,20", output=directory)
    return directory


def test_fit_rejoins_the_clusters_that_the_parts_cut(fitted_directory):
    record, clusters = read_output(fitted_directory)
    assert adjusted_rand_score(make_vectors(1)[1], clusters) > 0.995
    assert record["k"] == K and record["parts"]["count"] == 3
    assert record["verdict"]["word"] == "clear" and record["rows"]["far"] == 0
    assert np.median([entry["stability"] for entry in record["clusters"]]) == 1


def test_evaluate_scores_as_many_classes_as_clusters(fitted_directory, tmp_path):
    rows, truth = make_vectors(2, rows_per_cluster=3)
    truth[:90] = truth[90:180]
    rows = rows.append_column("truth", [truth])
    run = el.predict(fitted_directory, rows, tmp_path / "output", extra_columns=["runner_up"])
    assigned = pq.read_table(tmp_path / "output/assignments").to_pandas()
    scores = el.evaluate(run, truth="truth")
    assert scores["ari"] == pytest.approx(adjusted_rand_score(truth, assigned["cluster"]))
    assert scores["accuracy"] == pytest.approx(0.9, abs=0.01)
    assert (assigned["runner_up"] != assigned["cluster"]).all()


def test_refit_frees_the_centres_of_small_clusters_that_emptied(tmp_path):
    def build_rows(shift):
        centres = CENTRES[:K] + shift * CENTRES[1:] * (np.arange(K) < 30)[:, None]
        noise = np.random.default_rng(shift).normal(0, 0.1, (5 * K, WIDTH))
        values = (centres.repeat(5, axis=0) + noise).ravel()
        return pa.table({"v": pa.FixedSizeListArray.from_arrays(values, WIDTH)})

    previous = el.cluster(build_rows(0), k=K)
    el.cluster(build_rows(1), tmp_path / "output", previous=previous, max_drift=1)
    record, clusters = read_output(tmp_path / "output")
    assert record["refit"] == "adjusted"
    assert adjusted_rand_score(np.arange(K).repeat(5), clusters) > 0.99


def test_levels_are_nested(fitted_directory):
    rows = pq.read_table(fitted_directory / "assignments").to_pandas()
    assert (rows["level_1"].nunique(), rows["level_2"].nunique()) == (3, 20)
    assert rows.groupby("level_2")["level_1"].nunique().max() == 1


def test_result_is_the_same_on_each_engine_in_any_row_order(
    fitted_directory, run_command, tmp_path
):
    rows = make_vectors(1)[0].append_column("id", [np.arange(30 * K)])
    (tmp_path / "input").mkdir()
    for start in range(3):
        pq.write_table(rows[start::3], tmp_path / "input" / f"{2 - start}.parquet")
    arguments = tmp_path / "input", tmp_path / "output", "-k", K, "--features", "v"
    assert run_command("cluster", *arguments).code == 0
    actual = pq.read_table(tmp_path / "output/assignments").sort_by("id")
    expected = pq.read_table(fitted_directory / "assignments")
    for name in ("cluster", "belief", "core"):
        assert actual[name].equals(expected[name])


def test_predict_assigns_new_rows_without_drift_and_flags_outliers(fitted_directory, tmp_path):
    rows, truth = make_vectors(2, rows_per_cluster=3)
    others = pa.array([[9.0] * WIDTH, None], rows["v"].type)
    rows = pa.table({"v": pa.chunked_array([*rows["v"].chunks, others])})
    el.predict(fitted_directory, rows, output=tmp_path / "output")
    record, clusters = read_output(tmp_path / "output")
    assert adjusted_rand_score(truth, clusters[:-2]) > 0.99
    assert record["drift"]["score"] < 0.05
    assert (record["rows"]["far"], record["rows"]["unassigned"]) == (1, 1)


def test_refit_keeps_the_model_on_new_rows_of_the_same_clusters(fitted_directory, tmp_path):
    el.cluster(make_vectors(2)[0], previous=fitted_directory, output=tmp_path / "output")
    record, _ = read_output(tmp_path / "output")
    assert (record["refit"], record["k"]) == ("kept", K)


@pytest.mark.parametrize("afresh", [False, True])
def test_refit_replaces_a_vanished_cluster_and_keeps_the_other_numbers(
    fitted_directory, tmp_path, afresh
):
    numbers = dict(zip(make_vectors(1)[1], read_output(fitted_directory)[1].tolist(), strict=True))
    rows, truth = make_vectors(3, range(1, K + 1))
    options = {"afresh": afresh, "rename": {numbers[5]: "Five"}, "output": tmp_path / "output"}
    el.cluster(rows, previous=fitted_directory, **options)
    record, clusters = read_output(tmp_path / "output")
    assert record["refit"] == ("afresh" if afresh else "adjusted")
    assert (record["lineage"]["born"], record["lineage"]["gone"]) == ([K], [numbers[0]])
    assert np.mean(clusters == [numbers.get(label, K) for label in truth]) > 0.995
    assert {entry["cluster"]: entry["name"] for entry in record["clusters"]}[numbers[5]] == "Five"


def test_thinned_passes_keep_the_weight_of_a_heavy_row(monkeypatch):
    for module in (centre_search, measurement):
        monkeypatch.setattr(module, "ROWS_PER_CLUSTER", 10)
    rows, _ = make_vectors(1)
    weights = np.r_[np.full(4, 2_250.5), np.ones(len(rows) - 4)]
    model = el.EnsembleClustering(n_clusters=K, row_weight="w").fit(
        rows.append_column("w", [weights])
    )
    shares = np.bincount(model.labels_, weights, K) / weights.sum()
    assert np.abs(model.model_.baseline.shares - shares)[model.labels_[:4]].max() < 0.01


def test_estimator_has_every_centre_and_survives_pickling():
    rows, _ = make_vectors(1)
    estimator = el.EnsembleClustering(n_clusters=K).fit(rows)
    assert isinstance(estimator.model_.assigner, CentroidAssigner)
    assert np.array_equal(estimator.predict(estimator.cluster_centers_), np.arange(K))
    restored = pickle.loads(pickle.dumps(estimator))
    support = restored.support(rows[:50])
    assert np.array_equal(support.argmax(axis=1), estimator.labels_[:50])
    assert np.allclose(support.max(axis=1), estimator.belief_[:50])


def test_spark_ml_fits_the_same_clusters(spark, fitted_directory):
    from ensemble_lib.ml import EnsembleClustering

    frame = spark.createDataFrame(make_vectors(1)[0].cast(pa.schema({"v": pa.list_(pa.float64())})))
    model = EnsembleClustering(k=K, featuresCol="v").fit(frame)
    clusters = model.transform(frame).toArrow()["prediction"].to_numpy()
    assert np.array_equal(clusters, read_output(fitted_directory)[1])


def test_explanations_and_report_cover_only_the_largest_clusters(monkeypatch, tmp_path):
    monkeypatch.setattr(cluster_explanation, "MAX_ENSEMBLE_K", 5)
    for module in (page, level_tree):
        monkeypatch.setattr(module, "MAX_LISTED_CLUSTERS", 100)
    rng = np.random.default_rng(0)
    grid = np.stack(np.meshgrid(np.arange(20), np.arange(15)), axis=-1).reshape(K, 2)
    points = grid.repeat(20, axis=0) + rng.normal(0, 0.03, (20 * K, 2))
    el.cluster(build_table(points), k=K, levels="4", output=tmp_path / "output")
    record, _ = read_output(tmp_path / "output")
    reasons = Counter(entry.get("no_rule") for entry in record["clusters"])
    assert reasons == {None: 5, "not among the 5 largest clusters": K - 5}
    assert min(entry["precision"] for entry in record["clusters"][:5]) > 0.9
    assert record["rules"]["else"] is None and record["rules"]["agreement"] < 0.05
    html = (tmp_path / "output/report.html").read_text()
    assert "The table has the 100 largest clusters" in html
    assert sum(f"cluster {number}<" in html for number in range(K)) < 150


def test_fewer_distinct_rows_than_k_each_get_a_cluster():
    points = np.random.default_rng(0).normal(size=(40, 3)).repeat(3, axis=0)
    with pytest.warns(UserWarning, match="only 40 distinct rows"):
        labels = el.EnsembleClustering(n_clusters=5_000).fit_predict(points)
    assert adjusted_rand_score(np.arange(40).repeat(3), labels) == 1


@pytest.mark.parametrize(
    "settings", [{"noise": True}, {"max_cluster_size": 0.1}, {"method": "twce"}, {"levels": "auto"}]
)
def test_settings_of_the_ensemble_are_refused_before_the_rows_are_read(settings):
    flag = next(iter(settings)).replace("_", "-")
    with pytest.raises(InputError, match=f"with --{flag}.* at most 2,000"):
        fit_table(pa.table({}), k=2_001, **settings)


def test_merge_is_refused(fitted_directory):
    with pytest.raises(InputError, match="fitted in parts"):
        el.cluster(make_vectors(1)[0], previous=fitted_directory, merge=[[0, 1]])
