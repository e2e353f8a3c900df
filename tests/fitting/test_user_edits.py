"""Renames, merges and splits change only their clusters, and last through refits."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from nightly_tables import QUICK, get_labels, get_warnings, make_groups

import ensemble_lib as el
from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.core.settings.edit_settings import EditSettings

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
NAME = '="Loyal", <b>&\'s</b>'
EDITS = {"rename": {2: NAME}, "merge": [[1, 0]], "split": [3]}


def make_elongated_groups(shift=0.0):
    """Return the groups, the last one stretched along x0 and moved along it by `shift`."""
    rows = make_groups()
    rows.loc[3, "x0"] = 10 + 2 * (rows.loc[3, "x0"] - 10) + shift
    return rows


def get_model(run):
    previous: PreviousRun = run._to_previous_run()
    return previous.feature_model


@pytest.fixture(scope="module")
def first_run():
    return el.cluster(make_elongated_groups(), k=4, levels=[2, 4], **QUICK)


@pytest.fixture(scope="module")
def edited_run(first_run):
    return el.cluster(make_elongated_groups(), previous=first_run, **EDITS, **QUICK)


def test_edits_are_recorded_as_events_and_as_edits(edited_run):
    record = edited_run.record
    events = {"merged": [{"from": [0, 1], "into": 1}], "split": [{"from": 3, "into": [3, 4]}]}
    assert record["edits"] == {"names": [{"cluster": 2, "name": NAME}], "lapsed": [], **events}
    assert {key: record["lineage"][key] for key in events} == events
    sizes = {entry["cluster"]: entry["rows"] for entry in record["clusters"]}
    assert (sizes[1], sizes[2], sizes[3] + sizes[4]) == (350, 120, 90) and sizes[3] >= sizes[4] > 25
    assert record["lineage"]["changed_share"] == pytest.approx((200 + sizes[4]) / 560, abs=1e-6)
    assert (record["refit"], record["next_cluster"], record["k"]) == ("adjusted", 5, 4)
    assert "merged clusters 1, 0 and split cluster 3" in record["refit_reason"]


def test_no_other_row_moves_even_between_touching_clusters():
    rows, probes = (
        pd.DataFrame(np.random.default_rng(seed).normal(size=(count, 2))).add_prefix("x")
        for seed, count in ((0, 400), (1, 5_000))
    )
    first = el.cluster(rows, k=5)
    edited = el.cluster(rows, previous=first, merge=[0, 1], split=2)
    batch = pa.RecordBatch.from_pandas(probes)
    before, after = (get_model(run).assign(batch).to_pandas() for run in (first, edited))
    pairs = set(zip(before.cluster, after.cluster, strict=True))
    assert pairs == {(0, 0), (1, 0), (2, 2), (2, 5), (3, 3), (4, 4)}
    others = before.cluster > 2
    pd.testing.assert_frame_equal(before[others].iloc[:, :3], after[others].iloc[:, :3])
    assert (after.belief >= before.belief)[before.cluster < 2].all()
    assert all(len(set(fringe)) == len(fringe) and 1 not in fringe for fringe in after.fringe)
    model = get_model(edited)
    support = model.compute_support(batch)
    assert (model.numbers[support.argmax(axis=1)] == after.cluster).all()
    assert support.max(axis=1) == pytest.approx(after.belief, abs=1e-6)


@pytest.mark.parametrize("k", ["auto", 4])
def test_repeating_the_request_changes_nothing(edited_run, k):
    repeated = el.cluster(make_elongated_groups(), previous=edited_run, k=k, **EDITS, **QUICK)
    assert repeated.assignments.equals(edited_run.assignments)
    assert repeated.record["edits"] == edited_run.record["edits"]
    assert (repeated.record["refit"], repeated.record["next_cluster"]) == ("kept", 5)


def test_k_may_count_the_clusters_after_the_edit():
    first = el.cluster(make_groups(), k=4, **QUICK)
    merged = el.cluster(make_groups(), previous=first, merge=[[0, 1]], k=3, **QUICK)
    assert (get_labels(merged) == np.where(get_labels(first) == 1, 0, get_labels(first))).all()


def test_edits_hold_through_drifting_nights_and_a_fresh_fit(edited_run):
    run, outcomes = edited_run, set()
    for night in range(1, 7):
        rows = make_elongated_groups(shift=night)
        run = el.cluster(rows, previous=run, afresh=night == 4, **QUICK)
        outcomes.add(run.record["refit"])
        assert run.record["edits"] == edited_run.record["edits"]
        assert (get_labels(run) == get_labels(edited_run)).mean() > 0.95
        assert (get_labels(run, "level_1") == get_labels(edited_run, "level_1")).all()
    assert {"adjusted", "afresh"} <= outcomes
    assert get_model(run).given_names == {2: NAME}


def test_the_opposite_request_reverses_an_edit(first_run, edited_run):
    rows = make_elongated_groups()
    run = el.cluster(rows, previous=edited_run, split=[1], merge=[[3, 4]], rename={2: ""}, **QUICK)
    assert (get_labels(run) == np.array([1, 5, 2, 3])[get_labels(first_run)]).all()
    assert run.record["edits"]["split"] == [{"from": 1, "into": [1, 5]}]
    assert run.record["edits"]["merged"] == [{"from": [3, 4], "into": 3}]
    assert NAME not in [entry["name"] for entry in run.record["clusters"]]


def test_a_split_cluster_is_split_again_only_on_a_new_request(edited_run):
    def apply_edits(previous, **request):
        return el.cluster(make_elongated_groups(), previous=previous, **request, **QUICK)

    assert apply_edits(edited_run, split=[3, 3]).record["k"] == 5
    merged = apply_edits(edited_run, merge=[3, 2])
    assert apply_edits(merged, split=[3]).record["k"] == 4


def test_a_lapsed_edit_is_reported_and_its_request_does_not_fail_the_job(edited_run):
    rows, request = make_elongated_groups().drop(index=[2, 3]), EDITS | QUICK
    run = el.cluster(rows, previous=edited_run, max_drift=1, afresh=True, levels=[], k=2, **request)
    assert [sentence[:9] for sentence in run.record["edits"]["lapsed"]] == [
        "The name ",
        "The split",
    ]
    assert "The split of cluster 3 has lapsed" in get_warnings(run)
    assert set(get_labels(run)) == {1}
    assert "--split has no effect" in get_warnings(el.cluster(rows, previous=run, **request))


def test_an_edit_on_few_rows_keeps_the_shares_of_the_fit(first_run):
    rows = make_elongated_groups()
    run = el.cluster(rows.sample(15, random_state=0), previous=first_run, merge=[0, 1], **QUICK)
    assert el.predict(run, rows).record["drift"]["share_shift"] == 0
    with pytest.raises(el.InputError, match="merged cluster 0 has 62.5%"):
        el.cluster(rows, previous=run, max_cluster_size=0.4, **QUICK)


def test_an_edit_goes_through_the_gates(first_run):
    with pytest.raises(el.GateError, match="max_changed_share"):
        el.cluster(
            make_elongated_groups(),
            previous=first_run,
            merge=[0, 1],
            max_changed_share=0.1,
            **QUICK,
        )


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"merge": [[2, 0]]}, "cluster 0, which does not exist; the clusters are 1, 2, 3, 4"),
        ({"rename": {9: "x"}}, "cluster 9, which does not exist"),
        ({"rename": {1: NAME}}, "would both be named"),
        ({"split": [3], "previous": None}, "name an existing one"),
    ],
)
def test_an_impossible_edit_is_refused(edited_run, request_, message):
    with pytest.raises(el.InputError, match=message):
        el.cluster(make_elongated_groups(), **{"previous": edited_run} | request_ | QUICK)


def test_edits_respect_the_size_limits():
    limits = {"min_cluster_size": 50, "max_cluster_size": 0.5, **QUICK}
    first = el.cluster(make_groups(), k=4, **limits)
    with pytest.raises(el.InputError, match="62.5% of the rows, which exceeds"):
        el.cluster(make_groups(), previous=first, merge=[0, 1], **limits)
    with pytest.raises(el.InputError, match="no two parts of `min_cluster_size`"):
        el.cluster(make_groups(), previous=first, split=3, **limits)


def test_a_cluster_of_equal_rows_cannot_be_split():
    rows = pd.DataFrame({"x": [0.5, 9.5] * 20})
    with pytest.raises(el.InputError, match="Cluster 0 cannot be split"):
        el.cluster(rows, previous=el.cluster(rows, k=2), split=[0])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"merge": ["3"]}, "two or more different"),
        ({"merge": ["0,x"]}, "lists of cluster numbers"),
        ({"merge": [[0, 1], [1, 2]]}, "Cluster 1 is in more than one"),
        ({"merge": [[0, 1]], "split": [0]}, "both --merge and --split"),
        ({"split": [-1]}, "cluster numbers"),
        ({"rename": ["gold=x"]}, "needs a cluster number"),
        ({"rename": {0: "a\nb"}}, "one line"),
    ],
)
def test_invalid_edit_settings_are_refused(values, message):
    with pytest.raises(el.InputError, match=message):
        EditSettings(**values)


def test_the_command_saves_edits_for_refits_and_predictions(run_command, tmp_path):
    source, output = tmp_path / "rows.parquet", tmp_path / "out"
    make_elongated_groups().to_parquet(source, index=False)
    quick = ["--method", "tsec", "--n-members", 4, "--units", 100]
    el.cluster(source, output, k=4, levels=[2, 4], method="tsec", n_members=4, units=100)
    refit = ["cluster", source, output, "--previous", output, "--overwrite", *quick]
    result = run_command(*refit, "--rename", f"2={NAME}", "--merge", "1,0", "--split", 3)
    assert result.code == 0, result.err
    edited = pd.read_parquet(output / "assignments").sort_values("x1", ignore_index=True)
    assert run_command("predict", output, source, tmp_path / "new").code == 0
    predicted = pd.read_parquet(tmp_path / "new/assignments").sort_values("x1", ignore_index=True)
    pd.testing.assert_frame_equal(predicted, edited)
    assert sorted(set(edited.cluster)) == [1, 2, 3, 4]
    assert json.loads((output / "run.json").read_text())["edits"]["names"][0]["name"] == NAME
