"""A join on unique keys in bounded memory: both sides are partitioned by hash into files."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Ints, iter_group_indices
from ensemble_lib.engines.base import RepeatedKeyError
from ensemble_lib.engines.local.local_table import LocalRows
from ensemble_lib.engines.rows import Batches, Rows
from ensemble_lib.preprocessing.sampling.hashing import hash_strings, mix_bits

PARTITION_ROWS = 250_000
MAX_PARTITIONS = 256
"""Bounds the open files; beyond 64 million rows, the partitions grow instead."""
_NO_MATCH = np.iinfo(np.int32).min


def join_by_key(
    source: Rows, key: str, lookup: Rows | None, name: str, expected_rows: int
) -> LocalRows:
    """As `Engine.join_by_key`, in the order of `source`; the new column is mapped from a file."""
    rows = source.to_engine_rows()
    key_batches = source.select({key: key}).to_engine_rows().iter_batches()
    assert isinstance(rows, LocalRows)
    partition_count = min(math.ceil(expected_rows / PARTITION_ROWS) or 1, MAX_PARTITIONS)
    lookup_batches = lookup.to_engine_rows().iter_batches() if lookup else iter(())
    with tempfile.TemporaryDirectory(prefix="ensemble-join-") as directory:
        sides = _number_keys(key_batches), (batch.columns for batch in lookup_batches)
        left, right = (
            [Path(directory, f"{side}-{index}") for index in range(partition_count)]
            for side in ("rows", "lookup")
        )
        row_count, _ = rows.runner.stream_results(
            lambda task: _write_partitions(*task), zip(sides, (left, right), strict=True)
        )
        with tempfile.TemporaryFile() as file:  # the mapping outlives the file's name
            values = np.memmap(file, np.int32, "w+", shape=row_count + 1)
        values[:] = _NO_MATCH
        for indices, matches in rows.runner.stream_results(
            lambda paths: _join_partition(*paths), zip(left, right, strict=True)
        ):
            values[indices] = matches

    def read(columns: Sequence[str]) -> Batches:
        start, other_columns = 0, [column for column in columns if column != name]
        for batch in rows.read(other_columns or [key]):
            # An input that has grown since the join fails the job's own consistency check.
            matches = values.take(np.arange(start, start + len(batch)), mode="clip")
            joined = pa.array(matches, mask=matches == _NO_MATCH)
            yield pa.record_batch([joined if c == name else batch[c] for c in columns], columns)
            start += len(batch)

    return replace(rows, table_schema=rows.schema.append(pa.field(name, pa.int32())), read=read)


def _number_keys(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.Array]]:
    """Yield each batch's only column with the indices of its rows in the table."""
    start = 0
    for batch in batches:
        yield [batch[0], pa.array(np.arange(start, start + len(batch)))]
        start += len(batch)


def _write_partitions(batches: Iterable[list[pa.Array]], paths: list[Path]) -> int:
    """Write (key, value) columns to `paths` by the key's hash, but no null key; count all rows."""
    row_count = 0
    with ExitStack() as stack:
        writers: dict[int, pa.RecordBatchStreamWriter] = {}
        for keys, values in batches:
            row_count += len(keys)
            is_integer = pa.types.is_integer(keys.type)
            keys = keys if is_integer else keys.cast(pa.large_string())
            batch = pa.record_batch([keys, values], ["key", "value"])
            batch = batch.filter(keys.is_valid()) if keys.null_count else batch
            if is_integer:
                hashes = mix_bits(batch["key"].to_numpy().astype(np.uint64))
            else:
                hashes = hash_strings(batch["key"])
            partitions = (((hashes >> 32) * len(paths)) >> 32).astype(np.uint8)
            for index, members in iter_group_indices(partitions, len(paths)):
                if index not in writers:
                    sink = stack.enter_context(pa.OSFile(str(paths[index]), "wb"))
                    writers[index] = stack.enter_context(pa.ipc.new_stream(sink, batch.schema))
                writers[index].write_batch(batch.take(members))
    return row_count


def _join_partition(rows_path: Path, lookup_path: Path) -> tuple[Ints, Ints]:
    """Return one partition's row indices and their values; raise if a key repeats on a side."""
    rows, lookup = _read_partition(rows_path), _read_partition(lookup_path)
    sides = [side for side in (rows, lookup) if side is not None]
    if rows is None:
        return np.empty(0, np.intp), np.empty(0, np.int32)
    encoded = pa.concat_arrays(
        [c for side in sides for c in side["key"].chunks]
    ).dictionary_encode()
    row_codes, lookup_codes = np.split(encoded.indices.to_numpy(), [len(rows)])
    for codes, is_in_lookup in ((row_codes, False), (lookup_codes, True)):
        if (counts := np.bincount(codes)).max(initial=0) > 1:
            raise RepeatedKeyError(encoded.dictionary[counts.argmax()].as_py(), is_in_lookup)
    values_by_code = np.full(len(encoded.dictionary), _NO_MATCH, np.int32)
    if lookup is not None:
        values_by_code[lookup_codes] = lookup["value"].fill_null(-1).to_numpy()
    return rows["value"].to_numpy(), values_by_code[row_codes]


def _read_partition(path: Path) -> pa.Table | None:
    """Return the rows that were written to `path`; None if no key has its hash."""
    if not path.exists():
        return None
    with pa.OSFile(str(path)) as file:
        return pa.ipc.open_stream(file).read_all()
