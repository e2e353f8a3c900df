"""A user's label matrix as an Arrow table."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.tasks import SERIAL, ThreadRunner
from ensemble_lib.io.frames import convert_series, read_named_table

CACHE_CELLS = 1 << 15
"""Cells transposed at a time, to fit the CPU cache."""
BLOCK_CELLS = 1 << 21
"""Cells in one task and one record batch."""


def convert_label_matrix(labels: Any, runner: ThreadRunner = SERIAL) -> pa.Table:
    """Return labels of shape (n_rows, n_members) as a table with one column per member.

    NumPy and pandas columns are dictionary-encoded, so that later passes need not hash the cells.
    Raises InputError for an array that is empty or not two-dimensional.
    """
    if (table := read_named_table(labels)) is not None:
        return table
    if isinstance(labels, pd.DataFrame):
        columns = [convert_series(column).dictionary_encode() for _, column in labels.items()]
        return pa.table(columns, list(map(str, labels)))
    matrix = labels if isinstance(labels, np.ndarray) else np.array(labels, dtype=object)
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"Labels must be a matrix of rows × members, not of shape {matrix.shape}.")
    if matrix.dtype.kind not in "iuf" or np.ma.isMaskedArray(matrix):
        return convert_label_matrix(
            pd.DataFrame(matrix.astype(str) if matrix.dtype.kind == "S" else matrix)
        )
    blocks = (matrix[rows] for rows in split_row_blocks(len(matrix), matrix.shape[1], BLOCK_CELLS))
    return pa.Table.from_batches(runner.stream_results(_convert_block, blocks))


def _convert_block(block: np.ndarray) -> pa.RecordBatch:
    """Return a block of labels as a batch of dictionary-encoded columns."""
    columns = np.empty(block.shape[::-1], block.dtype.newbyteorder("="))
    for rows in split_row_blocks(len(block), len(columns), CACHE_CELLS):
        columns[:, rows] = block[rows].T
    return pa.record_batch(list(map(_encode_labels, columns)), list(map(str, range(len(columns)))))


def _encode_labels(column: np.ndarray) -> pa.DictionaryArray:
    """Dictionary-encode `column`; integers in a short range are indexed by their offset."""
    if column.dtype.kind != "f":
        low, high = int(column.min()), int(column.max())
        if high - low < 127:
            values = np.array(range(low, high + 1), column.dtype)
            indices = (column - low).astype(np.int8)
            return pa.DictionaryArray.from_arrays(indices, values, safe=False)
    return pa.array(column).dictionary_encode()
