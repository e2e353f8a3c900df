"""Ordered answers: declared by a setting or a type, or learned by optimal scaling."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from encoders import encode_columns, fit_column_encoder
from explained import KMEANS
from kinds import cluster_quickly, get_clusters, measure_rule_agreement, score_run

import ensemble_lib as el

LEVELS = ["nie", "selten", "manchmal", "oft", "immer"]


def make_answers(row_count=400, seed=0):
    """Return the level indices of six answers, and each row's cluster."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=row_count)
    signs = np.array([[1, 1, 1, -1, -1, -1], [1, -1, -1, 1, 1, -1], [-1, -1, 1, -1, 1, 1]])
    return rng.normal(2 + signs[truth], 0.7).round().clip(0, 4).astype(int), truth


def to_words(indices, levels=LEVELS):
    return pd.DataFrame(np.array(levels)[indices]).add_prefix("q")


def get_orders(frame, **settings):
    coders = fit_column_encoder(frame, **settings).encoder.coders
    return {coder.name: coder.levels for coder in coders if hasattr(coder, "positions")}


def test_declared_levels_are_encoded_as_their_indices():
    columns = {"Q1": ["low", " HIGH", None, "n/a", "skip", "mid"], "q2": [3.0, 1, 2, 1, 3, None]}
    ordinal = {"q*": "low,mid,high", "q2": [3, 2, 1]}
    expected = [[0, 0], [2, 2], [np.nan, 1], [np.nan, 2], [np.nan, 0], [1, np.nan]]
    np.testing.assert_equal(encode_columns(columns, ordinal=ordinal, missing=["skip"]), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ordinal": "q=low,high"}, "'q' holds 'mid'.*--missing 'mid'"),
        ({"ordinal": "x*=low,high"}, "pattern 'x\\*' matches no feature"),
        ({"ordinal": "q=low,low"}, "two or more distinct"),
        ({"ordinal": "q"}, "key=a,b,c pairs"),
        ({"ordinal": "q=low,mid,high", "categorical": "q"}, "both --categorical and --ordinal"),
    ],
)
def test_a_wrong_order_is_an_error(settings, message):
    with pytest.raises(el.InputError, match=message):
        fit_column_encoder({"q": ["low", "mid", "high"]}, **settings)


CONVERSIONS = {
    "pandas": lambda frame: frame.astype(pd.CategoricalDtype(LEVELS, ordered=True)),
    "Polars": lambda frame: pl.DataFrame(frame.to_dict("list")).cast(pl.Enum(LEVELS)),
    "Arrow": lambda frame: pa.table(CONVERSIONS["pandas"](frame)),
}


@pytest.mark.parametrize("library", CONVERSIONS)
def test_an_ordered_type_gives_the_clusters_of_the_integers(library):
    indices, _ = make_answers(120)
    run = cluster_quickly(CONVERSIONS[library](to_words(indices)), k=3)
    assert run.record["features"]["ordinal"] == {f"q{index}": LEVELS for index in range(6)}
    assert score_run(run, get_clusters(cluster_quickly(pd.DataFrame(indices), k=3))) > 0.95


def test_intervals_keep_their_order_in_scikit_learn():
    frame = pd.DataFrame({"age": pd.cut(np.arange(1, 61) * 2, [0, 9, 18, 100, 120])})
    summary = el.EnsembleClustering(2, method=KMEANS).fit(frame).summary_
    expected = ["(0, 9]", "(9, 18]", "(18, 100]", "(100, 120]"]
    assert summary["features"]["ordinal"] == {"age": expected}


def test_a_shared_scale_is_learned_despite_missing_values_and_unused_levels():
    rng = np.random.default_rng(0)
    indices = rng.normal(rng.normal(2, size=(400, 1)), size=(400, 6)).round().clip(0, 4).astype(int)
    indices[:, 0] = indices[:, 0].clip(1)
    frame = to_words(indices).mask(np.random.default_rng(1).random(indices.shape) < 0.1)
    frame["unrelated"] = np.random.default_rng(2).choice(LEVELS, len(frame))
    orders = get_orders(frame)
    assert list(orders) == list(frame)
    assert all(order in (LEVELS, LEVELS[::-1]) for order in orders.values())
    assert list(get_orders(frame, categorical=["q1"])) == list(frame.drop(columns="q1"))


def test_a_single_scale_is_learned_from_numbers():
    rng = np.random.default_rng(0)
    indices = rng.integers(5, size=(600, 1))
    frame = to_words(indices).assign(x=rng.normal(indices[:, 0]), y=rng.normal(indices[:, 0], 2))
    assert get_orders(frame)["q0"] in (LEVELS, LEVELS[::-1])


@pytest.mark.parametrize(("cluster_count", "loyalty"), [(3, 0.7), (5, 0.7), (3, 0)])
def test_nominal_categories_keep_their_indicators(cluster_count, loyalty):
    rng = np.random.default_rng(0)
    favourites = np.array([rng.permutation(5) for _ in range(6)]).T
    preferred = favourites[rng.integers(cluster_count, size=500)]
    indices = np.where(rng.random((500, 6)) < loyalty, preferred, rng.integers(5, size=(500, 6)))
    assert get_orders(to_words(indices)) == {}


def test_names_rules_drift_and_refits_use_the_labels(tmp_path):
    indices, truth = make_answers()
    frame = to_words(indices)
    run = cluster_quickly(frame, output=tmp_path / "first", k=3)
    assert score_run(run, truth) > 0.9
    assert all(any(level in name for level in LEVELS) for name in run.names.values())
    assert measure_rule_agreement(run, frame) > 0.9
    assert cluster_quickly(frame, previous=tmp_path / "first").record["refit"] == "kept"
    reordered = cluster_quickly(frame, previous=run, k=3, ordinal={"q0": LEVELS[1:] + LEVELS[:1]})
    assert reordered.record["features"]["ordinal"]["q0"][0] == "selten"
    changed = frame.assign(q0="immer", q1=frame["q1"].replace({"selten": "rarely"}))
    predicted = el.predict(tmp_path / "first", changed).record
    assert predicted["drift"]["changes"]["q0"].startswith("is 'immer' in 100%")
    assert "a new level" in predicted["drift"]["changes"]["q1"]


def test_the_command_takes_an_order_and_a_refit_inherits_it(tmp_path):
    from ensemble_lib.cli.main import main

    to_words(make_answers(60)[0]).to_csv(path := tmp_path / "answers.csv", index=False)
    order = LEVELS[2:] + LEVELS[:2]
    arguments = ["cluster", str(path), str(tmp_path / "out"), "-k", "2", "--method", "twce"]
    assert main([*arguments, "--ordinal", f"q*={','.join(order)}"]) == 0
    assert main([*arguments, "--previous", str(tmp_path / "out"), "--overwrite", "--afresh"]) == 0
    assert json.loads((tmp_path / "out/run.json").read_text())["features"]["ordinal"]["q5"] == order
