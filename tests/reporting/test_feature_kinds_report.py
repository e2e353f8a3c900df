"""Ordered answers, tags, times of day and free text, from a file to the report."""

import numpy as np
import pandas as pd
from kinds import cluster_quickly, get_clusters, score_run
from topics import SUBJECTS, make_texts

import ensemble_lib as el


def test_a_csv_file_of_every_kind_is_reported_in_its_own_terms(tmp_path):
    texts, truth = make_texts(SUBJECTS)
    rng = np.random.default_rng(0)
    columns = {
        "body": texts,
        "mood": np.array(["sad", "calm", "glad"])[np.where(rng.random(150) < 0.9, truth, 1)],
        "codes": [f"{one + 1},{rng.integers(5, 9)}" for one in truth],  # no decimal commas
        "at": [f"{(8 * one + rng.integers(-1, 1)) % 24:02}:30" for one in truth],
    }
    pd.DataFrame(columns).to_csv(path := tmp_path / "rows.csv", sep=";", index=False)
    settings = {"ordinal": "mood=sad,calm,glad", "tags": "codes", "text": "body"}
    run = cluster_quickly(
        path, output=tmp_path / "out", k=3, features="at", text_model="tfidf", **settings
    )
    assert score_run(run, truth) == 1
    np.testing.assert_equal(get_clusters(el.predict(tmp_path / "out", path)), get_clusters(run))
    page = (tmp_path / "out/report.html").read_text()
    expected = [
        "<b>glad</b>",
        "codes=2",
        "<em>around</em>",
        run.record["clusters"][0]["examples"][0],
    ]
    assert [text for text in expected if text not in page] == []


def test_the_fit_reads_a_long_text_beyond_its_start():
    texts, truth = make_texts(SUBJECTS)
    frame = pd.DataFrame({"body": [f"{'Dear Sir or Madam, ' * 20}{text}" for text in texts]})
    assert score_run(cluster_quickly(frame, k=3, text="body", text_model="tfidf"), truth) == 1


def test_described_lists_give_the_shares_of_their_tags():
    lists = [["a", "A", "b"], ["a"], [], None] * 5 + [["c"]] * 20
    frame = pd.DataFrame({"x": [0] * 20 + [9] * 20, "genres": lists})
    profiles = [
        one["profile"] for one in cluster_quickly(frame, k=2, describe="genres").record["clusters"]
    ]
    assert {"a": 0.6667, "b": 0.3333, "c": 0} in [one["genres"]["shares"] for one in profiles]
