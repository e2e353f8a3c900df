"""Both engines derive the same partition keys."""

import datetime
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.io.reading.input_reader import read_source
from ensemble_lib.preprocessing.features.candidate_columns import select_columns

CITIES = {
    quote("München"): "München",
    "MÃ¼nchen": "MÃ¼nchen",
    quote("東京 a/b=c", safe=""): "東京 a/b=c",
    "a+b 5%": "a+b 5%",
    "%2541": "%41",
    "__HIVE_DEFAULT_PARTITION__": None,
}


def write_file(directory, **columns):
    directory.mkdir(parents=True)
    pq.write_table(pa.table(columns), directory / "city=0.parquet")
    return directory / "city=0.parquet"


def test_escaped_values_are_decoded_as_utf8(read_rows, tmp_path):
    for index, name in enumerate(CITIES):
        write_file(tmp_path / f"city={name}/at=2024-01-31 02%3A30%3A00/store=007", x=[index])
    timestamp = datetime.datetime(2024, 1, 31, 2, 30)
    assert read_rows(tmp_path).sort_by("x").to_pylist() == [
        {"x": index, "city": city, "at": timestamp, "store": "007"}
        for index, city in enumerate(CITIES.values())
    ]


@pytest.mark.parametrize("engine", ["spark"], indirect=True)
def test_where_selects_and_prunes_by_decoded_value(engine, tmp_path):
    files = [write_file(tmp_path / f"city={name}", x=[i]) for i, name in enumerate(CITIES)]
    source = read_source(engine, str(tmp_path), ReadSettings(where="city = 'München' AND x < 9"))
    for file in files[1:]:
        file.unlink()
    assert [row.x for row in engine.to_frame(source.rows).collect()] == [0]


@pytest.mark.parametrize("stored_in_all_files", [True, False])
def test_a_key_stored_in_the_files_is_no_feature(engine, tmp_path, stored_in_all_files):
    write_file(tmp_path / "shop=1", shop=[1], x=[0.5])
    write_file(tmp_path / "shop=2", **({"shop": [2]} if stored_in_all_files else {}), x=[1.5])
    rows = read_source(engine, str(tmp_path), ReadSettings()).rows
    assert select_columns(rows.schema, ColumnSettings()).left_out == {"shop": "a partition key"}
    table = pa.Table.from_batches(rows.to_engine_rows().iter_batches()).sort_by("x")
    assert table.equals(pa.table({"shop": [1, 2], "x": [0.5, 1.5]}))


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("a.csv", ["shop,x\n1,0.5\n", "x\n1.5\n"]),
        ("a.json", ['{"shop": 1, "x": 0.5}', '{"x": 1.5}']),
    ],
)
def test_a_key_stored_in_text_files_is_no_feature(engine, tmp_path, name, texts):
    for shop, text in enumerate(texts, 1):
        (tmp_path / f"shop={shop}").mkdir()
        (tmp_path / f"shop={shop}" / name).write_text(text)
    rows = read_source(engine, str(tmp_path), ReadSettings()).rows
    assert select_columns(rows.schema, ColumnSettings()).left_out == {"shop": "a partition key"}
    table = pa.Table.from_batches(rows.to_engine_rows().iter_batches()).sort_by("x")
    assert table.to_pydict() == {"shop": [1, 2], "x": [0.5, 1.5]}


def test_a_column_named_like_sparks_metadata_column(read_rows, tmp_path):
    write_file(tmp_path / "day=1", _metadata=["a"])
    assert read_rows(tmp_path).to_pylist() == [{"_metadata": "a", "day": 1}]
