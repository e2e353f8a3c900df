"""Runs a function on each stratum of a table as a task, with the passes shared by all strata.

A small stratum is shuffled whole, so its passes are in memory. A large one is reduced before the
shuffle to the summary that the function's first pass requests, which is typically a sample. If
the function then requests another pass, it is aborted and run again after the next shared pass.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from ensemble_lib.core.arrays import iter_group_indices
from ensemble_lib.core.arrow_values import factorise_column, to_decoded_array
from ensemble_lib.core.shuffle import KeyLimit, Shuffle, run_shuffle
from ensemble_lib.core.tables import Summary, Table, concatenate_batches, rebatch_rows
from ensemble_lib.core.tasks import Result

Key = TypeVar("Key", int, str)

MAX_WHOLE_ROWS = 200_000
MAX_WHOLE_BYTES = 32 << 20
"""A stratum with more rows or bytes than these is summarised."""
SPLIT_BYTES = 32 << 20
"""The rows are split by stratum in chunks of this size, which amortises the cost per stratum."""
BUFFER_BYTES = 192 << 20
"""The rows and summaries that a map task holds before it emits those of its smallest strata."""


class Strata(NamedTuple):
    columns: Sequence[str]
    compute_keys: Callable[[pa.RecordBatch], pa.Array]
    """Maps a batch of `columns` to an integer or string for each row; a null drops the row."""
    limit: KeyLimit | None = None


def map_strata(
    table: Table,
    columns: Sequence[str],
    strata: Strata,
    function: Callable[[Key, Table], Result],
    holds_gil: bool = False,
) -> dict[Key, Result]:
    """Return `function(key, stratum)` for each stratum that has rows, in the order of the keys.

    `stratum` has the schema of `table`; `columns` can be read, without dictionary encoding.
    `function` must be deterministic and free of side effects, as it may be run more than once.
    There are as many passes over `table` as the most that a large stratum requests, or else one.
    `holds_gil` is as in `Shuffle`.
    """
    results: dict[Key, Result] = {}
    pending: dict[Key, Sequence[_PassRequest]] = {}
    while True:
        steps = _SharedPass(table.schema, tuple(columns), strata, function, pending)
        read_columns = list(dict.fromkeys([*columns, *strata.columns]))
        limit = None if pending else strata.limit
        shuffle = Shuffle(read_columns, steps.emit, steps.reduce, limit, holds_gil)
        outcomes = run_shuffle(table, shuffle)
        pending = {key: requests for key, (_, requests) in outcomes.items() if requests}
        results |= {key: result for key, (result, _) in outcomes.items() if key not in pending}
        if not pending:
            return dict(sorted(results.items()))


def get_whole_rows(stratum: Table) -> pa.RecordBatch | None:
    """Return all rows of a `stratum` without a pass; None if it is too large to be in memory."""
    return stratum.batches[0] if isinstance(stratum, _StratumTable) and stratum.batches else None


def get_row_count(stratum: Table) -> int:
    """Return the row count of a `stratum` without a pass."""
    assert isinstance(stratum, _StratumTable)
    return stratum.row_count


def with_schema(stratum: Table, schema: pa.Schema) -> Table:
    """Return `stratum` with only the columns of `schema`."""
    assert isinstance(stratum, _StratumTable)
    return replace(stratum, schema=schema)


class _PassRequest(NamedTuple):
    """The arguments of a call to `Table.summarise`."""

    columns: list[str]
    summarise: Callable[[Iterator[pa.RecordBatch]], Any]
    merge: Callable[[Any, Any], Any]

    def run_on(self, batches: Iterable[pa.RecordBatch]) -> Any:
        return self.summarise(rebatch_rows(batch.select(self.columns) for batch in batches))


class _PassRequired(BaseException):
    """Aborts the function; `except Exception` in it must not catch this."""

    def __init__(self, request: _PassRequest) -> None:
        self.request = request


@dataclass(frozen=True)
class _StratumTable:
    """Reads `batches` if it has them, and otherwise replays `summaries`, one for each pass."""

    schema: pa.Schema
    batches: Sequence[pa.RecordBatch]
    summaries: Iterator[Any]
    row_count: int = 0
    """0 while the function runs only to reveal its first request."""

    def summarise(
        self,
        columns: Sequence[str],
        summarise: Callable[[Iterator[pa.RecordBatch]], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary | None:
        request = _PassRequest(list(columns), summarise, merge)
        if self.batches:
            return request.run_on(self.batches)
        for summary in self.summaries:
            return summary
        raise _PassRequired(request)


@dataclass
class _StratumBuffer:
    """Rows of one stratum, and the summaries of those that were too many to keep."""

    get_requests: Callable[[], Sequence[_PassRequest]]
    batches: list[pa.RecordBatch] = field(default_factory=list)
    summaries: list[Any] | None = None
    """One for each request."""
    summarised_count: int = 0
    row_count: int = 0
    row_bytes: int = 0

    @property
    def byte_count(self) -> int:
        """An estimate, as the size of a summary is unknown."""
        return self.row_bytes + (0 if self.summaries is None else MAX_WHOLE_BYTES // 4)

    def add_rows(self, batch: pa.RecordBatch) -> None:
        self.batches.append(batch)
        self.row_count += batch.num_rows
        self.row_bytes += batch.get_total_buffer_size()
        if self.row_count > MAX_WHOLE_ROWS or self.row_bytes > MAX_WHOLE_BYTES:
            self._summarise_rows()

    def add_summaries(self, summaries: list[Any], row_count: int) -> None:
        self.summarised_count += row_count
        if self.summaries is not None:
            triples = zip(self.get_requests(), self.summaries, summaries, strict=True)
            summaries = [request.merge(left, right) for request, left, right in triples]
        self.summaries = summaries

    def get_contents(self) -> pa.RecordBatch | tuple[list[Any], int]:
        """Return all rows if none was summarised, and otherwise their summaries and count."""
        if self.summaries is None:
            return concatenate_batches(self.batches)
        if self.batches:
            self._summarise_rows()
        return self.summaries, self.summarised_count

    def _summarise_rows(self) -> None:
        summaries = [request.run_on(self.batches) for request in self.get_requests()]
        self.add_summaries(summaries, self.row_count)
        self.batches, self.row_count, self.row_bytes = [], 0, 0


@dataclass(frozen=True)
class _SharedPass:
    """The map and reduce steps of one pass."""

    schema: pa.Schema
    columns: tuple[str, ...]
    strata: Strata
    function: Callable[[Any, Table], Any]
    requests: Mapping[Any, Sequence[_PassRequest]]
    """All requests so far of each unfinished stratum; empty in the first pass."""

    def emit(self, batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[Any, Any]]:
        """Yield each stratum's rows or summaries, in one or more parts."""
        buffers: dict[Any, _StratumBuffer] = {}
        seen_keys = set()
        for chunk in _iter_chunks(batches):
            for key, rows in self._split_chunk(chunk):
                if key not in buffers:
                    buffers[key] = self._create_buffer(key)
                    seen_keys.add(key)
                    if self.strata.limit:
                        self.strata.limit.check_count(len(seen_keys))
                buffers[key].add_rows(rows)
            byte_count = sum(buffer.byte_count for buffer in buffers.values())
            if byte_count > BUFFER_BYTES:
                # The largest strata stay, as they gain most from being summarised.
                for key in sorted(buffers, key=lambda key: buffers[key].byte_count):
                    if byte_count > BUFFER_BYTES // 2:
                        byte_count -= buffers[key].byte_count
                        yield key, buffers.pop(key).get_contents()
        while buffers:
            key, buffer = buffers.popitem()
            yield key, buffer.get_contents()

    def reduce(self, key: Any, parts: Iterator[Any]) -> tuple[Any, Sequence[_PassRequest]]:
        """Return the function's result, or else the requests that the next pass must serve."""
        buffer = self._create_buffer(key)
        for part in parts:
            if isinstance(part, pa.RecordBatch):
                buffer.add_rows(part)
            else:
                buffer.add_summaries(*part)
        contents = buffer.get_contents()
        if isinstance(contents, pa.RecordBatch):
            buffer.batches.clear()
            stratum = _StratumTable(self.schema, [contents], iter(()), len(contents))
        else:
            stratum = _StratumTable(self.schema, (), iter(contents[0]), contents[1])
        try:
            return self.function(key, stratum), ()
        except _PassRequired as required:
            return None, [*buffer.get_requests(), required.request]

    def _create_buffer(self, key: Any) -> _StratumBuffer:
        return _StratumBuffer(lambda: self.requests.get(key) or self._find_first_request(key))

    def _find_first_request(self, key: Any) -> list[_PassRequest]:
        """Run the function up to its first pass; return an empty list if it has none."""
        try:
            self.function(key, _StratumTable(self.schema, (), iter(())))
        except _PassRequired as required:
            return [required.request]
        return []

    def _split_chunk(self, chunk: Sequence[pa.RecordBatch]) -> Iterator[tuple[Any, pa.RecordBatch]]:
        """Yield the key and a copy of the rows of each unfinished stratum in `chunk`."""
        key_columns, names = list(self.strata.columns), list(self.columns)
        keys = [self.strata.compute_keys(batch.select(key_columns)) for batch in chunk]
        distinct_keys, key_indices = factorise_column(pa.chunked_array(keys))
        rows = concatenate_batches(
            [pa.record_batch([to_decoded_array(b[name]) for name in names], names) for b in chunk]
        )
        key_values = distinct_keys.to_pylist()
        for index, row_indices in iter_group_indices(key_indices, len(key_values)):
            key = key_values[index]
            if key is not None and (key in self.requests or not self.requests):
                yield key, rows.take(row_indices)


def _iter_chunks(batches: Iterator[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    """Yield consecutive batches in lists of about `SPLIT_BYTES`."""
    chunk, byte_count = [], 0
    for batch in batches:
        chunk.append(batch)
        byte_count += batch.nbytes
        if byte_count >= SPLIT_BYTES:
            yield chunk
            chunk, byte_count = [], 0
    if chunk:
        yield chunk
