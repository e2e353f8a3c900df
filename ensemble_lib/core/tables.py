"""The table protocol that a fit reads, its in-memory implementation, and batch helpers."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import reduce
from itertools import chain, count, takewhile
from typing import Protocol, TypeVar

import pyarrow as pa

from ensemble_lib.core.tasks import SERIAL, ThreadRunner

BatchFunction = Callable[[pa.RecordBatch], pa.RecordBatch]
Summary = TypeVar("Summary")


class Table(Protocol):
    """A table of any size, read as Arrow batches in unspecified order."""

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema; a Spark vector is `struct<type, size, indices, values>`."""

    def summarise(
        self,
        columns: Sequence[str],
        summarise: Callable[[Iterator[pa.RecordBatch]], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary | None:
        """Summarise each partition that has rows and merge as a tree; None if there are no rows.

        A summary must be bounded in size, and `merge` commutative and associative.
        """


BATCH_ROWS = 131_072
BATCH_BYTES = 16 << 20


def rebatch_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield the rows in order, in batches of up to about `BATCH_ROWS` rows and `BATCH_BYTES`."""
    pending: list[pa.RecordBatch] = []
    free_share = 1.0
    for batch in batches:
        if not batch.num_rows:
            continue
        row_share = max(1 / BATCH_ROWS, batch.nbytes / batch.num_rows / BATCH_BYTES)
        step = max(1, int(1 / row_share))
        for start in range(0, batch.num_rows, step):
            chunk = batch.slice(start, step)
            if pending and chunk.num_rows * row_share > free_share:
                yield concatenate_batches(pending)
                pending, free_share = [], 1.0
            pending.append(chunk)
            free_share -= chunk.num_rows * row_share
    if pending:
        yield concatenate_batches(pending)


def concatenate_batches(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Concatenate like `pa.concat_batches`, which requires PyArrow 19."""
    if len(batches) == 1:
        return batches[0]
    columns = zip(*(batch.columns for batch in batches), strict=True)
    return pa.record_batch(
        [pa.concat_arrays(list(chunks)) for chunks in columns], batches[0].schema
    )


@dataclass(frozen=True)
class MemoryTable:
    """An Arrow table in this process."""

    rows: pa.Table
    runner: ThreadRunner = SERIAL

    @property
    def schema(self) -> pa.Schema:
        return self.rows.schema

    def to_batches(self, columns: Sequence[str]) -> list[pa.RecordBatch]:
        """Return `columns` in batches of up to about `BATCH_ROWS` rows and `BATCH_BYTES`."""
        return list(rebatch_rows(self.rows.select(list(columns)).to_batches()))

    def summarise(
        self,
        columns: Sequence[str],
        summarise: Callable[[Iterator[pa.RecordBatch]], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary | None:
        return summarise_in_threads(self.to_batches(columns), summarise, merge, self.runner.workers)


def summarise_in_threads(
    batches: Iterable[pa.RecordBatch],
    summarise: Callable[[Iterator[pa.RecordBatch]], Summary],
    merge: Callable[[Summary, Summary], Summary],
    workers: int,
) -> Summary | None:
    """Summarise `batches` on `workers` threads and merge the results; None without batches.

    Each thread pulls the next batch when it is idle, so it holds one batch at a time.
    """
    source, lock, stopped = iter(batches), threading.Lock(), threading.Event()

    def get_next_batch() -> pa.RecordBatch | None:
        """Take the next batch under the lock; None if there is none or the run has stopped."""
        with lock:
            return None if stopped.is_set() else next(source, None)

    def run_worker() -> list[Summary]:
        """Return a list of one summary of all batches that this thread takes; empty if none."""
        worker_batches = takewhile(
            lambda batch: batch is not None, (get_next_batch() for _ in count())
        )
        first = next(worker_batches, None)
        return [] if first is None else [summarise(chain([first], worker_batches))]

    with ThreadPoolExecutor(workers) as pool:
        try:
            completed = as_completed([pool.submit(run_worker) for _ in range(workers)])
            summaries = [summary for future in completed for summary in future.result()]
        finally:
            stopped.set()
    return reduce(merge, summaries) if summaries else None
