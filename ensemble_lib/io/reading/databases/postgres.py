"""Reading from a PostgreSQL server, through ADBC."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.dependencies import import_sql_module
from ensemble_lib.core.errors import EnsembleError
from ensemble_lib.core.redaction import POSTGRES_PASSWORDS, collect_secrets, redact_text
from ensemble_lib.io.reading.databases.connection import Connection, quote_name, summarise_error

CONNECT_TIMEOUT_SECONDS = 30
_ARROW_TYPES = re.compile(
    r"boolean|smallint|integer|bigint|real|double precision|text|bytea|date"
    r"|timestamp with(out)? time zone|time without time zone"
)
"""The types that the driver converts; it would return most others in their wire format."""
_INTEGER_TYPES = {18: pa.int64(), 38: pa.decimal128(38)}
"""By their maximum digit count."""
_TRANSIENT_CAUSE = re.compile(r"canceling statement|deadlock detected|out of memory")
"""Errors that a retry may avoid. The driver gives no SQLSTATE for an error while streaming."""
_DRIVER_PREFIX = re.compile(r"^.*?(?:ERROR|FATAL): +|^(?:\w+: )?\[libpq\] (?:Failed [^:]*: )?")


class PostgresConnection(Connection):
    product_name = "PostgreSQL"

    def __init__(self, url: str) -> None:
        super().__init__(redact_text(url))
        driver = import_sql_module("adbc_driver_postgresql.dbapi", "Reading from PostgreSQL")
        self.driver_errors = (driver.Error, pa.ArrowException, OSError)
        self._secrets = collect_secrets({"input": url})
        self._numeric_digits: dict[int, float] = {}
        """For each NUMERIC column, the most digits so far; infinite unless all are integers."""
        try:
            self._connection = driver.connect(_normalise_url(url), autocommit=True)
        except driver.Error as error:
            raise EnsembleError(
                f"Cannot connect to {self.display_name} ({self._extract_cause(error)})."
            ) from None
        self._cursor = self._connection.cursor()

    def list_tables(self) -> list[tuple[str, ...]]:
        self._cursor.execute(
            "SELECT nspname::text, relname::text, pg_table_is_visible(c.oid) FROM pg_class c "
            "JOIN pg_namespace n ON n.oid = relnamespace "
            "WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition "
            "AND nspname !~ '^(pg_|information_schema$)' "
            "AND has_table_privilege(c.oid, 'SELECT') ORDER BY 1, 2"
        )
        return [
            (name,) if is_visible else (schema, name)
            for schema, name, is_visible in self._cursor.fetchall()
        ]

    def run_query(self, query: str) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        # The transaction is never committed, and a subquery cannot end it.
        self._cursor.executescript("BEGIN READ ONLY")
        subquery = f"(\n{query}\n) AS query"
        names = self._cursor.adbc_execute_schema(f"SELECT * FROM {subquery}").names
        aliases = [f"c{index}" for index in range(len(names))]
        subquery += f" ({', '.join(aliases)})"
        type_names = self._list_type_names(subquery, aliases)
        self._numeric_digits = {i: 0 for i, name in enumerate(type_names) if name == "numeric"}
        columns = [
            f"{_convert_column(alias, type_name)} AS {quote_name(name)}"
            for alias, type_name, name in zip(aliases, type_names, names, strict=True)
        ]
        self._cursor.execute(f"SELECT {', '.join(columns)} FROM {subquery}")
        reader = self._cursor.fetch_record_batch()
        return reader.schema, map(self._count_digits, reader)

    def _list_type_names(self, subquery: str, columns: list[str]) -> tuple[str, ...]:
        """Return the type of each column without running `subquery`; a domain gives its base."""
        types = ", ".join(f"pg_typeof(COALESCE({column}, NULL))::text" for column in columns)
        self._cursor.execute(
            f"SELECT {types} FROM (SELECT) AS one_row "
            f"LEFT JOIN (SELECT * FROM {subquery} LIMIT 0) AS no_rows ON true"
        )
        return self._cursor.fetchall()[0]

    def _count_digits(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Update `_numeric_digits`, and return `batch` unchanged."""
        for index, digit_count in self._numeric_digits.items():
            digits = pc.utf8_ltrim(batch[index], "-")
            is_integral = pc.all(pc.ascii_is_decimal(digits), min_count=0).as_py()
            max_length = pc.max(pc.binary_length(digits)).as_py() or 0
            self._numeric_digits[index] = max(digit_count, max_length if is_integral else 1e9)
        return batch

    def get_final_schema(self, schema: pa.Schema) -> pa.Schema:
        """Make each NUMERIC column a double, unless it holds only integers, which may be ids."""
        for index, digit_count in self._numeric_digits.items():
            exact_types = (type_ for limit, type_ in _INTEGER_TYPES.items() if digit_count <= limit)
            schema = schema.set(index, schema[index].with_type(next(exact_types, pa.float64())))
        return schema

    def translate_error(self, error: BaseException) -> EnsembleError:
        cause = self._extract_cause(error)
        if not self._is_connected():
            return EnsembleError(
                f"The connection to {self.display_name} was lost ({cause}); run the job again."
            )
        if _TRANSIENT_CAUSE.match(cause):
            return EnsembleError(f"PostgreSQL aborted the query ({cause}).")
        return super().translate_error(ValueError(cause))

    def _is_connected(self) -> bool:
        try:
            self._cursor.executescript("ROLLBACK")
        except self.driver_errors:
            return False
        return True

    def _extract_cause(self, error: BaseException) -> str:
        """Return the message of the server or of libpq, without the driver's additions."""
        message = summarise_error(redact_text(str(error), self._secrets))
        return _DRIVER_PREFIX.sub("", message).partition(". SQLSTATE")[0]

    def close(self) -> None:
        with suppress(*self.driver_errors):
            self._cursor.close()
        self._connection.close()


def _normalise_url(url: str) -> str:
    """Return `url` for libpq: without SQLAlchemy's driver name, and with a connection timeout.

    The password is percent-encoded, or libpq would take a part after @ or / for the host's name.
    """
    for pattern in POSTGRES_PASSWORDS:
        url = pattern.sub(lambda match: match[1] + quote(unquote(match[2]), safe=""), url)
    url = "postgresql://" + url.partition("://")[2]
    if "connect_timeout=" in url or "PGCONNECT_TIMEOUT" in os.environ:
        return url
    return f"{url}{'&' if '?' in url else '?'}connect_timeout={CONNECT_TIMEOUT_SECONDS}"


def _convert_column(column: str, type_name: str) -> str:
    """Return SQL for `column` in a type that Arrow has; most others, such as uuid, become text."""
    if type_name in ("date", "timestamp with time zone", "timestamp without time zone", "interval"):
        return f"CASE WHEN isfinite({column}) THEN {column} END"
    if _ARROW_TYPES.fullmatch(type_name.removesuffix("[]")):
        return column
    numeric_casts = {"money": "numeric::float8", "numeric[]": "float8[]"}
    text_type = "text[]" if type_name.endswith("[]") else "text"
    return f"{column}::{numeric_casts.get(type_name, text_type)}"
