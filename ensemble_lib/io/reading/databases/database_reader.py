"""Reading a database's only table, or the result of `--query`, as a job's input."""

import re
from contextlib import closing
from functools import partial

import pyarrow as pa

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.quoting import format_truncated_list
from ensemble_lib.engines.base import Engine, unify_schemas
from ensemble_lib.engines.local.local_engine import LocalEngine
from ensemble_lib.engines.local.local_table import LocalRows
from ensemble_lib.engines.rows import Rows
from ensemble_lib.io.reading.databases.connection import Connection, quote_name
from ensemble_lib.io.reading.databases.duckdb_file import DuckDbConnection
from ensemble_lib.io.reading.databases.postgres import PostgresConnection
from ensemble_lib.io.reading.databases.snapshot import Snapshot, simplify_schema
from ensemble_lib.io.reading.databases.sqlite_file import SqliteConnection
from ensemble_lib.io.reading.formats import DUCKDB, POSTGRES, SQLITE
from ensemble_lib.io.reading.source import Source

_CONNECTIONS: dict[str, type[Connection]] = {
    DUCKDB: DuckDbConnection,
    POSTGRES: PostgresConnection,
    SQLITE: SqliteConnection,
}
_MAX_LISTED_TABLES = 20
_COMMENT = r"--[^\n]*+|/\*(?s:.*?)\*/"
_TRAILING_SEMICOLON = re.compile(rf"""('[^']*'|"[^"]*"|{_COMMENT})|;(?:[\s;]|{_COMMENT})*+\Z""")
"""Group 1 matches what may hold a semicolon of its own."""


def read_database(engine: Engine, format_name: str, address: str, query: str | None) -> Source:
    """Run `query` once on the database at `address`, an absolute path or a URL.

    Raises InputError if the query is invalid, or is None and the database has several tables.
    """
    metadata = {"format": format_name}
    with closing(_CONNECTIONS[format_name](address)) as connection:
        try:
            if query is None:
                table = _find_only_table(connection)
                metadata["table"] = _format_table_name(table)
                query = f"SELECT * FROM {'.'.join(map(quote_name, table))}"
            # The readers make it a subquery.
            statement = _TRAILING_SEMICOLON.sub(lambda match: match[1] or "", query)
            schema, batches = connection.run_query(statement)
            unify_schemas([schema])  # raises for duplicate names, as a join may have
            snapshot = Snapshot.from_batches(schema, batches)
        except connection.driver_errors as error:
            if isinstance(error, OSError) and error.errno and error.strerror:  # the snapshot file
                raise
            raise connection.translate_error(error) from None
        schema = connection.get_final_schema(simplify_schema(schema))
    # No later change of the database can affect the snapshot.
    return Source(_to_rows(engine, snapshot, schema), metadata=metadata, check_files=lambda: None)


def _find_only_table(connection: Connection) -> tuple[str, ...]:
    tables = connection.list_tables()
    if len(tables) == 1:
        return tables[0]
    if not tables:
        raise InputError(f"{connection.display_name} has no table.")
    names = list(map(_format_table_name, tables))
    raise InputError(
        f"{connection.display_name} has {len(names):,} tables "
        f"({format_truncated_list(names, _MAX_LISTED_TABLES)}); choose the rows with --query "
        f"{f'SELECT * FROM {names[0]}'!r}."
    )


def _format_table_name(table: tuple[str, ...]) -> str:
    """Join the parts of `table`, quoting those that are not lower-case identifiers."""
    return ".".join(
        part if part.isidentifier() and part.islower() else quote_name(part) for part in table
    )


def _to_rows(engine: Engine, snapshot: Snapshot, schema: pa.Schema) -> Rows:
    """Return the snapshot as `engine`'s rows; Spark receives them through the driver's memory."""
    read = partial(snapshot.read_columns, schema)
    if isinstance(engine, LocalEngine):
        return LocalRows(schema, read, engine.runner, snapshot.row_count)
    return engine.from_arrow(pa.Table.from_batches(read(schema.names), schema))
