"""cluster, predict and evaluate, as a scheduler would run them."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics

from ensemble_lib.cli.main import main
from ensemble_lib.commands.assignment_pass import write_parquet_rows
from ensemble_lib.io.model_files import deserialize_feature_model

pytestmark = pytest.mark.slow

FAST_OPTIONS = ("--method", "tsec", "--n-members", 8)
CENTRES = {"a": (0, 0), "b": (10, 0), "c": (0, 10), "d": (12, 12)}
RESULT_COLUMNS = ["cluster", "belief", "core", "fringe"]


def make_blobs(seed=0, **sizes):
    rng = np.random.default_rng(seed)
    kinds = np.repeat(list(sizes), list(sizes.values()))
    x, y = (np.array([CENTRES[kind] for kind in kinds]) + rng.normal(size=(len(kinds), 2))).T
    return pd.DataFrame({"id": range(len(x)), "x": x.astype("float32"), "y": y, "Cluster": kinds})


def write_parquet(rows, path):
    rows.to_parquet(path)
    return path


def read_assignments(output):
    return pd.read_parquet(output / "assignments").sort_values("id", ignore_index=True)


def read_record(output):
    return json.loads((output / "run.json").read_text())


def read_file_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    rows = make_blobs(a=60, b=40, c=30)
    rows.loc[0, "x"] = rows.loc[1, ["x", "y"]] = np.nan
    return write_parquet(rows, tmp_path_factory.mktemp("input") / "rows.parquet")


@pytest.fixture(scope="module")
def fitted(engine, source, tmp_path_factory):
    """The first nightly output, in a directory whose name Spark could parse as a glob."""
    output = tmp_path_factory.mktemp("fitted") / "out [1]"
    arguments = [
        "cluster",
        source,
        output,
        "-k",
        3,
        *FAST_OPTIONS,
        "--previous",
        output,
        "--run-id",
        "one",
        "--engine",
        engine.name,
    ]
    assert main([str(argument) for argument in arguments]) == 0
    return output


@pytest.fixture
def output_copy(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "out")


@pytest.mark.smoke
def test_cluster_writes_every_row_with_its_columns_unchanged(source, fitted):
    rows, written, run = pd.read_parquet(source), read_assignments(fitted), read_record(fitted)
    assert list(written) == ["id", "x", "y", "input_Cluster", *RESULT_COLUMNS]
    pd.testing.assert_frame_equal(written.iloc[:, :4].set_axis(rows.columns, axis=1), rows)
    assert written.cluster[2:].tolist() == [0] * 58 + [1] * 40 + [2] * 30
    assert pd.isna(written.cluster[1])
    assert run["renamed_columns"] == {"Cluster": "input_Cluster"}
    assert [run["rows"][key] for key in ("total", "unassigned", "incomplete")] == [130, 1, 2]
    assert run["rows"]["core"] == written.core.sum()
    assert [entry["rows"] for entry in run["clusters"]] == written.groupby(
        "cluster"
    ).size().tolist()
    assert {path.name for path in fitted.iterdir()} == {*run["files"], "_SUCCESS"}
    assert run["files"] == ["assignments", "model", "report.html", "rules.sql", "run.json"]
    assert list(fitted.parent.iterdir()) == [fitted]


@pytest.mark.smoke
def test_predict_gives_training_rows_what_cluster_gave(run_command, source, fitted, tmp_path):
    subset = pd.read_parquet(source).iloc[::-2, ::-1].rename(columns={"x": "X"})
    subset = write_parquet(subset.reset_index(drop=True), tmp_path / "some.parquet")
    result = run_command("predict", fitted, subset, tmp_path / "out", "--keep", "ID", "--json")
    expected = read_assignments(fitted)[["id", *RESULT_COLUMNS]][1::2].reset_index(drop=True)
    pd.testing.assert_frame_equal(read_assignments(tmp_path / "out"), expected)
    assert json.loads(result.out) == read_record(tmp_path / "out")
    assert json.loads(result.out)["drift"]["score"] < 0.05


@pytest.mark.smoke
def test_evaluate_agrees_with_scikit_learn(run_command, fitted):
    scores = json.loads(run_command("evaluate", fitted, "--truth", "cluster", "--json").out)
    rows = read_assignments(fitted).dropna(subset="cluster")
    model = deserialize_feature_model(
        {file.name: file.read_bytes() for file in (fitted / "model").iterdir()}
    )
    points = model.transformer.transform(rows[["x", "y"]].to_numpy(float)).points
    assert (scores["rows"], scores["core"]["rows"]) == (129, rows.core.sum())
    assert scores["ari"] == pytest.approx(
        metrics.adjusted_rand_score(rows.input_Cluster, rows.cluster)
    )
    assert scores["dbi"] == pytest.approx(metrics.davies_bouldin_score(points, rows.cluster))
    assert scores["core"]["dbi"] == pytest.approx(
        metrics.davies_bouldin_score(points[rows.core], rows.cluster[rows.core])
    )
    assert (scores["core"]["accuracy"], scores["core_share"]) == (1, rows.core.sum() / 130)


@pytest.mark.smoke
def test_a_refit_inherits_and_keeps_the_numbers(run_command, output_copy, tmp_path):
    rows = make_blobs(seed=1, a=30, c=60, d=45).assign(added=lambda rows: rows.x**2)
    night = write_parquet(rows, tmp_path / "night.parquet")
    refit = "cluster", night, output_copy, "--previous", output_copy, "--overwrite"
    assert run_command(*refit).code == 3  # the default drift gate
    result = run_command(*refit, "--max-drift", 1)
    assert result.code == 0, result.err
    run = read_record(output_copy)
    numbers = (
        read_assignments(output_copy).groupby("input_Cluster").cluster.unique().map(list).to_dict()
    )
    assert numbers == {"a": [0], "c": [2], "d": [3]}
    assert [run["lineage"][key] for key in ("kept", "born", "gone")] == [[0, 2], [3], [1]]
    assert run["lineage"]["changed_share"] == pytest.approx(45 / 135)
    assert (run["settings"]["method"], run["features"]["used"]) == ("tsec", ["x", "y"])
    assert (run["next_cluster"], run["run_id"]) == (4, None)
    assert "3 born; 1 gone" in result.out
    late_retry = run_command("cluster", night, output_copy, "--overwrite", "--run-id", "one")
    assert (late_retry.code, read_record(output_copy)) == (0, run)


def test_rows_that_go_missing_while_staged_fail_the_job(
    run_command, source, fitted, tmp_path, monkeypatch
):
    def write_truncated_rows(*arguments):
        written = write_parquet_rows(*arguments)
        return written.map(["cluster"], lambda b: [b[:7]], pa.schema({"cluster": pa.int32()}))

    monkeypatch.setattr(
        "ensemble_lib.commands.assignment_pass.write_parquet_rows", write_truncated_rows
    )
    outcome = run_command("predict", fitted, source, tmp_path / "out")
    assert outcome.code == 1 and "assigned 130 rows, but the staged output holds 7" in outcome.err
    assert not (tmp_path / "out").exists()


def test_a_refit_fails_if_another_run_was_published_concurrently(
    run_command, source, output_copy, monkeypatch
):
    def publish_competing_run(run, fit):
        (output_copy / "run.json").write_text(
            json.dumps(read_record(output_copy) | {"run_id": "faster"})
        )
        return ""

    monkeypatch.setattr("ensemble_lib.reporting.report.page.render_report", publish_competing_run)
    result = run_command(
        "cluster", source, output_copy, "--previous", output_copy, "--overwrite", "-k", 1
    )
    assert (result.code, "meanwhile" in result.err, read_record(output_copy)["run_id"]) == (
        1,
        True,
        "faster",
    )


def test_a_gate_keeps_the_previous_output_until_the_next_success(
    run_command, source, fitted, output_copy
):
    rescaled = pd.read_parquet(source).assign(y=lambda rows: rows.y * 1000)
    rescaled, before = (
        write_parquet(rescaled, output_copy.parent / "mm.parquet"),
        read_file_tree(output_copy),
    )
    failure, options = output_copy.parent / "out.failed.json", ("--overwrite", "--max-drift", 0.3)
    result = run_command("predict", fitted, rescaled, output_copy, *options)
    failure_record = json.loads(failure.read_text())
    assert (result.code, failure_record["exit_code"], result.out) == (3, 3, "")
    assert failure_record["reason"] == result.err.splitlines()[-1]
    assert read_file_tree(output_copy) == before
    output_copy.chmod(0o700)
    assert run_command("predict", fitted, source, output_copy, *options).code == 0
    assert output_copy.stat().st_mode & 0o777 == 0o700
    assert {path.name for path in output_copy.parent.iterdir()} == {"out", "mm.parquet"}
    assert not (output_copy / "model").exists()


def test_a_published_run_id_changes_nothing(run_command, source, output_copy):
    (output_copy.parent / "out.failed.json").write_text('{"run_id": "two"}')
    before = read_file_tree(output_copy.parent)
    result = run_command("cluster", source, output_copy, "--run-id", "one", "--overwrite")
    assert (result.code, read_file_tree(output_copy.parent)) == (0, before)
    assert "130 rows in 3 clusters" in result.out


def test_an_output_moved_by_a_killed_publish_is_restored(run_command, source, output_copy):
    before = read_file_tree(output_copy.parent)
    attempt = output_copy.parent / ".out.attempt-00000000-1-00000000"
    (attempt / "new").mkdir(parents=True)
    (attempt / "publishing").touch()
    output_copy.rename(attempt / "old")
    assert "--overwrite" in run_command("cluster", source, output_copy).err
    assert read_file_tree(output_copy.parent) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cluster {source} {out}", "add --overwrite"),
        ("cluster {out}/assignments {out} --overwrite", "the input"),
        ("cluster {parent} {parent}/new", "the input"),
        ("cluster {parent}/* {parent}/new", "the input"),
        ("cluster {parent}/link/assignments {out} --overwrite", "the input"),
        ("cluster {source} {out}/new --previous {out}", "the previous output"),
        ("cluster {source} {parent}/a/b --previous {parent}/none", "does not exist"),
        ("cluster {source} {parent}/a/b --keep idd", "did you mean 'id'"),
        ("cluster {source} {parent}/new --partition day=1", "--output-table"),
        ("cluster {source} table:db.name", "OUTPUT is a directory"),
        ("predict {out} {source} {out} --overwrite", "the fitted output"),
        ("predict {out}/assignments {source} {parent}/new", "holds no model"),
        ("predict {out} {parent}/narrow.parquet {parent}/new", "no column 'y'"),
        ("evaluate {out} --truth kind", "no column 'kind'"),
        ("evaluate {parent}", "no run.json"),
    ],
)
def test_a_usage_error_is_one_line_and_writes_nothing(
    run_command, source, output_copy, line, message
):
    parent = output_copy.parent
    (parent / "link").symlink_to(output_copy)
    write_parquet(make_blobs(a=3).drop(columns="y"), parent / "narrow.parquet")
    before = read_file_tree(parent)
    result = run_command(
        *(word.format(source=source, out=output_copy, parent=parent) for word in line.split())
    )
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert read_file_tree(parent) == before


def test_an_invalid_value_in_an_executor_gives_a_one_line_error(run_command, fitted, tmp_path):
    words = write_parquet(make_blobs(a=3).assign(y=["1", "tall", "2"]), tmp_path / "words.parquet")
    options = "--run-id", "two", "--read-option", "password=hunter2"
    result = run_command("predict", fitted, words, tmp_path / "out", *options)
    assert (result.code, result.err.count("\n"), "'tall'" in result.err) == (2, 1, True)
    assert {path.name for path in tmp_path.iterdir()} == {"words.parquet", "out.failed.json"}
    assert "hunter2" not in result.err + (tmp_path / "out.failed.json").read_text()


def test_csv_keeps_the_order_and_no_secret_is_written(run_command, source, fitted, tmp_path):
    output = tmp_path / "out"
    options = "--output-format", "csv", "--read-option", "password=hunter2"
    result = run_command("predict", fitted, source, output, *options)
    (file,) = output.glob("assignments/*.csv")
    assert pd.read_csv(file).id.tolist() == list(range(130))
    assert read_record(output)["settings"]["read_option"] == {"password": "***"}
    assert not any(b"hunter2" in content for content in read_file_tree(output).values() if content)
    assert "hunter2" not in result.out + result.err


def test_a_prediction_gets_no_dbi_from_another_model(run_command, fitted, output_copy):
    checksum = json.loads((fitted / "model" / "model.json").read_text())["sha256"]
    for used, has_dbi in ((checksum, True), ("another", False)):
        as_predicted = read_record(output_copy) | {"fitted": str(fitted), "model_sha256": used}
        (output_copy / "run.json").write_text(json.dumps(as_predicted))
        scores = json.loads(run_command("evaluate", output_copy, "--json").out)
        assert (scores["rows"], scores["dbi"] is not None) == (129, has_dbi)


def test_vectors_written_as_csv_text_are_scored(run_command, tmp_path):
    rows = pd.DataFrame({"vector": [[0.0, 1.0], [5.0, 2.0]] * 3, "kind": ["a", "b"] * 3})
    source, output = write_parquet(rows, tmp_path / "rows.parquet"), tmp_path / "out"
    run_command("cluster", source, output, "-k", 2, "--output-format", "csv", "--exclude", "kind")
    scores = json.loads(run_command("evaluate", output, "--truth", "kind", "--json").out)
    assert (scores["ari"], scores["dbi"]) == (1, 0)


def test_the_demo_scores_itself_and_needs_no_output(run_command, tmp_path, monkeypatch):
    monkeypatch.setattr("ensemble_lib.cli.commands.DEFAULT_OUTPUT", str(tmp_path / "demo"))
    result = run_command("demo")
    written = pd.read_parquet(tmp_path / "demo" / "assignments")
    ari = metrics.adjusted_rand_score(written["shape"], written.cluster)
    assert ari > 0.95
    assert f"(ARI): {ari:.2f}" in result.out


def test_the_demo_runs_the_recipe_of_its_file(run_command, tmp_path):
    (config := tmp_path / "own.toml").write_text("k = 4\nunits = 100\n[recipe]")
    run = json.loads(run_command("demo", tmp_path / "out", "--config", config, "--json").out)
    assert (run["recipe"], {entry["name"] for entry in run["members"]}) == ({}, {"kmeans"})
