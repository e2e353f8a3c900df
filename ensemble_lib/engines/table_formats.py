"""Table formats in which a transaction log, not the directory listing, gives the live files."""

import re
from contextlib import suppress

from ensemble_lib.core.errors import InputError
from ensemble_lib.engines.store import Location

_MARKERS = {"delta": "_delta_log", "hudi": ".hoodie", "iceberg": "metadata/*.metadata.json"}
_HIVE_ACID_DIRECTORY = re.compile(
    r"/(base_\d{7}|(delete_)?delta_\d{7}_\d{7}(_\d+)?)(_v\d+)?(?=/)", re.ASCII
)


def detect_table_format(directory: Location) -> str | None:
    """Return 'delta', 'hudi' or 'iceberg' for the root of such a table; otherwise None."""
    with suppress(OSError):  # ancestors of the input may be unreadable
        for table_format, marker in _MARKERS.items():
            name, _, suffix = marker.partition("/*")
            if (directory / name).exists() and (
                not suffix or any(suffix in child for child in (directory / name).list_names())
            ):
                return table_format
    return None


def reject_table_root(directory: Location) -> None:
    """Raise if `directory`, an ancestor of an input file, is the root of a table."""
    if table_format := detect_table_format(directory):
        raise InputError(
            f"The input takes files from the {table_format.title()} table {directory}, and they "
            "may hold deleted rows; give that table's directory itself, and choose rows with "
            "--where."
        )


def reject_hive_acid_file(file: Location) -> None:
    """Raise for a file of a Hive ACID table: only the metastore records what is committed."""
    if match := _HIVE_ACID_DIRECTORY.search(str(file)):
        raise InputError(
            f"{str(file)[: match.end()]} belongs to a Hive transactional table, whose files may "
            "hold uncommitted or deleted rows; export the table with Hive, or name its Spark "
            "connector in --format."
        )
