"""A bounded, mergeable sample of the hinted rows, in which every label has an equal quota."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Floats, Ints, sum_by_group
from ensemble_lib.core.errors import InputError

MAX_HINTED_ROWS = 3_000
"""The number of distinct rows that the labels' quotas add up to."""
MAX_LABELS = 500


class BatchHints(NamedTuple):
    indices: Ints
    """Of the rows that have a hint."""
    labels: pa.Array
    markers: frozenset[str]
    """The default missing-value markers in the other rows, with "" for empty or null cells."""


class HintReader(Protocol):
    @property
    def name(self) -> str:
        """The column of hints."""

    def read_labels(self, batch: pa.RecordBatch) -> BatchHints:
        """Return the hints in `batch`."""


@dataclass(frozen=True)
class HintSample:
    """For each label, the distinct rows with the smallest hashes, in order of label and hash."""

    column: str
    rows: pa.Table
    hashes: Ints
    labels: pa.Array
    counts: Floats
    """The number of table rows that each row represents."""
    weights: Floats
    """Their total row weight."""
    markers: frozenset[str]

    def encode_labels(self) -> tuple[list[str], Ints]:
        """Return the distinct labels in ascending order, and each row's index into them."""
        names = self.labels.unique().sort()
        return names.to_pylist(), pc.index_in(self.labels, names).to_numpy().astype(np.intp)

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Merge duplicates and apply the quota, which only falls as labels are added.

        Raises InputError for more than `MAX_LABELS` labels.
        """
        whole = cls(
            parts[0].column,
            pa.concat_tables(part.rows for part in parts),
            np.concatenate([part.hashes for part in parts]),
            pa.concat_arrays([part.labels for part in parts]),
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.weights for part in parts]),
            frozenset[str]().union(*(part.markers for part in parts)),
        )
        names, codes = whole.encode_labels()
        if len(names) > MAX_LABELS:
            raise InputError(
                f"Column {whole.column!r} has over {MAX_LABELS} labels; --hints needs one label "
                "for each cluster, and empty cells in the other rows."
            )
        hash_ranks = np.unique(whole.hashes, return_inverse=True)[1]
        _, first, inverse = np.unique(
            codes * len(codes) + hash_ranks, return_index=True, return_inverse=True
        )
        ranks = np.arange(len(first)) - np.searchsorted(codes[first], codes[first])
        kept = ranks < MAX_HINTED_ROWS // max(len(names), 1)
        return cls(
            whole.column,
            whole.rows.take(first[kept]),
            whole.hashes[first[kept]],
            whole.labels.take(first[kept]),
            sum_by_group(inverse, whole.counts)[kept],
            sum_by_group(inverse, whole.weights)[kept],
            whole.markers,
        )
