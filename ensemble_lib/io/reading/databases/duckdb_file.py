"""Reading a DuckDB file."""

import re
from collections.abc import Iterator
from tempfile import TemporaryDirectory

import pyarrow as pa

from ensemble_lib.core.dependencies import import_sql_module
from ensemble_lib.core.errors import EnsembleError
from ensemble_lib.io.reading.databases.connection import FETCH_ROWS, Connection, quote_name

_READING_STATEMENTS = (["SELECT"], ["MULTI"])
"""A PIVOT is a MULTI statement."""
_UNSUPPORTED_TYPE = re.compile(r"\b(UNION\(|BIGNUM\b|VARIANT\b)|^BIT$|.INTERVAL|INTERVAL.")
"""Types that Parquet lacks; an interval is converted later, unless it is nested."""


class DuckDbConnection(Connection):
    product_name = "DuckDB"

    def __init__(self, path: str) -> None:
        super().__init__(path)
        duckdb = import_sql_module("duckdb", "Reading a DuckDB file")
        self.driver_errors = (duckdb.Error, pa.ArrowException, OSError)
        self._spill_directory = TemporaryDirectory()
        try:
            # An instance of its own, as the caller may have the file open with other settings.
            self._connection = duckdb.connect(
                config={
                    "autoinstall_known_extensions": False,
                    "autoload_known_extensions": False,
                    "temp_directory": self._spill_directory.name,
                },
            )
            literal, name = path.replace("'", "''"), "input_database"
            self._connection.execute(f"ATTACH '{literal}' AS {name} (READ_ONLY); USE {name}")
            # READ_ONLY protects only this file. This also blocks other files and the network.
            self._connection.execute("SET enable_external_access = false")
            self._connection.execute("SET enable_progress_bar = false")
        except duckdb.Error as error:
            self._spill_directory.cleanup()
            raise self.build_open_error(error) from None

    def list_tables(self) -> list[tuple[str, ...]]:
        tables = self._connection.execute(
            "SELECT table_schema, table_name FROM information_schema.tables ORDER BY ALL"
        ).fetchall()
        return [table[1:] if table[0] == "main" else table for table in tables]

    def run_query(self, query: str) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        statements = self._connection.extract_statements(query)
        if (kinds := [statement.type.name for statement in statements]) not in _READING_STATEMENTS:
            raise self.translate_error(ValueError(f"found {', '.join(kinds) or 'no statement'}"))
        result = self._connection.sql(query)
        columns = [
            f"{_convert_column(f'#{position}', str(data_type))} AS {quote_name(name)}"
            for position, (name, data_type) in enumerate(
                zip(result.columns, result.types, strict=True), 1
            )
        ]
        reader = result.project(", ".join(columns)).to_arrow_reader(FETCH_ROWS)
        return reader.schema, iter(reader)

    def translate_error(self, error: BaseException) -> EnsembleError:
        if str(error).startswith("IO Error"):
            return self.build_open_error(error)
        return super().translate_error(error)

    def close(self) -> None:
        self._connection.close()
        self._spill_directory.cleanup()


def _convert_column(column: str, type_name: str) -> str:
    """Return SQL for `column` with NULL for an infinite date, and text for an unsupported type."""
    if re.fullmatch(r"DATE|TIMESTAMP[\w ]*", type_name):
        return f"CASE WHEN isfinite({column}) THEN {column} END"
    return f"{column}::VARCHAR" if _UNSUPPORTED_TYPE.search(type_name) else column
