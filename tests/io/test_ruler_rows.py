"""A separator row below the header is skipped and counted."""

import pyarrow as pa
import pytest

from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.engines.local.local_engine import LocalEngine
from ensemble_lib.io.reading.input_reader import read_source

ROWS = [{"name": f"n{i}", "x": i + 0.5, "count": 3 * i} for i in range(8)]
CSV_ROW = "{name},{x},{count}"
BAR_ROW = "| {name} | {x} | {count} |"
BORDER = "+------+-----+-------+"
# The lines above the data, the format of a data row, the footer, and the expected skip count.
FORMATS = {
    "single dashes": ("name,x,count\n,-,-", CSV_ROW, "", 1),
    "equal dashes": ("name,x,count\n---,---,---", CSV_ROW, "", 1),
    "equals signs": ("name,x,count\n================", CSV_ROW, "", 1),
    "units first": ("name,x,count\n,cm,kg\n---,---,---", CSV_ROW, "", 2),
    "units last": ("name,x,count\n---,---,---\n,cm,kg", CSV_ROW, "", 2),
    "sqlcmd -s,": ("name,x,count\n----,-,-----", CSV_ROW, "\n(8 rows affected)\n", 2),
    "sqlcmd": ("name x   count\n---- --- -----", "{name}   {x} {count:>5}", "", 1),
    "psql": (f" name | x | count\n{BORDER[1:-1]}", " {name} | {x} | {count}", "(8 rows)\n", 2),
    "markdown": ("| name | x | count |\n|:---|---:|:-:|", BAR_ROW, "", 1),
    "mysql": (f"{BORDER}\n| name | x | count |\n{BORDER}", BAR_ROW, f"{BORDER}\n", 3),
}


def read_text(tmp_path, text):
    (path := tmp_path / "table.csv").write_text(text)
    source = read_source(LocalEngine(1), str(path), ReadSettings())
    return pa.Table.from_batches(
        list(source.rows.to_engine_rows().iter_batches())
    ).to_pylist(), source


@pytest.mark.parametrize("format_name", FORMATS)
def test_a_ruler_is_skipped_and_counted(tmp_path, format_name):
    header, row_format, footer, expected_count = FORMATS[format_name]
    lines = [header, *(row_format.format(**row) for row in ROWS), footer]
    rows, source = read_text(tmp_path, "\n".join(lines))
    assert rows == ROWS
    assert source.metadata["skipped"]["titles"] == expected_count
    assert not source.warnings


def test_a_ruler_is_skipped_in_a_table_without_numbers(read_rows, tmp_path):
    (path := tmp_path / "table.csv").write_text("size,colour\n----,------\nlow,red\nhigh,blue\n")
    assert read_rows(path).to_pydict() == {"size": ["low", "high"], "colour": ["red", "blue"]}


def test_a_ruler_does_not_replace_a_header_with_an_empty_name(tmp_path):
    rows, _ = read_text(tmp_path, ",x,y\n---,---,---\n" + "a,1.5,2\n" * 4)
    assert rows == [{"_c0": "a", "x": 1.5, "y": 2}] * 4


def test_dashes_that_are_values_are_kept(tmp_path):
    rows, _ = read_text(tmp_path, "a,b\n" + "-,-\n+,-\n-,+\n+,+\n" * 3)
    assert (len(rows), rows[0]) == (12, {"a": "-", "b": "-"})


def test_a_later_row_of_dashes_is_a_row_of_missing_values(tmp_path):
    rows, _ = read_text(tmp_path, "x,y\n-,-\n1.5,2\n-,-\n2.5,3\n3.5,4\n")
    assert [row["x"] for row in rows] == [1.5, None, 2.5, 3.5]
