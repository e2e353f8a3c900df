"""Agreement of `ensemble export` with `predict`, on new rows with nulls and unseen levels.

    .ci/postgres python scripts/benchmarks/sql_export.py DATA MODELS [--engines A,B] [--every N]

DATA has the directories business (CSV) and corpus (Parquet). Each table is fitted once into MODELS,
on four fifths of its rows: a business table with the defaults, and a corpus table with k = 5.
"""

import argparse
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from adbc_driver_postgresql import dbapi

import ensemble_lib as el
from ensemble_lib.commands.export import export_output
from ensemble_lib.core.errors import EnsembleError
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.export_settings import ExportSettings
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.engines.local.local_engine import LocalEngine
from ensemble_lib.io.reading.input_reader import read_source

MAX_SCORED_ROWS = 300
CORRUPTED_ROW_SHARE = 0.1
"""Of the scored rows, about this share gets a null, and as many get an unseen level."""
ROW_INDEX = "benchmark_row_index"


def run_on_duckdb(query: str, table: pa.Table) -> pa.Table:
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("scored", table)
        return connection.sql(query).to_arrow_table()


def run_on_postgres(query: str, table: pa.Table) -> pa.Table:
    with (
        dbapi.connect(os.environ["TEST_POSTGRES_URL"]) as connection,
        connection.cursor() as cursor,
    ):
        cursor.execute("SET jit = off")
        cursor.adbc_ingest("scored", table, temporary=True)
        cursor.execute(query)
        return cursor.fetch_arrow_table()


def run_on_spark(query: str, table: pa.Table) -> pa.Table:
    from ensemble_lib.engines.spark.session import get_running_session, start_spark

    conf = {"spark.cleaner.periodicGC.interval": "30min"}  # no row groups pile up here
    spark = get_running_session() or start_spark("local[1]", conf, small=True)
    spark.createDataFrame(table).createOrReplaceTempView("scored")
    return spark.sql(query).toArrow()


RUNNERS: dict[str, Callable[[str, pa.Table], pa.Table]] = {
    "duckdb": run_on_duckdb,
    "postgres": run_on_postgres,
    "spark": run_on_spark,
}


def corrupt_cells(table: pa.Table) -> pa.Table:
    """Return `table` with some nulls, some unseen levels, and a column of row indices."""
    rng, columns = np.random.default_rng(0), {}
    text_count = sum(map(pa.types.is_string, table.schema.types))
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_string(column.type):
            is_unseen = rng.random(len(table)) < CORRUPTED_ROW_SHARE / text_count
            if pc.any(pc.match_substring_regex(column, "^[A-Za-z]{3}")).as_py():  # not a date
                column = pc.if_else(is_unseen, "an unseen level", column)
        is_null = rng.random(len(table)) < CORRUPTED_ROW_SHARE / table.num_columns
        columns[name] = pc.if_else(is_null, None, column)
    return pa.table(columns | {ROW_INDEX: np.arange(len(table))})


def measure_table(path: Path, output: Path, engines: list[str]) -> dict[str, float]:
    """Return the agreement in each engine, or NaN if the export is refused."""
    local = LocalEngine(1)
    batches = read_source(local, str(path), ReadSettings()).rows.to_engine_rows().iter_batches()
    table = pa.Table.from_batches(list(batches))
    is_fitted = np.arange(len(table)) % 5 > 0
    if not output.exists():
        el.cluster(table.filter(is_fitted), output, k="auto" if path.suffix == ".csv" else 5)
    scored = table.filter(~is_fitted)
    scored = corrupt_cells(
        scored.take(np.random.default_rng(0).permutation(len(scored))[:MAX_SCORED_ROWS])
    )
    expected, agreements = el.load_model(output).predict(scored)["cluster"].to_pylist(), {}
    for engine in engines:
        file = output.with_name(f"{output.name}.{engine}.sql")
        try:
            export_output(
                local, Progress(), str(output), str(file), ExportSettings(engine, "scored")
            )
        except EnsembleError as error:
            print(f"{path.stem} refused: {error}")
            agreements[engine] = np.nan
            continue
        result = RUNNERS[engine](file.read_text(encoding="utf-8"), scored).sort_by(ROW_INDEX)
        pairs = zip(result.columns[-1].to_pylist(), expected, strict=True)
        agreements[engine] = float(np.mean([left == right for left, right in pairs]))
    return agreements


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--engines", default=",".join(RUNNERS), help="empty only fits the models")
    parser.add_argument("--every", type=int, default=1, help="take every Nth corpus table")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    engines = list(filter(None, arguments.engines.split(",")))
    paths = sorted((arguments.data / "business").glob("[a-z]*.csv"))
    paths += sorted((arguments.data / "corpus").glob("*.parquet"))[:: arguments.every]
    results = []
    for path in paths:
        results.append(measure_table(path, arguments.models / path.stem, engines))
        print(path.stem, results[-1], flush=True)
    for engine in engines:
        shares = np.array([result[engine] for result in results])
        print(
            f"{engine}: {len(shares)} tables, {np.isnan(shares).sum()} refused, "
            f"mean {np.nanmean(shares):.3%}, lowest {np.nanmin(shares):.3%}"
        )


if __name__ == "__main__":
    main()
