"""How a column is read stays the same under row weights and in refits."""

import numpy as np
import pandas as pd
import pytest
from kinds import cluster_quickly
from topics import SUBJECTS, make_texts

import ensemble_lib as el


@pytest.fixture
def rows():
    rng, group = np.random.default_rng(0), np.arange(300) // 100
    return pd.DataFrame({name: 9 * group + rng.normal(size=300) for name in "ab"})


def test_a_sorted_column_does_not_follow_from_a_weighted_row_number(rows):
    rng = np.random.default_rng(1)
    rows = rows.sample(frac=1, random_state=0).assign(
        respondent=np.arange(1, 301), wave=np.repeat(list("pqr"), 100), w=rng.integers(1, 30, 300)
    )
    assert "wave" in cluster_quickly(rows, k=3, row_weight="w")._model.encoder.features


def test_fractional_weights_keep_a_value_of_one_row_out_of_the_model(rows):
    rows = rows.assign(name=["Jane Doe", *["p", "q"] * 149, "p"], w=np.linspace(1.3, 0.3, 300))
    names = cluster_quickly(rows, k=3, row_weight="w")._model.encoder.names
    assert "name=p" in names and "name=Jane Doe" not in names


def test_adding_weights_does_not_count_as_a_change_in_rows(rows):
    previous = cluster_quickly(rows, k=3)
    run = cluster_quickly(
        rows.assign(w=40.5), previous=previous, row_weight="w", max_row_change=0.1
    )
    assert run.record["rows"]["total"] == 300


def test_a_refit_accepts_a_new_level_of_an_ordered_type(rows):
    def add_grades(levels):
        return rows.assign(grade=pd.Categorical(np.resize(levels, 300), levels, ordered=True))

    previous = cluster_quickly(add_grades(["low", "high"]), k=3)
    run = cluster_quickly(add_grades(["low", "high", "top"]), previous=previous)
    assert run._model.encoder.declarations["ordinal"] == {"grade": ["low", "high", "top"]}


def test_a_described_text_stays_a_feature_and_may_be_empty():
    frame = pd.DataFrame({"body": make_texts(SUBJECTS)[0], "x": np.arange(150) % 7})
    previous = cluster_quickly(frame, k=3, text="body", text_model="tfidf")
    run = cluster_quickly(frame, previous=previous, describe="body")
    assert "body" in run._model.encoder.features
    assert el.predict(run, frame.head(3).assign(body=np.nan)).assignments["cluster"].notna().all()
