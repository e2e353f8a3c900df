"""The default text model. It is downloaded, so only .ci/run collects this file."""

import pyarrow as pa
from kinds import get_clusters, score_run
from topics import SUBJECTS, make_texts

import ensemble_lib as el


def test_the_default_model_assigns_new_words_by_their_meaning(tmp_path):
    texts, truth = make_texts(SUBJECTS, 300)
    run = el.cluster(pa.table({"body": texts}), tmp_path / "out", k=3, text="body")
    assert score_run(run, truth) > 0.95
    paraphrases = ["reimburse my cash", "forgot my username", "shipment by truck is delayed"]
    predicted = el.predict(tmp_path / "out", pa.table({"body": paraphrases}))
    expected = [get_clusters(run)[truth == subject][0] for subject in range(3)]
    assert get_clusters(predicted).tolist() == expected
