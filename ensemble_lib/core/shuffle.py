"""A map and a reduce step with a shuffle by key between them, on any table."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import pyarrow as pa

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.process_pool import offload_to_processes
from ensemble_lib.core.tables import BatchFunction, MemoryTable, Table
from ensemble_lib.core.tasks import SERIAL, ThreadRunner

MIN_KEYS_PER_PROCESS = 20
"""A process takes as long to import the libraries as about five small fits take."""


class KeyLimit(NamedTuple):
    max_count: int
    message: str
    """Of the InputError that more distinct keys raise."""

    def check_count(self, count: int) -> None:
        if count > self.max_count:
            raise InputError(self.message)


@dataclass(frozen=True)
class Shuffle:
    """The steps of a shuffle. A key is an integer or a string; a value is picklable."""

    columns: Sequence[str]
    emit: Callable[[Iterator[pa.RecordBatch]], Iterator[tuple[Any, Any]]]
    """Yields keys and values for the batches of one partition, of which there may be none."""
    reduce: Callable[[Any, Iterator[Any]], Any]
    """Maps a key and its values, in unspecified order, to a result; runs as one task."""
    key_limit: KeyLimit | None = None
    """Checked before any key is reduced."""
    holds_gil: bool = False
    """Whether `reduce` mostly runs Python code, so that only processes run it in parallel."""

    def with_batch_function(self, function: BatchFunction) -> Self:
        """Return a copy that applies `function` to each batch before `emit`."""
        emit = self.emit
        return replace(self, emit=lambda batches: emit(map(function, batches)))


@runtime_checkable
class ShufflingTable(Protocol):
    def run_shuffle(self, shuffle: Shuffle) -> dict[Any, Any]:
        """Return the result for each key, in one pass; the values are never all in memory."""


def run_shuffle(table: Table, shuffle: Shuffle) -> dict[Any, Any]:
    """Return the result for each key. A table without an engine is shuffled in memory."""
    if isinstance(table, ShufflingTable):
        return table.run_shuffle(shuffle)
    values = defaultdict(list)
    emitted = table.summarise(shuffle.columns, lambda batches: list(shuffle.emit(batches)), add)
    for key, value in emitted or ():
        values[key].append(value)
    if shuffle.key_limit:
        shuffle.key_limit.check_count(len(values))
    runner = table.runner if isinstance(table, MemoryTable) else SERIAL
    return reduce_keys(shuffle, list(values), values.__getitem__, runner)


def reduce_keys(
    shuffle: Shuffle,
    keys: Sequence[Any],
    read_values: Callable[[Any], Iterable[Any]],
    runner: ThreadRunner,
) -> dict[Any, Any]:
    """Return the result for each of `keys`, computed on `runner.workers` local cores."""
    reduce, process_count = shuffle.reduce, min(runner.workers, len(keys) // MIN_KEYS_PER_PROCESS)
    if not shuffle.holds_gil or process_count < 2:
        results = runner.map(lambda _, key: reduce(key, iter(read_values(key))), keys, None)
        return dict(zip(keys, results, strict=True))
    with offload_to_processes(lambda key, values: reduce(key, iter(values)), process_count) as call:
        results = ThreadRunner(process_count).map(
            lambda _, key: call(key, list(read_values(key))), keys, None
        )
    return dict(zip(keys, results, strict=True))
