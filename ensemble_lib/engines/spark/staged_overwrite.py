"""Replaces the rows of an EXTERNAL table or a partition, whose directory must stay where it is.

The new rows are written to a hidden staging directory, and the catalog points there while the
permanent directory is rewritten. So after a failure at any step the table has all old rows or all
new ones. The staging path contains the permanent path, which lets the next run recover it.
"""

import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from pyspark.sql import DataFrame

from ensemble_lib.core.errors import EnsembleError, InputError
from ensemble_lib.core.quoting import quote_identifier
from ensemble_lib.engines.spark import table_files
from ensemble_lib.engines.spark.catalog_entry import CatalogEntry, format_sql_literal
from ensemble_lib.engines.spark.locations import ServerLocation, resolve_location

_STAGING_PREFIX = "_ensemble-staging-"
_STAGED_PATH = re.compile(rf"(?P<parent>.*)/{_STAGING_PREFIX}[0-9a-f]{{8}}/(?P<name>[^/]+)")


def get_permanent_directory(table: CatalogEntry) -> str:
    """Return an EXTERNAL table's location, also if an interrupted run left it at a staging path."""
    location = table.get_location()
    return match["parent"] if (match := _STAGED_PATH.fullmatch(location)) else location


def replace_external_table(table: CatalogEntry, rows: DataFrame, dry_run: bool) -> None:
    """Replace all rows. A `dry_run` takes only the steps that leave `table` unchanged.

    The table reads from a staging path while its own directory is rewritten. Raises InputError if
    this client cannot reach that directory, and EnsembleError if another job writes to it
    meanwhile.
    """
    spark, directory = table.spark, get_permanent_directory(table)
    location = resolve_location(spark, directory)
    if isinstance(location, ServerLocation):
        raise _build_unreachable_error(table, directory)
    with _use_staging_path(
        directory, "data", table.get_location, lambda path: resolve_location(spark, path).delete()
    ) as staged_path:
        with table.use_temporary_table() as staged:
            if (added := table.find_missing_columns(rows)) is None:
                staged.create_external(rows, table.get_details().provider, staged_path)
            else:
                staged.create_like(table, staged_path)
                staged.add_columns(added)
                staged.insert_by_name(rows)
            if not resolve_location(spark, staged_path).exists():
                raise _build_unreachable_error(table, directory)
            if dry_run:
                staged.set_location(staged_path)
                if added is None:
                    with table.use_temporary_table() as renamed:
                        staged.rename(renamed)
                return
            if added is None:
                with table.use_temporary_table() as old:
                    table.exchange_names(staged, old)
                    # With `external.table.purge`, DROP TABLE would delete `directory`.
                    old.set_location(f"{staged_path}_none")
            else:
                table.add_columns(added)
                table.set_location(staged_path)
        time.sleep(table_files.GRACE_SECONDS)
        table_files.delete_data_files(location)
        with table.use_temporary_table() as permanent:
            permanent.create_like(table, directory)
            table.read_rows().write.insertInto(str(permanent))
            if permanent.read_rows().count() != table.read_rows().count():
                raise EnsembleError(f"Another job wrote to {directory} meanwhile; run again.")
        table.set_location(directory)
        time.sleep(table_files.GRACE_SECONDS)


def replace_partition(table: CatalogEntry, rows: DataFrame, partition: Mapping[str, str]) -> None:
    """Replace a partition without dynamic overwrite, in SQL alone: Connect has no file system."""
    clause = format_partition(partition)
    rows = rows.drop(*partition)
    if not table.has_partition(clause):
        table.overwrite_partition(clause, rows)
        return
    directory = table.get_location(clause)
    if match := _STAGED_PATH.fullmatch(directory):
        directory = f"{match['parent']}/{match['name']}"
    parent, _, name = directory.rpartition("/")

    def delete_directory(path: str) -> None:
        with table.use_temporary_table() as managed:
            managed.create_like(table)
            managed.alter(f"ADD {clause} LOCATION {format_sql_literal(path)}")
            managed.alter(f"DROP {clause}")

    with (
        _use_staging_path(
            parent, name, lambda: table.get_location(clause), delete_directory
        ) as staged_path,
        table.use_temporary_table() as writer,
    ):
        # An overwrite also empties the partition's default path under the table's own location.
        writer.create_like(table, f"{staged_path}_none")
        writer.alter(f"ADD {clause} LOCATION {format_sql_literal(staged_path)}")
        writer.overwrite_partition(clause, rows)
        table.set_location(staged_path, clause)
        time.sleep(table_files.GRACE_SECONDS)
        writer.set_location(directory, clause)
        writer.overwrite_partition(clause, rows)
        table.set_location(directory, clause)
        time.sleep(table_files.GRACE_SECONDS)


def format_partition(partition: Mapping[str, str]) -> str:
    """Return the SQL clause `PARTITION (key = 'value', …)`."""
    pairs = (f"{quote_identifier(k)} = {format_sql_literal(v)}" for k, v in partition.items())
    return f"PARTITION ({', '.join(pairs)})"


@contextmanager
def _use_staging_path(
    parent: str, name: str, get_location: Callable[[], str], delete: Callable[[str], None]
) -> Iterator[str]:
    """Yield a new staging path in `parent`.

    On exit, delete it and that of an interrupted run, unless the catalog points there. `name` is
    its last component, because Hadoop's readers reject a path whose last component is hidden.
    """
    initial_path = get_location()
    staged_path = f"{parent}/{_STAGING_PREFIX}{secrets.token_hex(4)}/{name}"
    try:
        yield staged_path
    finally:
        current_path = get_location()
        for path in filter(_STAGED_PATH.fullmatch, (initial_path, staged_path)):
            staging_directory = path.rpartition("/")[0]
            if staging_directory.rpartition("/")[2] not in current_path:
                delete(staging_directory)


def _build_unreachable_error(table: CatalogEntry, directory: str) -> InputError:
    """Return the error for an EXTERNAL table whose `directory` a Connect client cannot access."""
    return InputError(
        f"The EXTERNAL table {table.name} is at {directory}, where a Spark Connect client cannot "
        "delete the old files; use a managed table, --partition or a classic session."
    )
