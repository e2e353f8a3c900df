"""Metadata queries and DDL on one name in Spark's catalog, through SQL alone."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple, Self
from urllib.parse import unquote

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, DataFrameWriterV2, SparkSession
from pyspark.sql.types import AtomicType, StructField

from ensemble_lib.core.quoting import quote_identifier
from ensemble_lib.core.settings.output_settings import SIGNATURE
from ensemble_lib.engines.spark.context import get_conf
from ensemble_lib.engines.spark.locations import list_input_files, resolve_location
from ensemble_lib.engines.spark.spark_table import get_column, select_columns
from ensemble_lib.engines.store import Location

_PARTITION_AND_FILE = re.compile(r"(/[^/]*=[^/]*)*/[^/]*$")
_DIRECTORY_PROVIDERS = {"avro", "csv", "hive", "json", "orc", "parquet"}
_SIGNATURE_PROPERTY = "written_by"


class TableDetails(NamedTuple):
    """The parsed output of DESCRIBE TABLE EXTENDED."""

    provider: str
    location: str
    partitioning: Sequence[str]
    """Columns, or transforms such as `days(time)`."""
    options: str
    is_managed: bool

    @property
    def is_directory_table(self) -> bool:
        """Whether the table is a plain directory of files, as in Hive, with no transaction log."""
        return self.provider in _DIRECTORY_PROVIDERS


@dataclass(frozen=True)
class CatalogEntry:
    """A table or database name, which need not exist."""

    spark: SparkSession
    name: str

    def __str__(self) -> str:
        """Return the name quoted for SQL."""
        return ".".join(map(quote_identifier, self.name.split(".")))

    @property
    def parent(self) -> Self:
        """The name without its last part: a table's database, or '' if it is unqualified."""
        return replace(self, name=self.name.rpartition(".")[0])

    def exists(self) -> bool:
        """Return whether a table or view has this name."""
        return self.spark.catalog.tableExists(str(self))

    def read_rows(self) -> DataFrame:
        return self.spark.table(str(self))

    def get_details(self, partition_clause: str = "") -> TableDetails:
        """Query the catalog for the details of the table, or of the partition in the clause."""
        lines = self.spark.sql(f"DESCRIBE TABLE EXTENDED {self} {partition_clause}").collect()

        def parse_section(title: str) -> list[tuple[str, str]]:
            start = next(
                (index for index, line in enumerate(lines) if line[0] == title), len(lines)
            )
            section = (line for line in lines[start + 1 :] if line[0] != "# col_name")
            return [
                (key, value)
                for key, value, _ in takewhile(lambda line: line[0][:2] not in ("", "# "), section)
            ]

        subject = "Partition" if partition_clause else "Table"
        metadata = dict(parse_section(f"# Detailed {subject} Information"))
        return TableDetails(
            metadata.get("Provider", "").lower(),
            metadata.get("Location", ""),
            [name.strip("`") for name, _ in parse_section("# Partition Information")]
            + [transform for _, transform in parse_section("# Partitioning")],
            metadata.get("Storage Properties", ""),
            metadata.get("Type") == "MANAGED",
        )

    def get_location(self, partition_clause: str = "") -> str:
        """Return the directory of the table or of one partition. Older Spark percent-encodes it."""
        location = self.get_details(partition_clause).location
        if "%" in location and not resolve_location(self.spark, location).exists():
            return unquote(location)
        return location

    def set_location(self, directory: str, partition_clause: str = "") -> None:
        """Point the table, or one partition, at `directory`. No file is moved."""
        self.alter(f"{partition_clause} SET LOCATION {format_sql_literal(directory)}".lstrip())

    def has_partition(self, partition_clause: str) -> bool:
        return bool(self.spark.sql(f"SHOW PARTITIONS {self} {partition_clause}").collect())

    def overwrite_partition(self, partition_clause: str, rows: DataFrame) -> None:
        """Overwrite only this partition, in any mode. It is emptied before the write."""
        view = f"ensemble_{secrets.token_hex(8)}"
        rows.createTempView(view)
        try:
            self.spark.sql(f"INSERT OVERWRITE TABLE {self} {partition_clause} SELECT * FROM {view}")
        finally:
            self.spark.catalog.dropTempView(view)

    def insert_by_name(self, rows: DataFrame) -> None:
        """Append `rows`, matching columns by name; Spark's `insertInto` matches by position."""
        select_columns(rows, self.read_rows().columns).write.insertInto(str(self))

    def get_properties(self) -> dict[str, str]:
        return {row[0]: row[1] for row in self.spark.sql(f"SHOW TBLPROPERTIES {self}").collect()}

    def has_our_signature(self) -> bool:
        """Return whether the table's properties mark it as written by this library."""
        return self.get_properties().get(_SIGNATURE_PROPERTY) == SIGNATURE

    def create_writer(
        self, rows: DataFrame, provider: str | None, properties: Mapping[str, str]
    ) -> DataFrameWriterV2:
        """Return a writer that creates this table with `properties` and our signature."""
        writer = rows.writeTo(str(self))
        for key, value in {**properties, _SIGNATURE_PROPERTY: SIGNATURE}.items():
            writer = writer.tableProperty(key, value)
        return writer.using(provider) if provider else writer

    def create(
        self, rows: DataFrame, partitioning: Sequence[str] = (), provider: str | None = None
    ) -> None:
        """Create this table from `rows`, with our signature; by default in Spark's format."""
        writer = self.create_writer(
            rows, provider or get_conf(self.spark, "spark.sql.sources.default"), {}
        )
        (writer.partitionedBy(*map(get_column, partitioning)) if partitioning else writer).create()

    def create_external(self, rows: DataFrame, provider: str, directory: str) -> None:
        """Create this table as EXTERNAL, with our signature, and write `rows` to `directory`."""
        rows.write.saveAsTable(str(self), provider, path=directory)
        self.alter(f"SET TBLPROPERTIES ({_SIGNATURE_PROPERTY} = {format_sql_literal(SIGNATURE)})")

    def create_like(self, other: Self, directory: str | None = None) -> None:
        """Create this table, empty, with the definition of `other`.

        With a `directory` the table is EXTERNAL, so dropping it deletes no file.
        """
        location = f"LOCATION {format_sql_literal(directory)}" if directory else ""
        names = self._strip_default_catalog(), other._strip_default_catalog()
        self.spark.sql(f"CREATE TABLE {names[0]} LIKE {names[1]} {location}")

    def rename(self, target: Self) -> None:
        self.alter(f"RENAME TO {target._strip_default_catalog()}")

    def exchange_names(self, new: Self, old: Self) -> None:
        """Rename this table to `old`, and `new` to this name; roll back if the latter fails."""
        try:
            self.rename(old)
            new.rename(self)
        finally:
            if old.exists() and not self.exists():
                old.rename(self)

    def alter(self, change: str) -> None:
        """Run `ALTER TABLE` on this table with the SQL clause `change`."""
        self.spark.sql(f"ALTER TABLE {self} {change}")

    def find_missing_columns(self, rows: DataFrame) -> list[StructField] | None:
        """Return the columns of `rows` that the table lacks.

        Returns None if one is not atomic, or if `rows` lacks a table column or has another type.
        """
        existing, required = (
            {(field.name, field.dataType.simpleString()): field for field in frame.schema}
            for frame in (self.read_rows(), rows)
        )
        added = [field for key, field in required.items() if key not in existing]
        is_atomic = all(isinstance(field.dataType, AtomicType) for field in added)
        return added if is_atomic and existing.keys() <= required.keys() else None

    def add_columns(self, added: Sequence[StructField]) -> None:
        """Add the fields `added` to the table's schema; do nothing if there are none."""
        if added:
            columns = ", ".join(
                f"{quote_identifier(f.name)} {f.dataType.simpleString()}" for f in added
            )
            self.alter(f"ADD COLUMNS ({columns})")

    @contextmanager
    def use_temporary_table(self) -> Iterator[Self]:
        """Yield an unused name in the same database; drop the table of that name on exit."""
        temporary = replace(self, name=f"{self.name}_{secrets.token_hex(4)}")
        try:
            yield temporary
        finally:
            if temporary.exists():
                # Iceberg alone keeps a dropped table's files, and other providers reject PURGE.
                purge = "PURGE" if temporary.get_details().provider == "iceberg" else ""
                self.spark.sql(f"DROP TABLE {temporary} {purge}")

    def get_qualified_name(self) -> list[str]:
        """Return the catalog, database and table name, in lower case."""
        catalog, parts = self.spark.catalog, self.name.split(".")
        defaults = [catalog.currentCatalog(), catalog.currentDatabase()][: max(3 - len(parts), 0)]
        return [part.lower() for part in defaults + parts]

    def _strip_default_catalog(self) -> Self:
        """Return the qualified name without `spark_catalog.`, which older commands reject."""
        return replace(
            self, name=".".join(self.get_qualified_name()).removeprefix("spark_catalog.")
        )


def format_sql_literal(text: str) -> str:
    """Return a string literal, escaped so that no character ends it or starts a ${variable}."""
    escaped = (c if c.isalnum() or ord(c) > 127 else f"\\u{ord(c):04x}" for c in text)
    return f"'{''.join(escaped)}'"


def list_table_directories(spark: SparkSession, name: str) -> list[Location]:
    """Return the directories that hold the files of a table or view; [] if it cannot be read."""
    directories: set[str] = set()
    with suppress(PySparkException):  # the reader reports this error
        files = list_input_files(spark.table(name))
        directories = {_PARTITION_AND_FILE.sub("", file) for file in files}
        if not directories:  # Iceberg names no files
            location = CatalogEntry(spark, name.replace("`", "")).get_details().location
            directories = {location} - {""}
    return [resolve_location(spark, directory) for directory in directories]
