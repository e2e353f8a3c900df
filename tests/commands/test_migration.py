"""`--id-column`: previous_cluster, the from/to table and its gate."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from local_runs import QUICK_RECIPE

import ensemble_lib as el
from ensemble_lib.engines.base import JoinOptions, RepeatedKeyError
from ensemble_lib.engines.local import key_join
from ensemble_lib.engines.local.local_engine import LocalEngine

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUICK = {"method": QUICK_RECIPE, "k": 3}


def make_customers(ids, groups):
    rng = np.random.default_rng(len(ids))
    noise = rng.normal(size=(2, len(ids)))
    return pd.DataFrame({"key": ids, "x": 9 * groups + noise[0], "y": 9 * (groups % 2) + noise[1]})


FIRST = make_customers(np.arange(300), np.repeat([0, 1, 2], [130, 100, 70]))
# Customers 0 to 19 leave, 20 to 29 move to group 2, and 300 to 304 arrive in group 1.
SECOND = make_customers(np.arange(20, 305), np.repeat([2, 0, 1, 2, 1], [10, 100, 100, 70, 5]))
SECOND = SECOND.sample(frac=1, random_state=0)
EXPECTED = {
    "matched": 280,
    "arrived": 5,
    "departed": 20,
    "moved": 10,
    "moved_share": round(10 / 280, 6),
    "counts": [
        {"from": 0, "to": 0, "rows": 100},
        {"from": 0, "to": 2, "rows": 10},
        {"from": 1, "to": 1, "rows": 100},
        {"from": 2, "to": 2, "rows": 70},
    ],
    "arrivals": [{"to": 1, "rows": 5}],
    "departures": [{"from": 0, "rows": 20}],
}


def get_migration(record):
    return {key: record["migration"][key] for key in EXPECTED}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    output = tmp_path_factory.mktemp("migration") / "first"
    return el.cluster(FIRST, output, id_column="key", keep=["x"], **QUICK)


def test_the_id_is_written_and_is_no_feature(first_run):
    assert first_run.record["features"]["used"] == ["x", "y"]
    assert first_run.record["features"]["left_out"] == {"key": "an id"}
    assert list(first_run.assignments) == ["key", "x", "cluster", "belief", "core", "fringe"]


def test_the_table_is_exact_and_rows_keep_their_order(first_run, run_command, tmp_path):
    SECOND.to_csv(source := tmp_path / "second.csv", index=False)
    options = "--id-column", "key", "--output-format", "csv", "--max-migration-share", 0.1
    result = run_command("predict", first_run.output, source, tmp_path / "out", *options)
    assert result.code == 0, result.err
    assert get_migration(json.loads((tmp_path / "out/run.json").read_text())) == EXPECTED
    rows = pd.read_csv(tmp_path / "out/assignments/assignments.csv")
    expected = rows["key"].map(first_run.assignments.set_index("key")["cluster"])
    assert rows["key"].tolist() == SECOND["key"].tolist()
    assert rows["previous_cluster"].equals(expected)
    assert "10 of 280 entities (3.6%) changed cluster" in result.out


def test_a_refit_inherits_the_id_and_replaces_the_output_that_it_joins(tmp_path):
    options = {"previous": tmp_path / "out", "overwrite": True, **QUICK}
    first = el.cluster(FIRST, tmp_path / "out", id_column="key", **options)
    assert first.assignments["previous_cluster"].isna().all()
    assert "migration" not in first.record
    second = el.cluster(SECOND, tmp_path / "out", **options)
    assert get_migration(second.record) == EXPECTED
    assert second.assignments["previous_cluster"].isna().equals(SECOND["key"] >= 300)
    assert "input_previous_cluster" not in second.assignments


def test_shuffled_ids_trip_the_gate_although_the_models_agree(first_run):
    shuffled = FIRST.assign(key=np.random.default_rng(0).permutation(300))
    run = el.cluster(shuffled, previous=first_run, **QUICK)
    assert run.record["lineage"]["changed_share"] == 0
    assert run.record["migration"]["moved_share"] > 0.5
    with pytest.raises(el.GateError, match="share of entities that changed cluster"):
        el.cluster(shuffled, previous=first_run, max_migration_share=0.2, **QUICK)


def test_the_gate_fails_if_no_id_matches(first_run):
    rows = FIRST.assign(key=FIRST["key"] + 1000)
    with pytest.raises(el.GateError):
        el.predict(first_run, rows, id_column="key", max_migration_share=0.2)


@pytest.mark.parametrize(
    ("output_format", "format_first", "format_second"),
    [
        ("csv", "@{}".format, "@{}".format),
        ("csv", "c{:<6}".format, "c{:<6}".format),
        ("csv", "{:05}".format, "{:05}".format),
        ("xlsx", int, float),
        ("parquet", int, str),
    ],
)
def test_ids_match_across_formats_and_types(
    first_run, tmp_path, output_format, format_first, format_second
):
    first = FIRST.assign(key=FIRST["key"].map(format_first))
    el.predict(first_run, first, tmp_path / "day", output_format=output_format)
    second = SECOND.assign(key=SECOND["key"].map(format_second))
    run = el.predict(first_run, second, previous=tmp_path / "day", id_column="key")
    assert get_migration(run.record) == EXPECTED


def test_weights_count_in_the_share_and_an_unassigned_row_has_moved(first_run):
    rows = FIRST.assign(w=np.where(FIRST["key"] < 10, 29, 1))
    rows.loc[:9, ["x", "y"]] = np.nan
    migration = el.predict(first_run, rows, id_column="key", row_weight="w").record["migration"]
    assert migration["counts"][0] == {"from": 0, "to": None, "rows": 10}
    assert migration["moved_share"] == 0.5


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (FIRST.replace({"key": {8: 7}}), {"id_column": "key"}, "repeats the id 7 in the input"),
        (FIRST, {"id_column": "customer"}, "It is named in `id_column`"),
        (FIRST, {"id_column": "x"}, "holds fractions"),
        (FIRST, {"id_column": "key", "features": ["key", "x"]}, "never a feature"),
        (FIRST, {"max_migration_share": 0.1}, "add `id_column`"),
    ],
)
def test_unusable_ids_are_refused(rows, settings, message):
    with pytest.raises(el.InputError, match=message):
        el.cluster(rows, **settings, **QUICK)


def test_each_engine_finds_a_repeated_key_in_the_lookup(engine):
    rows = engine.from_arrow(pa.table({"id": ["a", "b", None, None]}))
    lookup = engine.from_arrow(pa.table({"key": ["a", "a"], "value": pa.array([1, 2], "int32")}))
    with pytest.raises(RepeatedKeyError) as raised:
        engine.join_by_key(rows, "id", lookup, "found", JoinOptions(4, False, False))
    assert (raised.value.key, raised.value.is_in_lookup) == ("a", True)


@pytest.mark.parametrize("key_type", [pa.int64(), pa.string()])
def test_the_local_join_is_exact_over_many_partitions_and_batches(monkeypatch, key_type):
    monkeypatch.setattr(key_join, "PARTITION_ROWS", 10_000)
    engine, keys = LocalEngine(2), np.random.default_rng(0).permutation(300_000) - 50
    rows = pa.table({"id": pa.array(keys, mask=keys % 10 == 0).cast(key_type)})
    known = np.arange(-50, 200_000)
    values = pa.array(known % 7, pa.int32(), mask=known % 7 == 6)
    lookup = engine.from_arrow(pa.table({"key": pa.array(known).cast(key_type), "value": values}))
    joined = engine.join_by_key(
        engine.from_arrow(rows), "id", lookup, "found", JoinOptions(0, True, False)
    )
    found = pa.Table.from_batches(joined.iter_batches())["found"].fill_null(-2).to_numpy()
    expected = np.where(keys % 7 == 6, -1, keys % 7)
    assert np.array_equal(found, np.where((keys % 10 == 0) | (keys >= 200_000), -2, expected))
