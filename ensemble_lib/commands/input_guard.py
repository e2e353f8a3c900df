"""Failing a job whose input changes, before anything is published."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from ensemble_lib.commands.job import Job
from ensemble_lib.core.errors import InputChangedError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.tables import BatchFunction
from ensemble_lib.engines.rows import Rows
from ensemble_lib.io.reading.consistency import (
    ChecksummedRows,
    Checksums,
    compute_checksums,
    merge_checksums,
)
from ensemble_lib.io.reading.source import Source


def get_checked_rows(job: Job, source: Source) -> Rows:
    """Return `source.rows`, checksummed if they come from a catalog, DataFrame or connector."""
    needs_checksums = job.engine.is_distributed and source.check_files is None
    return ChecksummedRows(source.rows) if needs_checksums else source.rows


@contextmanager
def verify_assigned_rows(job: Job, rows: Rows, assign: BatchFunction) -> Iterator[BatchFunction]:
    """Yield an `assign` whose input is compared on exit with the previous passes over `rows`."""
    zero: Checksums = {}
    if not (
        isinstance(rows, ChecksummedRows)
        and (accumulator := job.engine.create_accumulator(zero, merge_checksums))
    ):
        yield assign
        return

    def assign_with_checksums(batch: pa.RecordBatch) -> pa.RecordBatch:
        accumulator.add(compute_checksums(batch))
        return assign(batch)

    yield assign_with_checksums
    rows.verify_checksums(accumulator.value)


def verify_row_count(fitted_row_count: int, record: Record) -> None:
    """Raise InputChangedError if the assignment pass and the fit read different row counts."""
    if (row_count := record["rows"]["total"]) != fitted_row_count:
        raise InputChangedError.from_evidence(
            f"the fit read {fitted_row_count:,} rows, and the assignment {row_count:,}"
        )
