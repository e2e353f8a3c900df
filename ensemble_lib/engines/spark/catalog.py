"""Writes assignments to a catalog table (--output-table)."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_
from typing import Self

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.output_settings import AssignmentSettings
from ensemble_lib.core.settings.read_settings import CATALOG_PREFIX
from ensemble_lib.engines.spark import directory_tables
from ensemble_lib.engines.spark.catalog_entry import CatalogEntry, list_table_directories
from ensemble_lib.engines.spark.spark_errors import get_first_sentence, is_transient
from ensemble_lib.engines.spark.spark_table import get_column
from ensemble_lib.engines.spark.spark_types import to_spark_schema
from ensemble_lib.engines.store import Location
from ensemble_lib.model.assignment.row_assignments import RESULT_SCHEMA

_NAME = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
_LEVEL = re.compile(r"level_\d+")
_DELTA_MANAGED_PROPERTY = re.compile(
    r"delta\.(min\w+Version|feature\..+|columnMapping\.maxColumnId)"
)


@dataclass(frozen=True)
class CatalogTable:
    """The output table, and the partition of it to replace; empty for the whole table."""

    entry: CatalogEntry
    partition: Mapping[str, str]

    @classmethod
    def from_settings(
        cls, spark: SparkSession, settings: AssignmentSettings, source: str
    ) -> Self | None:
        """Return the output table, or None if none is set. Raise if it is the input `source`."""
        if settings.output_table is None:
            return None
        name = settings.output_table.removeprefix(CATALOG_PREFIX).replace("`", "")
        if not _NAME.fullmatch(name):
            raise InputError(f"{name!r} is not a valid table name; use db.name, in letters and _.")
        entry = CatalogEntry(spark, name)
        source_name = source.removeprefix(CATALOG_PREFIX).replace("`", "")
        if (
            source.startswith(CATALOG_PREFIX)
            and CatalogEntry(spark, source_name).get_qualified_name() == entry.get_qualified_name()
        ):
            raise InputError(f"The table {name} is the input; choose another --output-table.")
        return cls(entry, settings.partition)

    @property
    def name(self) -> str:
        return self.entry.name

    def check_writable(self, overwrite: bool, inputs: Iterable[Location] = ()) -> None:
        """Raise InputError if the write would destroy data that the user did not ask to replace."""
        entry, database = self.entry, self.entry.parent
        with self._translate_errors():
            if database.name and not entry.spark.catalog.databaseExists(str(database)):
                raise InputError(f"There is no database {database.name!r}; create it first.")
            if not entry.exists():
                return
            partitioning = entry.get_details().partitioning
        directories = list_table_directories(entry.spark, str(entry))
        resolved = {directory.resolve_symlinks() for directory in directories}
        if resolved & {directory.resolve_symlinks() for directory in inputs}:
            raise InputError(f"The table {self.name} is the input; choose another --output-table.")
        if {name.lower() for name in partitioning} != {name.lower() for name in self.partition}:
            layout = (
                f"partitioned by {', '.join(partitioning)}" if partitioning else "not partitioned"
            )
            raise InputError(f"The table {self.name} is {layout}; make --partition match.")
        if self.partition:
            return
        if not entry.has_our_signature():
            raise InputError(
                f"The table {self.name} was not written by ensemble-lib and cannot be overwritten; "
                "choose another --output-table."
            )
        if not overwrite:
            raise InputError(f"The table {self.name} exists; add --overwrite to replace it.")

    def dry_run_write(
        self, rows: DataFrame, levels: bool = False, results: pa.Schema = RESULT_SCHEMA
    ) -> None:
        """Write zero rows, to raise before the fit what the catalog would reject after it.

        For a new table, it also deletes a killed run's uncommitted files from the table's
        directory. `rows` has the input's kept columns, to which the pass adds `results`. With
        `levels`, the fit adds an unknown number of columns.
        """
        fields = to_spark_schema(results)
        rows = rows.withColumns({f.name: sql.lit(None).cast(f.dataType) for f in fields})
        entry, exists = self.entry, self.entry.exists()
        if exists and levels:
            level_names = filter(_LEVEL.fullmatch, entry.read_rows().columns)
            rows = rows.withColumns(dict.fromkeys(level_names, sql.lit(0)))
        empty_rows = self._add_partition_columns(rows).limit(0)
        with self._translate_errors():
            if not exists:
                with entry.use_temporary_table() as trial:
                    trial.create(empty_rows, list(self.partition))
                    if trial.get_details().is_directory_table:
                        directory_tables.clear_default_directory(entry, trial)
            elif self.partition:
                empty_rows = self._align_with_table(empty_rows)
                if empty_rows.dtypes != entry.read_rows().dtypes:
                    empty_rows.write.insertInto(str(entry))  # raises if Spark cannot convert them
                if entry.get_details().is_directory_table:
                    directory_tables.check_partition_replaceable(entry, self._normalise_partition())
            elif (details := entry.get_details()).is_directory_table:
                directory_tables.replace_table(entry, empty_rows, dry_run=True)
            elif entry.find_missing_columns(empty_rows) != []:
                with entry.use_temporary_table() as trial:
                    empty_table = entry.read_rows().limit(0)
                    trial.create_writer(
                        empty_table, details.provider, self._get_preserved_properties()
                    ).create()
                    replace(self, entry=trial)._commit_rows(empty_rows)

    def write(self, rows: DataFrame) -> None:
        """Create the table, or replace its rows or those of the partition.

        Raises InputError as `check_writable` does, or if `rows` do not match the partition.
        """
        entry, rows = self.entry, self._add_partition_columns(rows)
        self.check_writable(overwrite=True)  # the table may have changed during the fit
        if not entry.exists():
            entry.create(rows, list(self.partition))
        elif not entry.get_details().is_directory_table:
            self._commit_rows(rows)
        elif self.partition:
            partition = self._normalise_partition()
            directory_tables.replace_partition(entry, self._align_with_table(rows), partition)
        else:
            directory_tables.replace_table(entry, rows)

    def _commit_rows(self, rows: DataFrame) -> None:
        """Replace the rows of a transactional table, or of its partition, in one commit.

        For a whole table, adds new columns first, or replaces the table if that is not enough.
        """
        entry = self.entry
        if (added := [] if self.partition else entry.find_missing_columns(rows)) is None:
            entry.create_writer(
                rows, entry.get_details().provider, self._get_preserved_properties()
            ).replace()
            return
        entry.add_columns(added)
        replaced = reduce(
            and_, (get_column(n) == v for n, v in self._build_key_literals().items()), sql.lit(True)
        )
        self._align_with_table(rows).writeTo(str(entry)).overwrite(replaced)

    def _get_preserved_properties(self) -> dict[str, str]:
        """Return the properties that a replacement would lose. Iceberg keeps its own."""
        if self.entry.get_details().provider == "iceberg":
            return {}
        properties = self.entry.get_properties().items()
        return {
            key: value for key, value in properties if not _DELTA_MANAGED_PROPERTY.fullmatch(key)
        }

    def _add_partition_columns(self, rows: DataFrame) -> DataFrame:
        """Add the partition keys as columns; raise if an existing one has another value."""
        present = {field.name.lower(): field for field in rows.schema}
        for name, value in self.partition.items():
            if (field := present.get(name.lower())) is None:
                rows = rows.withColumn(name, sql.lit(value))
            elif not rows.where(~get_column(field.name).cast("string").eqNullSafe(value)).isEmpty():
                raise InputError(
                    f"Some rows have another {name} than --partition's {value!r}; "
                    "choose the rows with --where, or leave the column out with --keep."
                )
        return rows

    def _align_with_table(self, rows: DataFrame) -> DataFrame:
        """Return `rows` in the table's column order, with its types for the partition keys.

        Raises InputError if their column names differ.
        """
        names, keys = self.entry.read_rows().columns, self._build_key_literals()
        if mismatched := {name.lower() for name in rows.columns} ^ {name.lower() for name in names}:
            raise InputError(
                f"The table {self.name} and the assignments differ in the column "
                f"{min(mismatched)!r}; match them with --keep, or alter the table."
            )
        return rows.select(*(keys.get(name, get_column(name)).alias(name) for name in names))

    def _build_key_literals(self) -> dict[str, Column]:
        """Return each partition value as a literal of the table's column type.

        Raises InputError if a value cannot be cast to that type.
        """
        values, keys = {name.lower(): value for name, value in self.partition.items()}, {}
        for name, type_name in self.entry.read_rows().dtypes:
            if (value := values.get(name.lower())) is not None:
                text = self.entry.spark.range(1).select(sql.lit(value).alias("text"))
                if text.where(f"try_cast(text AS {type_name}) IS NOT NULL").isEmpty():
                    raise InputError(f"--partition {name} needs a {type_name}, not {value!r}.")
                keys[name] = sql.lit(value).cast(type_name)
        return keys

    def _normalise_partition(self) -> dict[str, str]:
        """Return the partition as the catalog stores it: `01` is `1` for an integer key."""
        values = (
            key.cast("string").alias(name) for name, key in self._build_key_literals().items()
        )
        return self.entry.spark.range(1).select(*values).collect()[0].asDict()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert the catalog's non-transient errors to InputError."""
        try:
            yield
        except (PySparkException, Py4JJavaError) as error:
            if is_transient(error):
                raise
            raise InputError(
                f"The catalog refuses the table {self.name}: {get_first_sentence(error)}."
            ) from None
