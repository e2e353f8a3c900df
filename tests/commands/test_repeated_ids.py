"""An event log is recognised by an id that repeats in most rows."""

from functools import reduce

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from local_runs import QUICK_RECIPE

import ensemble_lib as el
from ensemble_lib.cli.summary import format_run_summary
from ensemble_lib.commands.repeated_ids import SKETCH_SIZE, IdSketch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROW_NUMBERS = np.arange(900)
CUSTOMERS = ROW_NUMBERS // 9 * 7 + 1_000
QUICK = {"k": 2, "method": QUICK_RECIPE}
EXPECTED = [{"column": "customer_id", "distinct": 100, "rows_per_id": 9}]


def make_orders(**ids):
    return pd.DataFrame({**ids, "amount": ROW_NUMBERS % 2 * 50 + ROW_NUMBERS % 7 / 2})


def test_the_summary_and_report_say_that_rows_were_clustered(tmp_path):
    make_orders(order_id=ROW_NUMBERS, customer_id=CUSTOMERS).to_parquet(tmp_path / "in.parquet")
    with pytest.warns(UserWarning, match="share their 'customer_id'.*aggregate"):
        run = el.cluster(tmp_path / "in.parquet", tmp_path / "out", **QUICK)
    assert run.record["repeated_ids"] == EXPECTED
    sentence = "Rows were clustered, not customers or other entities: each customer_id has about 9"
    assert sentence in "\n".join(format_run_summary(run.record, "out"))
    assert sentence in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ({"CustomerID": np.where(ROW_NUMBERS < 180, np.nan, CUSTOMERS)}, ["CustomerID"]),
        ({"user": [f"U-{number}" for number in CUSTOMERS]}, ["user"]),
        ({"user_id": CUSTOMERS + 2**62, "visit_id": ROW_NUMBERS // 3}, ["user_id", "visit_id"]),
        ({"customer_id": ROW_NUMBERS + 2**62}, []),
        ({"customer_id": ROW_NUMBERS, "store_id": ROW_NUMBERS % 25}, []),
        ({"region_id": ROW_NUMBERS % 5}, []),
        ({"zip": CUSTOMERS + 10_000}, []),
        ({"customer_id": np.where(ROW_NUMBERS < 600, 0, ROW_NUMBERS)}, []),
        ({"customer_id": np.minimum(ROW_NUMBERS, ROW_NUMBERS % 800)}, []),
    ],
)
def test_only_an_entitys_id_that_repeats_in_most_rows_is_reported(ids, expected):
    record = el.cluster(make_orders(**ids), **QUICK).record
    assert [entry["column"] for entry in record.get("repeated_ids", ())] == expected


def test_an_excluded_id_and_a_refit_are_reported_without_a_warning():
    orders = make_orders(customer_id=CUSTOMERS)
    excluded = el.cluster(orders, exclude=["customer_id"], **QUICK)
    for run in (excluded, el.cluster(orders, previous=excluded, **QUICK)):
        assert run.record["repeated_ids"] == EXPECTED
        assert not any("event log" in warning for warning in run.record["warnings"])


def test_an_index_and_the_estimator_are_covered():
    orders = make_orders(customer_id=CUSTOMERS)
    assert el.cluster(orders.set_index("customer_id"), **QUICK).record["repeated_ids"] == EXPECTED
    with pytest.warns(UserWarning, match="event log.*`exclude`"):
        model = el.EnsembleClustering(2, method=QUICK_RECIPE).fit(orders)
    assert model.summary_["repeated_ids"] == EXPECTED


def test_the_sketch_is_bounded_and_independent_of_the_batches():
    ids = np.random.default_rng(0).permutation(200_000) // 4
    whole = IdSketch.from_column(pa.array(ids))
    parts = (IdSketch.from_column(pa.array(part)) for part in np.array_split(ids, 7))
    merged = reduce(IdSketch.merge, parts, IdSketch())
    assert np.array_equal(merged.hashes, whole.hashes)
    assert merged.counts.tolist() == [4] * SKETCH_SIZE
    assert merged.estimate_distinct_count() == pytest.approx(50_000, rel=0.1)
