"""Type and decimal mark inference for CSV columns."""

import pyarrow as pa
import pytest

from ensemble_lib.core.errors import InputError
from ensemble_lib.io.reading.cell_types import detect_cell_formats, select_converters

SQL_TYPE_NAMES = {"int64": "bigint", "bool": "boolean", "date32[day]": "date"}


def select_converter(cells, *others, delimiter=";", decimal=None):
    """Return the converter for `cells`, in a file whose other columns are `others`."""
    columns = {str(i): detect_cell_formats(pa.array(c)) for i, c in enumerate([cells, *others])}
    return select_converters(columns, decimal, delimiter)["0"]


def infer_type(cells):
    data_type = str(select_converter(cells).type)
    return SQL_TYPE_NAMES.get(data_type, data_type)


def parse_cells(cells, *others, **options):
    return select_converter(cells, *others, **options).convert_cells(pa.array(cells))


@pytest.mark.parametrize(
    ("cells", "type_name"),
    [
        (["1", "-20", "NA", "?", "", None], "bigint"),
        (["1", "2.5", "1e3", "inf"], "double"),
        (["1,234,567", "12"], "bigint"),
        (["5%", "12.5 %"], "double"),
        (["True", "FALSE", "NA"], "boolean"),
        (["2024-02-29", None], "date"),
        (["2023-02-29"], "string"),
        (["007", "12"], "string"),
        (["007", "1.5"], "string"),
        (["1" * 19, "5"], "string"),
        (["+4930123456"], "string"),
        (["1" * 19], "string"),
        (["1", "2", "three"], "string"),
        (["1.5", "2,5"], "string"),
        (["5%", "0.05"], "string"),
        (["$5", "€5"], "string"),
        (["1.2.3", "1.5"], "string"),
        (["0x1F", "1d"], "string"),
    ],
)
def test_a_column_gets_a_type_only_if_every_cell_fits(cells, type_name):
    assert infer_type(cells) == type_name
    assert infer_type(cells[-1:] * 200 + cells) == infer_type(cells[:1] * 200 + cells) == type_name


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "2.5"], [1, 2.5]),
        (["5%", "12.5 %"], [5, 12.5]),
        (["1,234,567", "12"], [1_234_567, 12]),
        (["3,25", "4"], [3.25, 4]),
        (["1.234,5"], [1234.5]),
        (["1\u00a0200,5"], [1200.5]),
        (["1,250", "0,125"], [1.25, 0.125]),
    ],
)
def test_the_decimal_mark_is_detected(cells, expected):
    assert parse_cells(cells) == pa.array(expected)


def test_other_columns_or_the_setting_resolve_an_ambiguous_mark():
    assert parse_cells(["1,250"], ["3,5"]) == pa.array([1.25])
    assert parse_cells(["1,250"], ["3.5"]) == pa.array([1250])
    assert parse_cells(["1.250", "950"], ["3,5"]) == pa.array([1250, 950])
    assert parse_cells(["1,250"], decimal="comma") == pa.array([1.25])
    assert parse_cells(["1.250", "950"], delimiter=",") == pa.array([1.25, 950])


@pytest.mark.parametrize(
    ("columns", "delimiter"),
    [([["1,250"]], ";"), ([["1.250", "950"]], ";"), ([["1.250"], ["1,2"]], ",")],
)
def test_an_ambiguous_mark_is_refused(columns, delimiter):
    with pytest.raises(InputError, match=r"1[.,]250 may have a decimal mark.*--decimal"):
        select_converter(*columns, delimiter=delimiter)
