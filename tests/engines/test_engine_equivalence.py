"""Both engines agree on tables from pandas, Polars, PyArrow and Spark, and on each other's output.

ENSEMBLE_TEST_EXAMPLES sets the number of generated tables.
"""

import os
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import ensemble_lib as el
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.engines.local.local_engine import LocalEngine
from ensemble_lib.engines.spark.context import override_conf
from ensemble_lib.engines.spark.spark_engine import SparkEngine
from ensemble_lib.io.reading.input_reader import read_source

EXAMPLE_COUNT = int(os.environ.get("ENSEMBLE_TEST_EXAMPLES", "3"))
ROWS_PER_PART = 24
NANOSECONDS = {"ms": 10**6, "us": 10**3, "ns": 1}
WRITERS = ["pandas", "polars", "pyarrow", "spark"]
NAMES = ["size", "Größe (cm)", "a.b", "back`tick", "x=1, y", "価格", " padded "]
KEY_VALUES = {
    "city": ["München", "São Paulo"],
    "store": ["007", "12"],
    "path": ["a/b=c", "50% + 1"],
    "year": [2023, 2024],
    "region": ["north", None],
}
NUMBER_TYPES = [pa.int8(), pa.uint16(), pa.int32(), pa.int64(), pa.float32(), pa.float64()]
TEXT_TYPES = [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())]


@dataclass(frozen=True)
class Part:
    """The rows that one library writes."""

    writer: str
    unit: str
    number_type: pa.DataType
    text_type: pa.DataType
    decimal_precision: int
    has_optional_column: bool


@dataclass(frozen=True)
class TableSpec:
    parts: list[Part]
    keys: list[str]
    number_name: str
    duration_name: str
    zone: str | None
    seed: int


@st.composite
def draw_table_spec(draw):
    writers = draw(st.permutations(WRITERS))[draw(st.integers(0, 2)) :]
    choices = (list(NANOSECONDS), NUMBER_TYPES, TEXT_TYPES, [5, 12, 30], [True, False])
    parts = [Part(writer, *(draw(st.sampled_from(c)) for c in choices)) for writer in writers]
    keys = draw(st.lists(st.sampled_from(list(KEY_VALUES)), max_size=2, unique=True))
    names = draw(st.permutations(NAMES))[:2]
    zone = draw(st.sampled_from([None, "UTC", "Asia/Kolkata"]))
    return TableSpec(parts, keys, *names, zone, draw(st.integers(0, 99)))


def build_part(spec, index):
    part, rng = spec.parts[index], np.random.default_rng([spec.seed, index])
    unit = "us" if part.writer == "spark" else part.unit
    row_ids = np.arange(ROWS_PER_PART) + index * ROWS_PER_PART
    groups = row_ids % 2
    nanoseconds = (groups * 600 - 60) * 10**9 + rng.integers(0, 10**10, ROWS_PER_PART)
    ticks = nanoseconds // NANOSECONDS[unit]
    amounts = [
        Decimal(int(cents)) / 100 for cents in groups * 5000 + rng.integers(0, 999, len(groups))
    ]
    columns = {
        "row_id": row_ids,
        spec.number_name: pa.array(groups * 80 + rng.integers(0, 20, len(groups))).cast(
            part.number_type
        ),
        spec.duration_name: pa.array(ticks, pa.duration(unit), mask=row_ids % 11 == 5),
        "seen": pa.array(ticks, pa.timestamp(unit, spec.zone)),
        "day": pa.array((row_ids * 9_000 - 719_162).astype(np.int32), pa.date32()),
        "colour": pa.array(np.array(["rot", "grün"])[groups]).cast(part.text_type),
        "amount": pa.array(amounts, pa.decimal128(part.decimal_precision, 2)),
        "active": groups == 1,
        "embedding": (groups[:, None] + rng.normal(0, 0.1, (len(groups), 2))).tolist(),
    }
    if part.has_optional_column:
        columns["score"] = groups + rng.normal(0, 0.1, len(groups))
    for key in spec.keys:
        columns[key] = [KEY_VALUES[key][row_id // 2 % 2] for row_id in row_ids]
    return pa.table(columns)


def write_part(spark, table, writer, keys, directory):
    if writer == "spark":
        staged = directory.with_name("staged.parquet")
        pq.write_table(table, staged)
        frame = read_source(SparkEngine(spark), str(staged), ReadSettings()).rows.frame
        with override_conf(spark, {"spark.sql.parquet.outputTimestampType": "INT96"}):
            frame.write.parquet(str(directory), mode="append", partitionBy=keys)
    elif writer == "polars":
        path = directory if keys else directory / "polars.parquet"
        pl.from_arrow(table).write_parquet(path, partition_by=keys or None)
    elif writer == "pyarrow":
        pq.write_to_dataset(table, directory, keys, basename_template="pyarrow-{i}.parquet")
    elif keys:
        frame = table.to_pandas()
        frame.to_parquet(directory, partition_cols=keys, basename_template="pandas-{i}.parquet")
    else:
        table.to_pandas().to_parquet(directory / "pandas.parquet")


def read_table(engine, path):
    rows = read_source(engine, str(path), ReadSettings()).rows
    return pa.Table.from_batches(list(rows.to_engine_rows().iter_batches())).sort_by("row_id")


def to_values(table, resolution=1):
    """Python values by column; times are integers, in multiples of `resolution` nanoseconds."""
    values = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if unit := getattr(column.type, "unit", None):
            ticks = column.cast(pa.int64()).to_pylist()
            values[name] = [tick and tick * NANOSECONDS[unit] // resolution for tick in ticks]
        else:
            values[name] = column.to_pylist()
    return values


def concatenate_values(parts, resolution):
    values = [to_values(part, resolution) for part in parts]
    return {
        name: [value for part in values for value in part.get(name, [None] * ROWS_PER_PART)]
        for name in {name for part in values for name in part}
    }


EVERY_WRITER = [
    Part("pandas", "ns", pa.int32(), TEXT_TYPES[2], 5, False),
    Part("polars", "ms", pa.float32(), TEXT_TYPES[1], 12, True),
    Part("pyarrow", "us", pa.uint16(), TEXT_TYPES[0], 30, True),
    Part("spark", "us", pa.int64(), TEXT_TYPES[0], 5, False),
]


@settings(max_examples=EXAMPLE_COUNT, phases=[Phase.explicit, Phase.generate])
@given(spec=draw_table_spec())
@example(spec=TableSpec(EVERY_WRITER, ["city"], "a.b", "Größe (cm)", "Asia/Kolkata", 0))
def test_engines_agree(spark, tmp_path_factory, spec):
    root = tmp_path_factory.mktemp("table")
    (source := root / "input").mkdir()
    parts = [build_part(spec, index) for index in range(len(spec.parts))]
    for part, table in zip(spec.parts, parts, strict=True):
        write_part(spark, table, part.writer, spec.keys, source)

    engines = {"local": LocalEngine(1), "spark": SparkEngine(spark)}
    runs = {name: el.cluster(source, root / name, k=2, engine=name) for name in engines}
    assert runs["local"].record["features"] == runs["spark"].record["features"]
    assert {spec.number_name, spec.duration_name} <= set(runs["local"].record["features"]["used"])

    outputs = []
    for writer in engines:
        for reader, engine in engines.items():
            table = read_table(engine, root / writer / "assignments")
            resolution = 1 if writer == reader == "local" else NANOSECONDS["us"]
            kept = table.drop_columns(["cluster", "belief", "core", "fringe"])
            assert to_values(kept, resolution) == concatenate_values(parts, resolution)
            outputs.append(list(to_values(table, NANOSECONDS["us"]).items()))
    assert outputs == [outputs[0]] * 4
