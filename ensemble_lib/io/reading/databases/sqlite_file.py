"""Reading a SQLite file, in which each cell has a type of its own.

ADBC's driver takes a column's type from the first batch and fails on a later cell of another type,
so the standard library's driver is used, after a scan of the types.
"""

import sqlite3
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from ensemble_lib.core.errors import EnsembleError
from ensemble_lib.io.reading.databases.connection import FETCH_ROWS, Connection, quote_name
from ensemble_lib.preprocessing.features.number_parsing import MISSING, match_cells

_RESULT = "temp.ensemble_query_result"
_MAX_MISSING_MARKERS = 100
"""A column with more distinct strings is text without a further test."""
_INTERRUPT_CHECK_STEPS = 1_000_000
_FILE_ERRORS = ("SQLITE_BUSY", "SQLITE_CORRUPT", "SQLITE_IOERR", "SQLITE_NOTADB")


class SqliteConnection(Connection):
    product_name = "SQLite"
    driver_errors = (sqlite3.Error,)

    def __init__(self, path: str) -> None:
        super().__init__(path)
        try:
            self._connection = sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True)
        except sqlite3.Error as error:
            raise self.build_open_error(error) from None
        # Python handles a signal only while it runs Python code.
        self._connection.set_progress_handler(lambda: None, _INTERRUPT_CHECK_STEPS)

    def list_tables(self) -> list[tuple[str, ...]]:
        tables = self._connection.execute(
            "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') "
            "AND name NOT GLOB 'sqlite_*' ORDER BY name"
        ).fetchall()
        # A full-text index has shadow tables. SQLite before 3.37 ignores this pragma.
        entries = self._connection.execute("PRAGMA table_list")
        shadows = {(name,) for _, name, kind, *_ in entries if kind == "shadow"}
        return [table for table in tables if table not in shadows]

    def run_query(self, query: str) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        # Only a SELECT is valid here, so neither ATTACH nor VACUUM INTO can write another file.
        self._connection.execute(f"CREATE TABLE {_RESULT} AS {query}")
        names = [
            entry[0] for entry in self._connection.execute(f"SELECT * FROM {_RESULT}").description
        ]
        expressions, types = zip(*map(self._choose_type, map(quote_name, names)), strict=True)
        schema = pa.schema(zip(names, types, strict=True))
        cursor = self._connection.execute(f"SELECT {', '.join(expressions)} FROM {_RESULT}")
        return schema, (
            pa.record_batch(list(zip(*rows, strict=True)), schema)
            for rows in iter(lambda: cursor.fetchmany(FETCH_ROWS), [])
        )

    def _choose_type(self, column: str) -> tuple[str, pa.DataType]:
        """Return an expression that gives all cells of the quoted `column` one type, and the type.

        Among numbers, a string such as '' or 'NA' is null; any other makes the column text.
        """
        cell_types = self._select_values(f"DISTINCT typeof({column})") - {"null"}
        if "blob" in cell_types:
            return f"CAST({column} AS BLOB)", pa.binary()
        if cell_types <= {"text"} or ("text" in cell_types and self._has_words(column)):
            return f"CAST({column} AS TEXT)", pa.string()
        number = f"CASE WHEN typeof({column}) <> 'text' THEN {column} END"
        if "real" in cell_types:
            return f"CAST({number} AS REAL)", pa.float64()
        return number, pa.int64()

    def _has_words(self, column: str) -> bool:
        """Return whether `column` has a string that is not a missing-value marker."""
        strings = self._select_values(
            f"DISTINCT {column}", f"WHERE typeof({column}) = 'text' LIMIT {_MAX_MISSING_MARKERS}"
        )
        is_marker = match_cells(pa.array(list(strings)), MISSING)
        return len(strings) == _MAX_MISSING_MARKERS or not is_marker.all()

    def _select_values(self, expression: str, clauses: str = "") -> set[str]:
        rows = self._connection.execute(f"SELECT {expression} FROM {_RESULT} {clauses}")
        return {value for (value,) in rows}

    def translate_error(self, error: BaseException) -> EnsembleError:
        code = getattr(error, "sqlite_errorname", "")
        if code == "SQLITE_INTERRUPT":  # the driver discards the progress handler's exception
            raise KeyboardInterrupt
        if code == "SQLITE_FULL":
            return EnsembleError("The temporary directory is full; set TMPDIR to a larger one.")
        if code.startswith(_FILE_ERRORS):
            return self.build_open_error(error)
        return super().translate_error(error)

    def close(self) -> None:
        self._connection.close()
