"""`--extra-columns`: cluster_name, runner_up and reasons."""

import numpy as np
import pandas as pd
import pytest
from local_runs import QUICK_RECIPE

import ensemble_lib as el

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ALL_COLUMNS = ["cluster_name", "runner_up", "reasons"]
GROUPS = np.repeat([0, 1, 2], [150, 100, 50])


def make_rows(noise_columns=2):
    """Return groups 0 and 1 that differ in income, and a group 2 that differs from 1 in age."""
    rng = np.random.default_rng(0)
    noise = {f"n{index}": rng.normal(size=300) for index in range(noise_columns)}
    income, age = 12 * (GROUPS > 0), 12 * (GROUPS == 2)
    rows = pd.DataFrame({"income": rng.normal(income), "age": rng.normal(age), **noise})
    return rows.round(2)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    output = tmp_path_factory.mktemp("extra") / "out"
    options = {"method": QUICK_RECIPE, "k": 3, "scaling": "none"}
    return el.cluster(make_rows(), output, extra_columns=ALL_COLUMNS, **options)


def get_first_features(assignments):
    return assignments["reasons"].str[0].str.partition("=")[0]


def test_the_first_reason_is_what_separates_a_row_from_its_runner_up(run):
    rows = run.assignments
    assert list(rows)[-7:] == ["cluster", "belief", "core", "fringe", *ALL_COLUMNS]
    assert rows["cluster_name"].tolist() == rows["cluster"].map(run.names).tolist()
    assert set(rows["runner_up"][GROUPS != 1]) == {1}
    assert set(rows["runner_up"][GROUPS == 1]) == {0, 2}
    is_income = (rows["cluster"] == 0) | (rows["runner_up"] == 0)
    assert get_first_features(rows).tolist() == np.where(is_income, "income", "age").tolist()
    assert rows["reasons"][0][0] == f"income={rows['income'][0]}"
    assert rows["reasons"].map(len).max() == 3


def test_reasons_name_the_original_columns_after_a_projection():
    options = {"method": QUICK_RECIPE, "k": 3, "scaling": "none"}
    run = el.cluster(make_rows(140) + 50, extra_columns="reasons", **options)
    assert run._model.transformer.projection is not None
    assert set(get_first_features(run.assignments)[GROUPS == 0]) == {"income"}
    assert set(get_first_features(run.assignments)[GROUPS == 2]) == {"age"}


def test_a_missing_value_is_no_reason_and_an_unassigned_row_has_none(run):
    rows = make_rows()[-2:].reset_index(drop=True)
    rows.loc[0, "income"], rows.loc[1, :] = np.nan, np.nan
    assigned = el.predict(run, rows, extra_columns=ALL_COLUMNS).assignments
    assert [reason for reason in assigned["reasons"][0] if "income" in reason] == []
    assert assigned.loc[1, ["cluster_name", "runner_up"]].isna().all()
    assert len(assigned["reasons"][1]) == 0


def test_both_engines_write_the_same_columns(run, run_command, tmp_path):
    make_rows().to_parquet(source := tmp_path / "rows.parquet")
    options = "--extra-columns", ",".join(ALL_COLUMNS)
    assert run_command("predict", run.output, source, tmp_path / "out", *options).code == 0
    written = pd.read_parquet(tmp_path / "out/assignments")
    assert written["reasons"].map(list).equals(run.assignments["reasons"].map(list))
    assert written["runner_up"].tolist() == run.assignments["runner_up"].tolist()
    assert written["cluster_name"].tolist() == run.assignments["cluster_name"].tolist()


def test_cluster_names_are_the_keywords_of_a_described_text():
    topics = np.array(["refund money", "password login", "crash freeze"])
    rows = make_rows().assign(note=[f"my {topics[g]} problem {i}" for i, g in enumerate(GROUPS)])
    options = {"method": QUICK_RECIPE, "k": 3, "scaling": "none", "describe": "note"}
    run = el.cluster(rows, extra_columns="cluster_name", **options)
    assert "refund" in run.names[0]
    assert run.assignments["cluster_name"].tolist() == [run.names[group] for group in GROUPS]


def test_an_unknown_extra_column_is_refused():
    with pytest.raises(el.InputError, match="reasons"):
        el.cluster(make_rows(), extra_columns="reason")
