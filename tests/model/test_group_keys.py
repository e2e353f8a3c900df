from datetime import date, datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from ensemble_lib.model.group_keys import compute_sort_key, factorise_keys, get_key_type
from ensemble_lib.reporting.explanation.group_sql import format_group_condition
from ensemble_lib.reporting.explanation.records import convert_to_standard_quotes

COLUMNS = [
    (pa.array([7, None, 2**62 + 1]), ["7", None, "4611686018427387905"]),
    (pa.array([7.0, float("nan"), None, -0.0, 1e-7]), ["7", None, None, "0", "0.0000001"]),
    (pa.array([0.1, 70], pa.float32()), ["0.1", "70"]),
    (pa.array([Decimal("7.00"), Decimal("0.10")]), ["7", "0.1"]),
    (pa.array(["007", "", None, "a'`\\"]).dictionary_encode(), ["007", "", None, "a'`\\"]),
    (pa.array([True, False]), ["true", "false"]),
    (pa.array([date(2026, 1, 31), None]), ["2026-01-31", None]),
    (
        pa.array([datetime(2026, 1, 31), datetime(2026, 1, 31, 9)], pa.timestamp("ns")),
        ["2026-01-31", "2026-01-31 09:00:00"],
    ),
]


@pytest.mark.parametrize(("column", "expected"), COLUMNS)
def test_keys_are_canonical_text_whose_condition_selects_their_rows(column, expected):
    keys, indices = factorise_keys([column])
    assert [keys[index][0] for index in indices] == expected
    assert len(keys) == len(set(expected))
    rows = pa.table({"key": column, "code": indices})  # noqa: F841
    for index, key in enumerate(keys):
        condition = format_group_condition(["key"], [get_key_type(column.type)], key)
        query = f"SELECT code FROM rows WHERE {convert_to_standard_quotes(condition)}"
        assert duckdb.sql(query).fetchall() == [(index,)] * expected.count(key[0])


def test_composite_keys_are_distinct_and_sort_numerically_with_null_last():
    keys, _ = factorise_keys([pa.array(["a,b", "a", "a", "a"]), pa.array([1, None, 10, 9])])
    assert sorted(keys, key=compute_sort_key) == [
        ("a", "9"),
        ("a", "10"),
        ("a", None),
        ("a,b", "1"),
    ]
