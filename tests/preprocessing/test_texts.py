"""Free text as a feature, under TF-IDF and under a small local model2vec model."""

import pickle
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
from encoders import fit_column_encoder
from kinds import cluster_quickly, get_clusters, score_run
from topics import SUBJECTS, make_texts

import ensemble_lib as el
from ensemble_lib.core.errors import EnsembleError

TFIDF = {"text": "body", "text_model": "tfidf"}


@pytest.fixture
def model_directory(tmp_path):
    """A model in which the words of one subject have similar vectors."""
    model2vec, tokenizers = map(pytest.importorskip, ("model2vec", "tokenizers"))
    words = ["[UNK]", *" ".join(SUBJECTS).split(), "reimbursement"]
    tokeniser = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({word: i for i, word in enumerate(words)}, unk_token="[UNK]")
    )
    tokeniser.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    rng = np.random.default_rng(0)
    subjects = [0, *np.repeat(range(3), 8), 0]
    vectors = rng.normal(rng.normal(size=(3, 16))[subjects], 0.3).astype(np.float32)
    model2vec.StaticModel(vectors, tokeniser).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    "subjects",
    [
        SUBJECTS,
        ["возврат оплата карта деньги счёт", "пароль логин сброс доступ код"],
        ["退款 付款 银行 金额 发票", "密码 登录 重置 账号 验证"],
    ],
)
def test_keywords_name_the_subjects_in_any_script(subjects):
    texts, truth = make_texts(subjects)
    texts = [text.replace(" ", "") if text[-1] >= "\u4e00" else text for text in texts]
    run = cluster_quickly(pa.table({"body": [*texts, None, "?!"]}), k=len(subjects), **TFIDF)
    assert score_run(run, [*truth, -1, -1]) == 1
    for cluster in run.record["clusters"]:
        assert any(set(cluster["name"].split(", ")) <= set(one.split()) for one in subjects)
        assert set(cluster["examples"]) <= set(texts)


def test_a_text_is_encoded_alike_in_any_batch():
    texts = pa.table({"body": make_texts(SUBJECTS)[0]})
    encoder = fit_column_encoder(texts, **TFIDF).encoder
    expected = encoder.encode(texts).values
    np.testing.assert_equal(encoder.encode(texts[7:8]).values, expected[7:8])
    categories = pa.table({"body": texts["body"].dictionary_encode()})
    np.testing.assert_equal(encoder.encode(categories[3:]).values, expected[3:])
    assert np.isnan(encoder.encode(pa.table({"body": ["", "unheard"]})).values).all()


def test_text_beside_a_number_shares_the_name():
    texts, truth = make_texts(SUBJECTS)
    amounts = np.random.default_rng(0).normal(100 * truth + 50, 10)
    table = pa.table({"body": texts, "amount": amounts})
    run = cluster_quickly(table, k=3, **TFIDF)
    assert all("amount" in name.split(", ")[2] for name in run.names.values())


def test_named_free_text_is_text_but_a_name_is_a_category():
    columns = {"body": make_texts(SUBJECTS)[0], "author": [f"Ann B{i}" for i in range(150)]}
    encoder = fit_column_encoder(columns, features=list(columns), text_model="tfidf").encoder
    assert encoder.declarations["text"] == ["body"]
    with pytest.raises(el.InputError, match="free text in --text"):
        fit_column_encoder(columns)


@pytest.mark.parametrize(
    ("cells", "message"), [([1, 2], "cannot be text"), (["!!", "+"], "has no words")]
)
def test_a_column_without_words_is_an_error(cells, message):
    with pytest.raises(el.InputError, match=message):
        fit_column_encoder({"body": cells}, **TFIDF)


def test_drift_and_refits_follow_the_text(tmp_path):
    table = pa.table({"body": make_texts(SUBJECTS)[0]})
    run = cluster_quickly(table, output=tmp_path / "out", k=3, **TFIDF)
    assert cluster_quickly(table, previous=tmp_path / "out").record["refit"] == "kept"
    fresh = cluster_quickly(table, previous=run, k=3, afresh=True).record
    assert (fresh["features"]["text"], fresh["settings"]["text_model"]) == (["body"], "tfidf")
    changes = el.predict(run, pa.table({"body": make_texts(SUBJECTS[:1])[0]})).record["drift"]
    assert "subjects" in changes["changes"]["body"]


def test_a_stored_model_holds_its_pretrained_vectors(model_directory, tmp_path):
    texts, truth = make_texts(SUBJECTS)
    table, output = pa.table({"body": texts}), tmp_path / "out"
    run = cluster_quickly(table, output=output, k=3, text="body", text_model=model_directory)
    assert score_run(run, truth) == 1
    shutil.rmtree(model_directory)
    estimator = pickle.loads(pickle.dumps(el.EnsembleClustering.load(output)))
    new_word = pa.table({"body": ["reimbursement"]})
    assert estimator.predict(new_word)[0] == get_clusters(run)[truth == 0][0]
    assert cluster_quickly(table, previous=output).record["refit"] == "kept"
    with pytest.raises(el.InputError, match="Cannot load.*no such directory"):
        cluster_quickly(table, previous=output, afresh=True)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "model2vec", None)
    with pytest.raises(EnsembleError, match=r"\[text\].*--text-model tfidf"):
        fit_column_encoder({"body": ["two words"]}, text="body")
