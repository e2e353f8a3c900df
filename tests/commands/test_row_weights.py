"""`row_weight`: a row of weight w counts as w rows, in every interface."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from local_runs import QUICK_RECIPE

import ensemble_lib as el
from ensemble_lib.cli.main import main
from ensemble_lib.core import tables
from ensemble_lib.core.numerics import distances
from ensemble_lib.preprocessing.sampling import sample_sizes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CENTRES = np.array([[0, 0], [9, 0], [0, 9]])
QUICK = {"k": 3, "method": QUICK_RECIPE}


def make_survey(row_count=300, seed=0, group_weights=(1, 2, 5)):
    """Return three equally frequent groups, whose weights are 0 to 3 times `group_weights`."""
    rng, groups = np.random.default_rng(seed), np.arange(row_count) % 3
    points = CENTRES[groups] + rng.normal(size=(row_count, 2))
    rows = pd.DataFrame(points.round(3), columns=["x", "y"])
    rows["spend"] = np.where(rng.random(row_count) < 0.1, np.nan, rng.integers(0, 90, row_count))
    rows["plan"] = rng.choice(["free", "gold", "team"], row_count)
    rows["w"] = rng.integers(0, 4, row_count) * np.take(group_weights, groups)
    return rows


def repeat_rows(rows):
    return rows.loc[rows.index.repeat(rows["w"])].drop(columns="w")


def cluster_survey(rows, output=None, **settings):
    settings = QUICK | {"describe": ["spend", "plan"], "row_weight": "w"} | settings
    return el.cluster(rows, output, **settings)


def assert_equal_to_repeated(weighted, repeated):
    """Compare the records of a weighted run and of a run on the repeated rows."""
    total = repeated["rows"]["total"]
    for key in ("total", "core", "fringe", "unassigned", "far", "incomplete"):
        assert weighted["weights"][key] == repeated["rows"][key], key
    assert weighted["belief"]["mean"] == repeated["belief"]["mean"]
    for key in ("described", "verdict", "sample", "drift", "gates"):
        assert weighted.get(key) == repeated.get(key), key
    for actual, expected in zip(weighted["clusters"], repeated["clusters"], strict=True):
        assert (actual["weight"], actual["core_weight"]) == (expected["rows"], expected["core"])
        assert actual["share"] == pytest.approx(expected["rows"] / total, abs=1e-6)
        for key in ("belief", "name", "rule", "stability", "profile"):
            assert actual.get(key) == expected.get(key), key


@pytest.fixture(scope="module")
def survey():
    return make_survey()


@pytest.fixture(scope="module")
def run(survey):
    return cluster_survey(survey)


def test_integer_weights_equal_repeated_rows_in_a_sampled_table(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(sample_sizes, "SAMPLE_ROWS", 400)
    rows = make_survey(900)
    rows.loc[0, "w"] = 500  # a heavy hitter, which takes a second pass
    rows.loc[1, ["x", "y", "w"]] = np.nan, np.nan, 7
    rows.assign(home_id=rows.index // 3).to_csv(tmp_path / "weighted.csv", index=False)
    settings = {"units": 200, "describe": ["spend", "plan"], "max_cluster_share": 0.9, **QUICK}
    weighted = el.cluster(
        tmp_path / "weighted.csv", tmp_path / "out", row_weight="w", engine=engine.name, **settings
    )
    repeated = el.cluster(repeat_rows(rows), **settings)
    assert not weighted.record["sample"]["complete"]
    assert weighted.record["rows"]["total"] == 900
    assert weighted.record["repeated_ids"][0]["distinct"] == 300
    assert_equal_to_repeated(weighted.record, repeated.record)
    expected = el.predict(repeated, rows).assignments
    actual = weighted.assignments.merge(expected, on=["x", "y"], validate="1:1")
    assert len(actual) == 900
    assert actual["cluster_x"].equals(actual["cluster_y"])
    assert actual["belief_x"].equals(actual["belief_y"])


@pytest.mark.slow
def test_the_default_method_clusters_weights_as_repeated_rows(survey):
    weighted = cluster_survey(survey, method="auto")
    repeated = cluster_survey(repeat_rows(survey), method="auto", row_weight=None)
    assert_equal_to_repeated(weighted.record, repeated.record)
    assert weighted.record["features"]["used"] == ["x", "y"]
    assert weighted.record["features"]["left_out"]["w"] == "the row weights"
    assert [cluster["rows"] for cluster in weighted.record["clusters"]] == [100] * 3


@pytest.mark.parametrize("has_output", [False, True])
def test_predict_measures_drift_by_weight(run, has_output, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_ROWS", 128)
    monkeypatch.setattr(
        "ensemble_lib.preprocessing.features.encoding.split_row_blocks",
        lambda row_count, width: distances.split_row_blocks(row_count, width, 100),
    )
    later = make_survey(seed=1, group_weights=(5, 2, 1))
    weighted = el.predict(run, later, tmp_path / "out" if has_output else None).record
    assert_equal_to_repeated(weighted, el.predict(run, repeat_rows(later)).record)
    assert weighted["drift"]["share_shift"] == pytest.approx(0.5, abs=0.1)
    assert weighted["drift"]["columns"]["y"] > 0.3


def test_predict_without_the_weight_column_warns(run, survey):
    with pytest.warns(UserWarning, match="weighted by 'w', which the input lacks"):
        assert "weights" not in el.predict(run, survey.drop(columns="w")).record
    renamed = el.predict(run, survey.rename(columns={"w": "v"}), row_weight="v").record
    assert renamed["weights"]["total"] == survey["w"].sum()
    assert "weights" not in el.predict(run, survey, row_weight="").record
    with pytest.raises(el.InputError, match="All weights in column 'w' are zero"):
        el.predict(run, survey.assign(w=0))


def test_a_refit_inherits_the_weights(run, survey):
    refit = el.cluster(survey, previous=run, method=QUICK_RECIPE).record
    assert (refit["refit"], refit["weights"]) == ("kept", run.record["weights"])
    # Without y, the comparison with the previous model draws a second sample.
    narrower = el.cluster(survey, previous=run, features=["x"], **QUICK).record
    assert narrower["drift"]["score"] < 0.01
    unweighted = el.cluster(survey, previous=run, row_weight="", **QUICK).record
    assert unweighted["refit"] == "afresh"
    assert "weights" not in unweighted
    assert unweighted["features"]["used"] == ["x", "y"]


def test_a_refit_can_turn_a_feature_into_the_weights(survey):
    rows = survey[["x", "y", "w"]]
    first = el.cluster(rows, **QUICK)
    assert "w" in first.record["features"]["used"]
    refit = el.cluster(rows, previous=first, row_weight="W", **QUICK)
    assert refit.record["features"]["used"] == ["x", "y"]


def test_gates_use_the_weights(run, survey):
    with pytest.raises(el.GateError, match="largest cluster's share is 0.6"):
        el.predict(run, survey, max_cluster_share=0.5)
    with pytest.raises(el.GateError, match="number of rows is 1 "):
        el.predict(run, survey.assign(w=2 * survey["w"]), max_row_change=0.5)
    el.predict(run, survey.drop(columns="w"), max_row_change=0)


def test_the_scale_of_fractional_weights_decides_no_test(survey):
    def scale_weights(rows, factor):
        return rows.assign(w=(rows["w"] + 0.3) * factor)

    records = []
    for factor in (2.0**-12, 2.0**14):
        first = cluster_survey(scale_weights(survey, factor))
        later = scale_weights(make_survey(seed=1), factor)
        refit = el.cluster(later, previous=first, method=QUICK_RECIPE).record
        assert refit["refit"] == "kept"
        for record in (refit, el.predict(first, later).record):
            assert record["drift"]["columns"] == {"x": 0, "y": 0}
        records.append([(c["share"], c["name"], c["profile"]) for c in first.record["clusters"]])
    assert records[0] == records[1]


def test_the_minimum_cluster_size_is_a_weight():
    rows = make_survey(90).assign(w=[100.5, 300.5, 300.5] * 30)
    smallest = [
        min(c["weight"] for c in cluster_survey(rows, min_cluster_size=size).record["clusters"])
        for size in (3_000, 3_100)
    ]
    assert smallest[0] == 30 * 100.5
    assert smallest[1] >= 3_100


def test_a_few_heavy_rows_are_not_described():
    rows = make_survey(60).assign(w=500)
    rows.loc[:2, ["x", "y", "plan"]] = [[60, 60, "secret"], [61, 60, "secret"], [60, 61, "secret"]]
    record = cluster_survey(rows, k=4, scaling="none").record
    (small,) = (cluster for cluster in record["clusters"] if cluster["rows"] == 3)
    assert (small["weight"], small["profile"], small["rule"]) == (1500, {}, None)
    assert "secret" not in json.dumps(record)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1, "'w' has the weight -1; .* not negative"),
        (None, "'w' has a missing weight"),
        (np.inf, "'w' has an infinite weight"),
        (1e200, "at most 1e"),
        ("n/a", "'w' has a missing weight"),
        ("inf", "'w' has an infinite weight"),
        ("heavy", "'w' holds 'heavy'"),
    ],
)
def test_an_invalid_weight_is_rejected(run, survey, value, message):
    valid = "1.5" if isinstance(value, str) else 1.5
    rows = survey.assign(w=[valid] * 299 + [value])
    with pytest.raises(el.InputError, match=message):
        cluster_survey(rows)
    with pytest.raises(el.InputError, match=message):
        el.predict(run, rows)


@pytest.mark.parametrize(
    ("weights", "settings", "message"),
    [
        (0, {}, "All weights in column 'w' are zero"),
        (pd.Timestamp(0), {}, "'w' is of type timestamp.*needs numbers"),
        (1, {"row_weight": "ww"}, "did you mean 'w'.*`row_weight`"),
        (1, {"features": ["x", "W"]}, "both in `row_weight` and in `features`"),
        (1, {"feature_weight": {"w": 2}}, "both in `row_weight` and in `feature_weight`"),
    ],
)
def test_an_unusable_weight_column_is_rejected(survey, weights, settings, message):
    with pytest.raises(el.InputError, match=message):
        cluster_survey(survey.assign(w=weights), **settings)


@pytest.mark.parametrize(
    ("cell", "weight"), [("1.234,5", 1234.5), ("0,25", 0.25), ("0012", 12), (" 99 ", 99)]
)
def test_weights_are_read_as_a_csv_file_formats_them(tmp_path, cell, weight):
    lines = ["x;Weight", *(f"{index % 3 * 20 + index % 5};{cell}" for index in range(30))]
    (tmp_path / "in.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    settings = {"row_weight": "weight", "exclude": ["Weight"], "missing": [99], **QUICK}
    assert el.cluster(tmp_path / "in.csv", **settings).record["weights"]["total"] == 30 * weight


def test_the_summary_report_and_workbook_show_rows_and_weighted_shares(tmp_path, capsys):
    name = "<b>w"
    rows = make_survey(60)[["x", "y"]].assign(**{name: [0.5, 1.5, 8] * 20})
    rows.to_parquet(tmp_path / "in.parquet")
    (tmp_path / "job.toml").write_text(f'row_weight = "{name}"\nk = 3\nlevels = [2, 3]')
    output, options = tmp_path / "out", ["--config", tmp_path / "job.toml", "--output-format=xlsx"]
    assert main(list(map(str, ["cluster", tmp_path / "in.parquet", output, *options]))) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].split()[:4] == ["0", "20", "160", "80.0%"]
    assert f"Shares and means are weighted by {name}, which totals 200." in lines
    page = (output / "report.html").read_text(encoding="utf-8")
    assert "<td>20<td>160<td>80%" in page
    assert "<small>80%</small>" in page
    assert name not in page
    sheet = pd.read_excel(
        output / "assignments" / "assignments.xlsx", "clusters", engine="openpyxl"
    )
    assert sheet.loc[0, ["rows", "weight", "share"]].tolist() == [20, 160, 0.8]
    for level in json.loads((output / "run.json").read_text())["levels"]:
        assert sum(group["weight"] for group in level["clusters"]) == 200


def test_the_estimator_takes_a_weight_column(run, survey, tmp_path):
    settings = {"method": QUICK_RECIPE, "describe": ["spend", "plan"]}
    named = el.EnsembleClustering(3, row_weight="w", **settings).fit(survey)
    passed = el.EnsembleClustering(3, **settings)
    passed.fit(survey.drop(columns="w"), sample_weight=survey["w"])
    for model in (named, passed):
        assert model.labels_.tolist() == run.assignments["cluster"].tolist()
        assert model.summary_["described"] == run.record["described"]
    with pytest.raises(el.InputError, match="Both sample_weight and row_weight"):
        named.fit(survey, sample_weight=survey["w"])

    named.save(tmp_path / "model")
    assert el.predict(tmp_path / "model", survey).record["weights"] == run.record["weights"]
    loaded = el.EnsembleClustering.load(tmp_path / "model")
    assert loaded.row_weight == "w"
    with warnings.catch_warnings(action="error"):
        loaded.predict(survey)
        loaded.predict(pa.Table.from_pandas(survey).to_reader())
    with pytest.warns(UserWarning, match="drifted"):
        loaded.predict(survey.assign(w=make_survey(group_weights=(5, 2, 1))["w"]))


def test_a_matrix_column_can_hold_the_weights(run, survey):
    model = el.EnsembleClustering(3, method=QUICK_RECIPE, row_weight="x2")
    model.fit(survey[["x", "y", "w"]].to_numpy())
    assert model.model_.encoder.features == ["x0", "x1"]
    assert model.labels_.tolist() == run.assignments["cluster"].tolist()


def test_a_pickle_without_the_parameter_gets_its_default():
    estimator = el.EnsembleClustering(3)
    del estimator.row_weight
    assert pickle.loads(pickle.dumps(estimator)).get_params()["row_weight"] is None


def test_evaluate_counts_rows_by_their_weights(survey, run):
    def flatten_scores(scores):
        subsets = scores, scores["core"]
        return [
            scores["core_share"],
            *(s[key] for s in subsets for key in ("ari", "nmi", "accuracy", "dbi")),
        ]

    expected = el.evaluate(el.predict(run, repeat_rows(survey), row_weight=""), truth="plan")
    actual = el.evaluate(run, truth="plan")
    assert actual["rows"] == len(survey)
    assert flatten_scores(actual) == pytest.approx(flatten_scores(expected))

    small, large = (
        el.evaluate(el.predict(run, survey.assign(w=survey["w"] * scale)), truth="plan")
        for scale in (2**-20, 0.25)
    )
    assert flatten_scores(small) == pytest.approx(flatten_scores(large))
    with pytest.warns(UserWarning, match="Each row counts once"):
        el.evaluate(el.predict(run, survey, keep=["x", "y"]))
