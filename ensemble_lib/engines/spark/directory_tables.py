"""Replaces the rows of a table that is a plain directory, as Hive tables are.

Spark's own overwrite deletes such a table's old rows before it writes the first new one.
"""

import re
import time
from collections.abc import Mapping
from contextlib import suppress

from pyspark.sql import DataFrame

from ensemble_lib.core.errors import InputError
from ensemble_lib.engines.spark import staged_overwrite, table_files
from ensemble_lib.engines.spark.catalog_entry import CatalogEntry
from ensemble_lib.engines.spark.context import get_conf, override_conf
from ensemble_lib.engines.spark.locations import resolve_location
from ensemble_lib.engines.store import is_hidden

_MODE = "spark.sql.sources.partitionOverwriteMode"
_DYNAMIC = {
    _MODE: "dynamic",
    "hive.exec.dynamic.partition": "true",
    "hive.exec.dynamic.partition.mode": "nonstrict",
}
"""Only partitions that get rows are replaced, and only after all tasks have succeeded."""
_ESCAPES = {"spark.sql.parser.escapedStringLiterals": "false"}


def replace_table(table: CatalogEntry, rows: DataFrame, dry_run: bool = False) -> None:
    """Replace all rows. A `dry_run` takes only the steps that leave `table` unchanged.

    Raises InputError if the table's directory holds files that no write to it created.
    """
    is_managed = table.get_details().is_managed
    _reject_foreign_files(table, is_managed)
    with override_conf(table.spark, _ESCAPES):
        if is_managed:
            _replace_managed_table(table, rows, dry_run)
        else:
            staged_overwrite.replace_external_table(table, rows, dry_run=dry_run)


def _replace_managed_table(table: CatalogEntry, rows: DataFrame, dry_run: bool) -> None:
    """Write `rows` to a temporary table, then swap its directory with that of `table`.

    If adding columns cannot match the schemas, the two tables exchange names instead.
    """
    with table.use_temporary_table() as new:
        if (added := table.find_missing_columns(rows)) is None:
            new.create(rows, provider=table.get_details().provider)
            with table.use_temporary_table() as old:
                if dry_run:
                    new.rename(old)
                else:
                    table.exchange_names(new, old)
            return
        new.create_like(table)
        new.add_columns(added)
        with suppress(OSError):  # on some platforms the directory's permissions are the grants
            new_directory = resolve_location(table.spark, new.get_location())
            new_directory.make_directory_like(resolve_location(table.spark, table.get_location()))
        new.insert_by_name(rows)
        if dry_run:
            new.set_location(new.get_location())
        else:
            table.add_columns(added)
            _swap_directories(table, new)


def replace_partition(table: CatalogEntry, rows: DataFrame, partition: Mapping[str, str]) -> None:
    """Replace one partition. `rows` has the table's columns in the table's order."""
    with override_conf(table.spark, _DYNAMIC | _ESCAPES):
        if _has_dynamic_overwrite(table):
            rows.write.insertInto(str(table), overwrite=True)
        else:
            staged_overwrite.replace_partition(table, rows, partition)


def check_partition_replaceable(table: CatalogEntry, partition: Mapping[str, str]) -> None:
    """Raise if dynamic overwrite is off and the catalog does not track the partitions."""
    with override_conf(table.spark, _DYNAMIC | _ESCAPES):
        if not _has_dynamic_overwrite(table):
            table.has_partition(staged_overwrite.format_partition(partition))


def _has_dynamic_overwrite(table: CatalogEntry) -> bool:
    """Return whether the session's overwrite mode is dynamic, and `table` does not override it."""
    overridden = re.search(r"(?i)partitionOverwriteMode=(?!dynamic)", table.get_details().options)
    return (get_conf(table.spark, _MODE) or "").lower() == "dynamic" and not overridden


def _reject_foreign_files(table: CatalogEntry, is_managed: bool) -> None:
    """Raise InputError if the table's directory has an entry that no write to it created.

    A managed table's directory is deleted whole, so any entry counts. For an EXTERNAL table only
    visible files count, as it would read them.
    """
    path = table.get_location() if is_managed else staged_overwrite.get_permanent_directory(table)
    for file in table_files.list_foreign_files(resolve_location(table.spark, path)):
        if is_managed or not (is_hidden(file.name) or file.get_status().is_directory):
            raise InputError(
                f"The directory {file.parent} of the table {table.name} holds {file.name!r}, which "
                "no write to the table created; move it away, or choose another --output-table."
            )


def clear_default_directory(table: CatalogEntry, sibling: CatalogEntry) -> None:
    """Delete a killed run's uncommitted files from the directory that `table` would get.

    Spark creates no table in a non-empty directory. `sibling` is a new table in the same database,
    whose location gives the parent directory. Raises InputError if the directory holds any other
    file.
    """
    directory = (
        resolve_location(table.spark, sibling.get_location()).parent
        / table.get_qualified_name()[-1]
    )
    if not all(map(table_files.COMMITTER_FILE.fullmatch, names := directory.list_names())):
        raise InputError(
            f"The table {table.name} cannot be created, as its directory {directory} holds files; "
            "move them away, or choose another --output-table."
        )
    if names:
        directory.delete()


def _swap_directories(table: CatalogEntry, new: CatalogEntry) -> None:
    """Swap the locations. `table` changes in one step, so it stays readable and keeps its grants.

    The two never share a directory, as dropping `new` deletes the one that it has. It then sleeps
    for `GRACE_SECONDS`, so that running readers can finish.
    """
    new_path, previous_path = new.get_location(), table.get_location()
    new.set_location(f"{new_path}_none")
    table.set_location(new_path)
    new.set_location(previous_path)
    time.sleep(table_files.GRACE_SECONDS)
