"""Tags, as lists and as delimited text."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from encoders import encode_columns, fit_column_encoder
from explained import KMEANS
from kinds import cluster_quickly, measure_rule_agreement, reload_model, score_run

import ensemble_lib as el
from ensemble_lib.preprocessing.sampling.hashing import hash_rows
from ensemble_lib.reporting.report.rule_text import translate_rule

GENRES = [["jazz", "r&b", "soul", "rock'n'roll"], ["rock", "punk", "emo", "ska"]]
GENRES += [["house", "hard rock", "dub", "trance"]]


def make_tag_lists(row_count=240):
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=row_count)
    return [rng.choice(GENRES[one], rng.integers(2, 4), False).tolist() for one in truth], truth


@pytest.mark.parametrize(
    "cells",
    [
        ["a, B", " b;a;b", "A|c", None, "[]", "c,n/a, once", "a"],
        ['["a", "B"]', "['b', 'a']", "{A,c}", "", "[]", '["c", "once"]', "[a]"],
        [["a", "B"], ["b", "a", "b"], ["A", "c"], None, [], ["c", None, "once"], ["a"]],
        [[1, 2], [2, 1, 2], [1, 3], None, [], [3, 4], [1]],
    ],
)
def test_every_form_gives_the_same_indicators(cells):
    expected = [[1, 1, 0], [1, 1, 0], [1, 0, 1], [np.nan] * 3, [0, 0, 0], [0, 0, 1], [1, 0, 0]]
    np.testing.assert_equal(encode_columns({"x": cells}, tags=["x"]), expected)


def test_lists_of_rare_values_and_addresses_are_no_features():
    columns = {"x": np.arange(40) % 3, "keys": [[f"k{i}", f"j{i}"] for i in range(40)]}
    columns["copies"] = [[f"user{i % 4}@example.org"] for i in range(40)]
    assert fit_column_encoder(columns).left_out.keys() == {"keys", "copies"}
    with pytest.raises(el.InputError, match="No tag of column 'keys'"):
        fit_column_encoder(columns, tags=["keys"])


def test_a_list_hashes_by_its_strings():
    lists = [["a", "b"], ["b", "a"], ["ab"], [], None, ["a"]]
    hashes = hash_rows(pa.record_batch({"x": lists}), 0)
    large = pa.array([["z"], *lists], pa.large_list(pa.large_string()))[1:]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 5
    np.testing.assert_equal(hash_rows(pa.record_batch({"x": large}), 0), hashes)


@pytest.mark.parametrize("delimiter", [None, ", ", "|"])
def test_tags_give_clusters_names_and_rules(delimiter):
    lists, truth = make_tag_lists()
    cells = [delimiter.join(tags) for tags in lists] if delimiter else lists
    table = pa.table({"genres": [*cells, None]})
    run = cluster_quickly(table, k=3, tags=["genres"] if delimiter else [])
    assert score_run(run, [*truth, -1]) == 1
    named = [set(name.removeprefix("genres: ").split(" / ")) for name in run.names.values()]
    assert all(any(tags <= set(genres) for genres in GENRES) for tags in named)
    assert measure_rule_agreement(run, table) > 0.95
    for cluster in run.record["clusters"]:
        text = "".join(part for term in translate_rule(cluster["rule"]) for part, _ in term)
        assert "genres has " in text or "genres lacks " in text


def test_drift_and_refits_follow_the_tags(tmp_path):
    lists, _ = make_tag_lists()
    frame = pd.DataFrame({"genres": [";".join(tags) for tags in lists]})
    run = cluster_quickly(frame, output=tmp_path / "out", k=3, tags="genres")
    assert cluster_quickly(frame, previous=tmp_path / "out").record["refit"] == "kept"
    as_category = cluster_quickly(frame, previous=run, k=3, categorical="genres")
    assert as_category.record["features"]["categories"] == ["genres"]
    renamed = [[tag.replace("jazz", "bebop") for tag in tags] for tags in lists]
    changes = el.predict(run, pl.DataFrame({"genres": renamed})).record["drift"]["changes"]
    assert changes["genres"].startswith("has 'jazz' in 0% of the rows")


def test_scikit_learn_takes_sets_of_tags():
    lists, truth = make_tag_lists(90)
    frame = pd.DataFrame({"genres": list(map(set, lists))})
    estimator = el.EnsembleClustering(3, method=KMEANS).fit(frame)
    assert len(set(zip(truth, estimator.predict(frame), strict=True))) == 3
    assert reload_model(estimator.model_).encoder.coders == estimator.model_.encoder.coders


def test_rules_on_lists_find_a_tag_in_each_spelling():
    table = pa.table({"genres": [["jazz"], ["Jazz "], ["JAZZ"], ["rock"], ["Rock"]] * 20})
    assert measure_rule_agreement(cluster_quickly(table, k=2), table) == 1


def test_a_missing_list_counts_as_one_missing_value():
    rng, group = np.random.default_rng(0), np.arange(300) % 3
    columns = {name: 9 * group + rng.normal(size=300) for name in "abc"}
    tags = [rng.choice(list("defghijklmnopqrstuvw"), 3).tolist() for _ in range(270)]
    run = cluster_quickly(pa.table(columns | {"tags": [None] * 30 + tags}), k=3)
    assert np.median(run.assignments["belief"].to_numpy()[:30]) > 0.7
