"""Detecting an input that changes between the passes of a job."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.arrow_values import get_content_kind
from ensemble_lib.core.errors import InputChangedError
from ensemble_lib.core.shuffle import Shuffle
from ensemble_lib.core.tables import Summary
from ensemble_lib.engines.rows import Batches, EngineRows, Rows

Checksums = dict[str, Floats]
"""By column: the row count, the non-null count, and the sums of values and of their magnitudes."""
RELATIVE_TOLERANCE = 1e-9
"""Spark's float aggregates, like these sums, vary in their last bits with the row order."""
_MAX_MAGNITUDE = 1e290
"""Larger values are skipped, so that no sum overflows."""


@contextmanager
def check_on_failure(check_unchanged: Callable[[], None]) -> Iterator[None]:
    """Report a changed input in place of the error that it caused, such as a truncated file."""
    try:
        yield
    except InputChangedError:
        raise
    except Exception:
        with suppress(OSError):  # the original error is more informative
            check_unchanged()
        raise


@contextmanager
def require_unchanged(check_unchanged: Callable[[], None]) -> Iterator[None]:
    """Call `check_unchanged` after the block, whether it succeeds or fails."""
    with check_on_failure(check_unchanged):
        yield
    check_unchanged()


@dataclass(frozen=True)
class ChecksummedRows(Rows):
    """Rows without a file listing. Each pass computes checksums, which must equal previous ones."""

    rows: Rows
    expected: Checksums = field(default_factory=dict)

    @property
    def schema(self) -> pa.Schema:
        return self.rows.schema

    @property
    def row_count(self) -> int:
        """The number of rows that the first pass read."""
        return int(next(iter(self.expected.values()))[0])

    def to_engine_rows(self) -> EngineRows:
        return self.rows.to_engine_rows()

    def count(self) -> int:
        return self.rows.count()

    def summarise(
        self,
        columns: Sequence[str],
        summarise: Callable[[Batches], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary | None:
        """Summarise as `rows` does; raise InputChangedError if the pass's checksums differ."""

        def summarise_partition(batches: Batches) -> tuple[Summary, Checksums]:
            checksums: Checksums = {}
            return summarise(_add_checksums(checksums, batches)), checksums

        result = self.rows.summarise(
            columns,
            summarise_partition,
            lambda left, right: (merge(left[0], right[0]), merge_checksums(left[1], right[1])),
        )
        summary, checksums = result or (None, dict.fromkeys(columns, np.zeros(4)))
        self.verify_checksums(checksums)
        return summary

    def run_shuffle(self, shuffle: Shuffle) -> dict[Any, Any]:
        """Shuffle as `rows` does, with the checksums under the key None; verify as `summarise`."""

        def emit(batches: Batches) -> Iterator[tuple[Any, Any]]:
            checksums: Checksums = {}
            yield from shuffle.emit(_add_checksums(checksums, batches))
            yield None, checksums

        def reduce_values(key: Any, values: Iterator[Any]) -> Any:
            return reduce(merge_checksums, values) if key is None else shuffle.reduce(key, values)

        if limit := shuffle.key_limit:
            limit = limit._replace(max_count=limit.max_count + 1)
        results = self.rows.run_shuffle(Shuffle(shuffle.columns, emit, reduce_values, limit))
        empty: Checksums = dict.fromkeys(shuffle.columns, np.zeros(4))
        self.verify_checksums(results.pop(None, None) or empty)
        return results

    def verify_checksums(self, checksums: Checksums) -> None:
        """Store each column's first checksums; raise InputChangedError if later ones differ."""
        for name, actual in checksums.items():
            expected = self.expected.setdefault(name, actual)
            tolerance = RELATIVE_TOLERANCE * expected[-1] * np.array([0, 0, 1, 1])
            if (np.abs(actual - expected) > tolerance).any():
                raise InputChangedError.from_evidence(
                    f"two passes read different values in column {name!r}"
                )


def compute_checksums(batch: pa.RecordBatch) -> Checksums:
    """Return sums by column; unlike hashes, they are cheap and independent of the row order."""
    return {
        name: np.array([len(values), len(values) - values.null_count, *_sum_values(values)])
        for name, values in zip(batch.schema.names, batch.columns, strict=True)
    }


def merge_checksums(left: Checksums, right: Checksums) -> Checksums:
    """Add the checksums column by column, keeping columns that only one side has."""
    return left | {name: left.get(name, 0) + sums for name, sums in right.items()}


def _add_checksums(total: Checksums, batches: Batches) -> Batches:
    """Yield `batches`, and add their checksums to `total`."""
    for batch in batches:
        total.update(merge_checksums(total, compute_checksums(batch)))
        yield batch


def _sum_values(values: pa.Array) -> Floats:
    """Return the sums of values and of magnitudes, shape (2,); text counts by its bytes."""
    data_type, types = values.type, pa.types
    if types.is_dictionary(data_type):
        return _sum_values(values.dictionary_decode())
    if types.is_struct(data_type):
        return sum(map(_sum_values, values.flatten()), np.zeros(2))
    if isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return np.zeros(2) if types.is_map(data_type) else _sum_values(values.flatten())
    if data_type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return np.full(2, _sum_bytes(values))
    if types.is_temporal(data_type) and not types.is_interval(data_type):
        values = values.view(pa.int32() if data_type.bit_width == 32 else pa.int64())
    elif get_content_kind(data_type) != "number":
        return np.zeros(2)
    numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    magnitudes = np.abs(numbers)
    if not (is_summable := magnitudes < _MAX_MAGNITUDE).all():
        numbers, magnitudes = numbers[is_summable], magnitudes[is_summable]
    return np.array([numbers.sum(), magnitudes.sum()])


def _sum_bytes(values: pa.Array) -> float:
    """Return the sum of the byte values (not the lengths) of all non-null strings."""
    strings = values.drop_null().cast(pa.large_binary())
    joined = pc.binary_join(
        pa.LargeListArray.from_arrays([0, len(strings)], strings), pa.scalar(b"", strings.type)
    )
    return float(np.frombuffer(joined[0].as_buffer(), np.uint8).sum(dtype=np.uint64))
