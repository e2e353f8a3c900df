"""Detection of an event log: a table in which an id, such as a customer's, repeats in most rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Self

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Floats, sum_by_group
from ensemble_lib.core.arrow_values import get_content_kind, to_decoded_array
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.tables import Table
from ensemble_lib.preprocessing.features.identifiers import (
    CODE,
    COUNTER,
    ID,
    TIME,
    is_id_name,
    is_id_or_address_name,
)
from ensemble_lib.preprocessing.features.number_parsing import cast_to_text, match_cells
from ensemble_lib.preprocessing.sampling.hashing import Hashes, hash_keys

MAX_ID_COLUMNS = 4
SKETCH_SIZE = 1_024
"""The number of ids that are counted; the estimate of the distinct count errs by about 3%."""
MIN_ENTITY_COUNT = 20
"""An id with fewer values, such as a region's, is a category."""
REQUESTED_REASONS = ("excluded", "not named", "described")
"""The reasons for leaving out a column that come from the user's settings."""
_TEXT_ID = r"[\w#-]*\d[\w-]*"
"""One word with a digit, such as C0042 or a UUID."""


@dataclass(frozen=True)
class IdSketch:
    """The ids with the smallest hashes, and their exact row counts, in any merge order."""

    hashes: Hashes = field(default_factory=lambda: np.empty(0, np.uint64))
    counts: Floats = field(default_factory=lambda: np.empty(0))
    row_count: int = 0
    """The number of rows that have an id."""

    @classmethod
    def from_column(cls, column: pa.Array) -> Self:
        hashes = hash_keys(to_decoded_array(column))
        # Sorting only the smallest hashes is enough, unless they have many duplicates.
        threshold = np.uint64(min(2**66 * SKETCH_SIZE // max(len(hashes), 1), 2**64 - 1))
        distinct, counts = np.unique(hashes[hashes <= threshold], return_counts=True)
        if len(distinct) < SKETCH_SIZE:
            distinct, counts = np.unique(hashes, return_counts=True)
        return cls(distinct[:SKETCH_SIZE].copy(), counts[:SKETCH_SIZE].astype(float), len(hashes))

    def merge(self, other: Self) -> Self:
        distinct, inverse = np.unique(np.append(self.hashes, other.hashes), return_inverse=True)
        counts = sum_by_group(inverse, np.append(self.counts, other.counts))
        row_count = self.row_count + other.row_count
        return type(self)(distinct[:SKETCH_SIZE], counts[:SKETCH_SIZE], row_count)

    def estimate_distinct_count(self) -> int:
        """Return the number of distinct ids; exact below `SKETCH_SIZE`."""
        if len(self.hashes) < SKETCH_SIZE:
            return len(self.hashes)
        return min(round((SKETCH_SIZE - 1) * 2.0**64 / float(self.hashes[-1])), self.row_count)

    def estimate_repeated_rows(self) -> float:
        """Return the number of rows whose id occurs in another row too.

        The most frequent id is ignored, as it may be a placeholder such as 0 or "guest".
        """
        counts = np.sort(self.counts)[:-1]
        if not len(counts):
            return 0.0
        scale = self.estimate_distinct_count() / len(self.counts)
        return min(float(counts[counts > 1].sum()) * scale, self.row_count)


IdSketches = tuple[IdSketch, ...]
"""One for each id column."""


def sketch_ids(batch: pa.RecordBatch, columns: Sequence[str]) -> IdSketches:
    return tuple(IdSketch.from_column(batch[name]) for name in columns)


def merge_sketches(left: IdSketches, right: IdSketches) -> IdSketches:
    return tuple(map(IdSketch.merge, left, right))


def list_id_columns(
    schema: pa.Schema, left_out: Mapping[str, str], sample: pa.Table, known: Collection[str] = ()
) -> list[str]:
    """Return the first of the non-features `left_out` that are ids, or are `known` to be.

    `sample` holds rows of the columns that were candidate features.
    """
    names = [
        column.name
        for column in schema
        if column.name in left_out
        and get_content_kind(column.type) in ("number", "text")
        and not pa.types.is_boolean(column.type)
        and (column.name in known or _is_id_column(column.name, left_out[column.name], sample))
    ]
    # A name that occurs twice cannot select a column.
    return [name for name in names if names.count(name) == 1][:MAX_ID_COLUMNS]


def find_repeated_ids(table: Table, columns: Sequence[str], row_count: int) -> Record:
    """Return `build_repeated_id_record` of a pass over the id `columns`, if there are any."""
    if not columns:
        return {}

    def sketch_batches(batches: Iterator[pa.RecordBatch]) -> IdSketches:
        return reduce(merge_sketches, (sketch_ids(batch, columns) for batch in batches))

    sketches = table.summarise(columns, sketch_batches, merge_sketches)
    return build_repeated_id_record(columns, sketches, row_count) if sketches else {}


def build_repeated_id_record(
    columns: Sequence[str], sketches: IdSketches, row_count: int
) -> Record:
    """Return the run.json entry `repeated_ids`, or {} if no id repeats in most of the rows."""
    by_column = dict(zip(columns, sketches, strict=True))
    repeated = {
        name: sketch
        for name, sketch in by_column.items()
        if sketch.estimate_repeated_rows() > row_count / 2
    }
    # If the rows have their own key, an id with few values for so many rows is an attribute of
    # them, such as a customer's store.
    has_row_key = any(s.estimate_distinct_count() > 0.8 * row_count for s in sketches)
    min_count = max(MIN_ENTITY_COUNT, row_count**0.5 if has_row_key else 0)
    entries = [
        {"column": name, "distinct": count, "rows_per_id": round(sketch.row_count / count, 1)}
        for name, sketch in repeated.items()
        if (count := sketch.estimate_distinct_count()) >= min_count
    ]
    return {"repeated_ids": entries} if entries else {}


def warn_of_repeated_ids(record: Record, left_out: Mapping[str, str], progress: Progress) -> None:
    """Warn of the repeated ids that were left out automatically, not by the user's settings."""
    names = [
        entry["column"]
        for entry in record.get("repeated_ids", ())
        if left_out[entry["column"]] not in REQUESTED_REASONS
    ]
    if names:
        progress.warn(
            f"Most rows share their {' and '.join(map(repr, names))} with other rows, as in an "
            "event log. To cluster customers or other entities, first aggregate to one row for "
            "each; to cluster the rows without this warning, name the ids in --exclude."
        )


def _is_id_column(name: str, reason: str, sample: pa.Table) -> bool:
    """Return whether the name or the values mark an id, other than a postal code or a phone."""
    if is_id_or_address_name(name):
        return is_id_name(name)
    if reason in (ID, COUNTER, CODE):
        return True
    if reason == TIME or name not in sample.column_names:
        return False
    cells = to_decoded_array(sample[name][:SKETCH_SIZE]).drop_null()
    is_text = get_content_kind(cells.type) == "text"
    return is_text and 2 * int(match_cells(cast_to_text(cells), _TEXT_ID).sum()) > len(cells)
