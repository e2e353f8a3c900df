"""The local engine."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic

import pyarrow as pa

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.tables import rebatch_rows
from ensemble_lib.core.tasks import ThreadRunner
from ensemble_lib.engines.base import (
    BLOCK_BYTES,
    BLOCK_SCHEMA,
    BlockSplitter,
    Engine,
    JoinOptions,
    Value,
    to_block_batches,
)
from ensemble_lib.engines.file_listing import FileListing
from ensemble_lib.engines.local.key_join import join_by_key
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.engines.local.local_table import LocalRows
from ensemble_lib.engines.rows import Batches, Rows
from ensemble_lib.engines.store import Location


class LocalEngine(Engine):
    name = "local"
    runner: ThreadRunner

    def __init__(self, workers: int | None = None) -> None:
        self.runner = ThreadRunner(workers or _count_usable_cores())

    def resolve_location(self, path: str) -> Location:
        return LocalLocation.from_path(path)

    def from_arrow(self, table: pa.Table) -> LocalRows:
        return LocalRows.from_table(table, self.runner)

    def create_task_indices(self, count: int) -> LocalRows:
        batches = [pa.record_batch({"task": [index]}) for index in range(count)]
        return LocalRows(batches[0].schema, lambda _: batches, self.runner)

    def read_columnar(
        self, files: FileListing, file_format: str, options: Mapping[str, str]
    ) -> LocalRows:
        """As `Engine.read_columnar`; `options` are for Spark's reader and are ignored."""
        return LocalRows.from_files(files, file_format, self.runner)

    def read_blocks(
        self, files: Sequence[Location], split: BlockSplitter, ordered: bool
    ) -> LocalRows:
        """As `Engine.read_blocks`; the blocks are always in the order of `files`."""

        def iter_blocks() -> Batches:
            for file in files:
                yield from to_block_batches(
                    file.uri, split(file.uri, _read_chunks(LocalLocation(file.uri)))
                )

        return LocalRows(BLOCK_SCHEMA, lambda _: rebatch_rows(iter_blocks()), self.runner)

    def join_by_key(
        self, rows: Rows, key: str, lookup: Rows | None, name: str, options: JoinOptions
    ) -> LocalRows:
        return join_by_key(rows, key, lookup, name, options.expected_rows or rows.count())

    def create_accumulator(
        self, zero: Value, merge: Callable[[Value, Value], Value]
    ) -> "_LockedAccumulator[Value]":
        return _LockedAccumulator(zero, merge)


@dataclass
class _LockedAccumulator(Generic[Value]):
    value: Value
    merge: Callable[[Value, Value], Value]
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, term: Value) -> None:
        with self.lock:
            self.value = self.merge(self.value, term)


def _read_chunks(file: LocalLocation) -> Iterator[bytes]:
    """Yield the decompressed content in chunks of `BLOCK_BYTES`; raise InputError on failure."""
    try:
        with file.open(decompress=True) as stream:
            yield from iter(partial(stream.read, BLOCK_BYTES), b"")
    except OSError as error:
        raise InputError(f"{file} is damaged or unreadable ({error}); replace it.") from None


def _count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
