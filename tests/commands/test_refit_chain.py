"""What a chain of refits inherits, records and refuses to publish."""

import json

import numpy as np
import pandas as pd
import pytest
from nightly_tables import QUICK, get_labels, get_warnings, make_groups
from sklearn.metrics import adjusted_rand_score

import ensemble_lib as el
from ensemble_lib import Members, Recipe
from ensemble_lib.reporting.history import MAX_HISTORY_RUNS, extend_history

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def refit_run(previous, rows=None, **settings):
    return el.cluster(
        make_groups() if rows is None else rows, previous=previous, **QUICK | settings
    )


def get_limits(run):
    return {gate["gate"]: gate["limit"] for gate in run.record.get("gates", ())}


@pytest.fixture(scope="module")
def first_run():
    return el.cluster(make_groups(), k=4, **QUICK)


def test_slow_drift_shows_against_the_baseline_until_a_requested_fit(first_run):
    run = first_run
    for night in range(1, 7):
        rows = make_groups() + np.array([0, 0, 1.2 * night])
        run = refit_run(run, rows)
        assert run.record["drift"]["score"] < 0.25
    drift, expected = run.record["drift"], el.predict(first_run, rows).record["drift"]["columns"]
    assert drift["since_baseline"] == pytest.approx(expected["x2"]) and expected["x2"] > 0.6
    assert list(drift["baseline_changes"]) == ["x2"] and "from the baseline" in get_warnings(run)
    assert el.predict(run, rows).record["drift"]["since_baseline"] == drift["since_baseline"]
    history = run.record["history"]
    assert [entry["refit"] for entry in history] == [None, *["adjusted"] * 5]
    assert history[0]["shares"] == {"0": 0.3571, "1": 0.2679, "2": 0.2143, "3": 0.1607}
    assert history[-1]["since_baseline"] > history[1]["since_baseline"]
    page = run._report
    assert "Shares over 7 runs" in page and f"since then is {expected['x2']:.2f}" in page
    assert refit_run(refit_run(run, rows, afresh=True), rows).record["drift"]["since_baseline"] == 0


def test_the_history_is_bounded(first_run):
    history = extend_history(first_run.record | {"history": [{}] * 500})
    assert len(history) == MAX_HISTORY_RUNS and history[-1]["shares"]


def test_a_changed_unit_needs_an_override_which_lasts_one_run(first_run):
    rescaled = make_groups() * [1, 1000, 1]
    with pytest.raises(el.GateError, match=r"max_drift is 0\.5; 'x1'"):
        refit_run(first_run, rescaled)
    accepted = refit_run(first_run, rescaled, max_drift=1)
    assert "outside the range" in accepted.record["refit_reason"] and accepted.record["k"] == 4
    after = refit_run(accepted, rescaled)
    assert get_limits(after) == {"max_drift": 0.5}
    # The user did not ask for that fresh fit, so the baseline stays.
    assert after.record["drift"]["since_baseline"] > 0.5 > after.record["drift"]["score"]
    assert el.predict(after, rescaled).record["drift"]["baseline_changes"].keys() == {"x1"}
    assert get_limits(refit_run(first_run, rescaled, afresh=True)) == {}


def test_an_accepted_change_of_shares_passes_the_next_gate(first_run):
    rows = make_groups((30, 25, 20, 400))
    accepted = refit_run(first_run, rows, max_drift=1)
    drift = refit_run(accepted, rows).record["drift"]
    assert (
        accepted.record["refit"] == "kept" and drift["score"] == 0 < 0.5 < drift["since_baseline"]
    )


def test_excluding_the_broken_column_passes_the_default_gate(first_run):
    run = refit_run(first_run, make_groups().assign(x2=np.nan), exclude=["x2"])
    assert run.record["refit_reason"] == "The features lost 'x2'. The fresh fit kept k = 4."
    with pytest.raises(el.GateError):
        refit_run(first_run, make_groups().assign(x2=np.nan)[:200], exclude=["x2"])


def test_a_gate_is_overridden_for_one_run_unless_the_override_is_saved(first_run):
    gated = refit_run(first_run, max_drift=0.2, max_row_change=0.1)
    lifted = refit_run(gated, max_row_change=9)
    assert get_limits(lifted) == {"max_drift": 0.2, "max_row_change": 9}
    assert "this run only" in get_warnings(lifted)
    saved = refit_run(lifted, max_drift=0.9, save_overrides=True)
    assert get_limits(refit_run(saved)) == {"max_drift": 0.9, "max_row_change": 0.1}


def test_a_missing_filter_is_refused(tmp_path):
    record = el.cluster(make_groups(), filtered := tmp_path / "out", k=4, **QUICK).record
    record["settings"]["where"] = "x0 > -9"  # running the filter would need Spark
    (filtered / "run.json").write_text(json.dumps(record))
    with pytest.raises(el.InputError, match="only the rows where x0 > -9"):
        refit_run(filtered)
    lifted, saved = (
        refit_run(filtered, where=""),
        refit_run(filtered, where="", save_overrides=True),
    )
    with pytest.raises(el.InputError, match="only the rows where x0 > -9"):
        refit_run(lifted)
    assert refit_run(saved).record["persistent"] == {}


def test_every_refit_records_its_reason(first_run):
    moved = make_groups()
    moved.loc[1, "x0"] += 1
    reasons = [
        refit_run(first_run, rows, **settings).record["refit_reason"]
        for rows, settings in [(None, {}), (moved, {}), (None, {"k": 3}), (None, {"neighbours": 5})]
    ]
    assert reasons == [
        "No cluster has changed significantly.",
        "1 cluster moved.",
        "The setting k asks for 3 clusters instead of 4.",
        "The setting neighbours changed. The fresh fit kept k = 4.",
    ]


def test_a_model_of_few_rows_is_replaced_when_the_table_grows():
    first = el.cluster(make_groups((4, 3, 2, 1)) * 1.0, **QUICK)
    run = refit_run(first, rows := make_groups(seed=1))
    assert "fitted on only 10 rows" in run.record["refit_reason"]
    assert adjusted_rand_score(rows.index, get_labels(run)) > 0.99
    assert refit_run(run, rows).record["refit"] == "kept"


def test_a_column_that_was_empty_is_used_once_it_has_values():
    empty = make_groups().assign(x2=np.nan)
    waiting = refit_run(el.cluster(empty, k=4, **QUICK), empty)
    assert (waiting.record["refit"], waiting.record["features"]["left_out"]) == (
        "kept",
        {"x2": "empty"},
    )
    run = refit_run(waiting, make_groups().assign(added=np.arange(560.0) % 7))
    assert run.record["features"]["used"] == ["x0", "x1", "x2"]
    assert run.record["refit_reason"].startswith("There are now usable values in 'x2'.")
    named = {"features": ["x0", "x1", "x2"]}
    assert (
        refit_run(el.cluster(empty, k=4, **named, **QUICK), empty, **named).record["refit"]
        == "kept"
    )


@pytest.mark.parametrize("share", [0.06, 0.15])
def test_a_new_level_is_learned_without_moving_rows(share):
    rng = np.random.default_rng(0)
    rows = make_groups().assign(plan=rng.choice(["free", "plus"], 560))
    first = el.cluster(rows, k=4)
    rows.loc[rng.random(560) < share, "plan"] = "gold"
    run = el.cluster(rows, previous=first)
    assert "category level that is new" in run.record["refit_reason"]
    assert run.record["rows"]["unseen"] == 0
    assert (get_labels(run) == get_labels(first)).all()
    assert el.cluster(rows, previous=run).record["refit"] == "kept"


def test_a_refit_splits_in_the_geometry_of_the_fit():
    contexts, recipe = [], Recipe([Members("kmeans", 4, "k")])

    def record_context(units, k, context):
        if k == 2:
            contexts.append(context)
        return recipe(units, k, context)

    settings = {"method": record_context, "feature_weight": {"x0": 2}}
    rows = make_groups()
    first = el.cluster(rows, k=4, **settings)
    rows.iloc[:100, 2] -= 8
    run = el.cluster(rows, previous=first, **settings)
    assert run.record["k"] == 5 and contexts
    assert all(context.weight_spread > 0.3 and not context.scaled_columns for context in contexts)


@pytest.mark.parametrize("size", [1, 10, 100])
def test_small_batches_of_training_rows_pass_the_drift_gate(first_run, size):
    rows = make_groups()
    for seed in range(10):
        el.predict(first_run, rows.sample(size, random_state=seed), max_drift=0.25)
    assert refit_run(first_run, rows.sample(size, random_state=0)).record["refit"] == "kept"
    if size > 1:
        with pytest.raises(el.GateError):
            el.predict(first_run, rows.sample(size, random_state=0) * 100, max_drift=0.25)


def test_a_refit_gives_a_new_topic_of_an_embedding_its_own_cluster():
    rng, topics = np.random.default_rng(0), np.arange(320) % 4
    vectors = rng.normal(size=(4, 128))[topics] + rng.normal(0, 1.2, (320, 128))
    rows = pd.DataFrame({"embedding": list(vectors * rng.uniform(0.8, 1.25, (320, 1)))})
    refit = el.cluster(rows, previous=el.cluster(rows[topics < 3], k=3), max_drift=1)
    assert refit.record["refit"] == "adjusted"
    assert adjusted_rand_score(topics, refit.assignments["cluster"]) > 0.95
