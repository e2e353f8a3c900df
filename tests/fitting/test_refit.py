"""A refit is stable while the data is, and changes in the run in which the data does."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import ensemble_lib as el

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
CENTRES = {"a": (0, 0, 0), "b": (9, 0, 2), "c": (0, 10, 4), "d": (10, 9, -3)}
SIZES = {"a": 400, "b": 300, "c": 250, "d": 200, "e": 35}
EVENTS = ("born", "gone", "split", "merged")
QUICK = {"method": "tsec", "n_members": 8}


def make_blobs(**moved):
    """Return deterministic rows around `CENTRES`, overridden by `moved`; None omits a cluster."""
    parts = []
    for name, centre in (CENTRES | moved).items():
        if centre is not None:
            noise = np.random.default_rng(ord(name)).normal(size=(SIZES[name], 3))
            parts.append(
                pd.DataFrame(noise + centre).add_prefix("x").rename(index=f"{name}{{}}".format)
            )
    return pd.concat(parts)


def get_labels(run):
    return run.assignments["cluster"]


def get_true_groups(rows):
    return rows.index.str[0]


def get_events(run):
    return {name: run.record["lineage"][name] for name in EVENTS if run.record["lineage"][name]}


@pytest.fixture(
    scope="module",
    params=[{}, QUICK, {"method": "bcesf", "n_members": 6, "units": 150}],
    ids=["auto", "tsec", "bcesf"],
)
def first_run(request):
    return el.cluster(make_blobs(), k=4, **request.param)


@pytest.mark.parametrize("settings", [{}, QUICK], ids=["auto", "tsec"])
def test_segments_of_unimodal_data_keep_their_rows(settings):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.lognormal(size=(800, 4))).add_prefix("x")
    start = run = el.cluster(rows, k=5, **settings)
    for step in range(3):
        rows.iloc[8 * step : 8 * step + 8] = rng.lognormal(size=(8, 4))
        run = el.cluster(rows, k=5, previous=run, seed=step)
    assert get_labels(run)[24:].equals(get_labels(start)[24:])
    assert (run.record["refit"], run.record["lineage"]["changed_share"]) == ("kept", 0)
    assert el.cluster(rows, k=5, previous=run, afresh=True).record["refit"] == "afresh"


def test_flags_and_levels_are_no_reason_to_start_afresh():
    rng = np.random.default_rng(0)
    rows = make_blobs().assign(flag=rng.random(1150) < 0.4, level=rng.choice(list("abc"), 1150))
    first_run = el.cluster(rows, k=4, **QUICK)
    assert el.cluster(rows[10:], previous=first_run).record["refit"] == "kept"


def test_borders_track_a_cluster_into_its_neighbours_previous_region(first_run):
    run = first_run
    for step in range(1, 7):
        rows = make_blobs(a=(step, 0, 0), b=(9 + step, 0, 2))
        run = el.cluster(rows, previous=run)
        assert (run.record["refit"], get_events(run)) == ("adjusted", {})
    assert get_labels(run).equals(get_labels(first_run))
    assert run.record["rows"]["core"] > 0.95 * first_run.record["rows"]["core"]
    assert (get_labels(el.predict(first_run, rows)) != get_labels(first_run)).mean() > 0.2


def make_split_blobs():
    rows = make_blobs()
    rows.iloc[:400, 2] += np.repeat([3.5, -3.5], [220, 180])
    return rows.rename(
        index=lambda name: f"z{name}" if name[0] == "a" and int(name[1:]) >= 220 else name
    )


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (make_blobs(e=(5, 5, 9)), {"born": [4]}),
        (make_blobs(e=(40, 5, 0)), {"born": [4]}),
        (make_blobs(c=None), {"gone": [2]}),
        (make_split_blobs(), {"split": [{"from": 0, "into": [0, 4]}]}),
        (make_blobs(c=(0, 0, 0)), {"merged": [{"from": [0, 2], "into": 0}]}),
    ],
    ids=["birth", "distant birth", "death", "split", "one joins another"],
)
def test_an_event_is_detected_at_once_and_changes_no_other_cluster(first_run, rows, expected):
    run = el.cluster(rows, previous=first_run)
    assert get_events(run) == expected
    truth = (
        get_true_groups(rows).str.replace("c", "a")
        if "merged" in expected
        else get_true_groups(rows)
    )
    assert adjusted_rand_score(truth, get_labels(run)) > 0.99
    others = rows.index[get_true_groups(rows).isin(["b", "d"])]
    assert get_labels(run)[others].equals(get_labels(first_run)[others])
    assert run.assignments.groupby("cluster")["core"].mean().min() > 0.8
    assert el.cluster(rows, previous=run).record["refit"] == "kept"


def test_two_clusters_that_meet_in_a_new_region_are_merged(first_run):
    run = el.cluster(make_blobs(a=(0, 5, 2), c=(0, 5, 2)), previous=first_run)
    assert get_events(run) in [
        {"merged": [{"from": [0, 2], "into": successor}]} for successor in (0, 2)
    ]


def test_clusters_that_converge_slowly_merge_once():
    run, reported = el.cluster(make_blobs(), k=4), []
    for step in range(1, 11):
        run = el.cluster(make_blobs(c=(0, 10 - step, 4 - 0.4 * step)), previous=run)
        if events := get_events(run):
            reported.append(events)
    assert reported == [{"merged": [{"from": [0, 2], "into": 0}]}]


def test_a_cluster_that_only_widens_or_shrinks_stays_one(first_run):
    rows = make_blobs().drop(index=[f"b{row}" for row in range(260)])
    rows.iloc[:400] *= 1.4
    run = el.cluster(rows, previous=first_run)
    assert get_events(run) == {} and get_labels(run).equals(get_labels(first_run)[rows.index])
    assert run.record["rows"]["far"] <= 3


def test_groups_within_a_cluster_that_were_there_before_are_no_split():
    coarse = el.cluster(make_blobs(), k=2)
    run = el.cluster(make_blobs() * 1.15, previous=coarse)
    assert (run.record["refit"], run.record["k"]) == ("adjusted", 2)


def test_an_explicit_k_is_enforced_with_a_warning(first_run):
    run = el.cluster(make_blobs(c=None), previous=first_run, k=4)
    assert run.record["k"] == 4 and "show 3 clusters" in " ".join(run.record["warnings"])
    assert el.cluster(make_blobs(e=(5, 5, 9)), previous=first_run, k=4).record["k"] == 4
    assert (
        el.cluster(make_blobs(e=(5, 5, 9)), previous=first_run, k=5).record["refit"] == "adjusted"
    )
    assert el.cluster(make_blobs(), previous=first_run, k=3).record["k"] == 3


def test_a_large_change_warns_and_can_be_gated(first_run):
    assert "changed cluster" in " ".join(
        el.cluster(make_split_blobs(), previous=first_run).record["warnings"]
    )
    with pytest.raises(el.GateError, match="max_changed_share"):
        el.cluster(make_split_blobs(), previous=first_run, max_changed_share=0.1)
    assert el.cluster(make_blobs(), previous=first_run, max_changed_share=0).record["gates"][0][
        "passed"
    ]


@pytest.mark.parametrize("broken", [np.nan, 0.0])
def test_a_run_with_a_broken_column_leaves_the_model_unchanged(first_run, broken):
    broken_run = el.cluster(make_blobs().assign(x1=broken), previous=first_run, max_drift=1)
    assert "'x1' became empty or constant" in " ".join(broken_run.record["warnings"])
    after = el.cluster(make_blobs(), previous=broken_run)
    assert after.assignments.equals(first_run.assignments)
    assert after.record["drift"]["score"] < 0.01


def test_a_feature_comes_back_after_a_fresh_fit_without_it():
    first_run = el.cluster(make_blobs(), k=4, **QUICK)
    broken_run = el.cluster(make_blobs().assign(x1=np.nan), previous=first_run, afresh=True)
    assert broken_run.record["features"]["used"] == ["x0", "x2"]
    assert el.cluster(make_blobs(), previous=broken_run).record["features"]["used"] == [
        "x0",
        "x1",
        "x2",
    ]


def test_only_settings_that_affect_the_clusters_force_a_fresh_fit():
    first_run = el.cluster(make_blobs(), k=4, feature_weight={"x0": 2}, **QUICK)

    def get_refit_record(rows=None, **settings):
        return el.cluster(
            make_blobs() if rows is None else rows, k=4, previous=first_run, **settings
        ).record

    assert (get_refit_record()["refit"], get_refit_record()["features"]["weights"]) == (
        "kept",
        {"x0": 2},
    )
    assert get_refit_record(core_belief=0.5)["refit"] == "kept"
    for change in {"scaling": "standard"}, {"exclude": ["x2"]}, {"feature_weight": {}}:
        assert get_refit_record(**change)["refit"] == "afresh"
    assert get_refit_record(make_blobs() * [1, 1000, 1], max_drift=1)["refit"] == "afresh"


def test_the_order_of_the_rows_changes_no_refit(first_run):
    rows = make_blobs(a=(1, 0, 0), e=(5, 5, 9))
    runs = [el.cluster(one, previous=first_run).assignments for one in (rows, rows[::-1])]
    assert runs[0].equals(runs[1][::-1])


@pytest.mark.parametrize("case", ["missing values", "background", "copies"])
def test_a_new_cluster_is_detected_in_difficult_data(case):
    def make_rows(seed, **born):
        rng, rows = np.random.default_rng(seed), make_blobs(**born)
        if case == "missing values":
            return rows.mask(rng.random(rows.shape) < 0.07)
        if case == "copies":
            return pd.DataFrame(
                [(CENTRES | born)[name] for name in get_true_groups(rows)]
            ).add_prefix("x")
        return pd.concat([rows, pd.DataFrame(rng.uniform(-9, 19, (200, 3)), columns=rows.columns)])

    first_run = el.cluster(make_rows(0), k=4, noise=case == "background")
    assert get_events(el.cluster(make_rows(1), previous=first_run)) == {}
    assert get_events(el.cluster(make_rows(1, e=(10, 9, 9)), previous=first_run)) == {"born": [4]}


def test_removing_a_cluster_respects_min_k():
    first_run = el.cluster(make_blobs(), min_k=4)
    assert el.cluster(make_blobs(c=None), previous=first_run).record["k"] == 4
