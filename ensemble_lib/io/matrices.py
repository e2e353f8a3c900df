"""Matrices as tables, and features matched to a model's by position."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.arrow_values import (
    get_content_kind,
    to_csr_vectors,
    to_decoded_array,
    to_floats,
)
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.settings.column_settings import MAX_COLUMNS
from ensemble_lib.core.tables import concatenate_batches
from ensemble_lib.model.grouped_model import FeatureModel
from ensemble_lib.preprocessing.features.coders import VectorCoder

VECTOR_COLUMN = "features"
BlockResult = TypeVar("BlockResult")


def build_positional_names(width: int) -> list[str]:
    """Return scikit-learn's names for the columns of a matrix: x0, x1 and so on."""
    return [f"x{index}" for index in range(width)]


def infer_matrix_column_names(model: FeatureModel) -> list[str] | None:
    """Return all column names, used or not, if `model` was fitted on a matrix, or None."""
    if model.encoder.matrix_width:
        return build_positional_names(model.encoder.matrix_width)
    used_names = model.encoder.columns
    if used_names[0] != "x0" or not (last_match := re.fullmatch(r"x(\d{1,4})", used_names[-1])):
        return None
    names, used_set = build_positional_names(int(last_match[1]) + 1), set(used_names)
    return names if [name for name in names if name in used_set] == list(used_names) else None


def convert_matrix(matrix: Any) -> pa.Table:
    """Return `matrix` as a table: column by column, or one vector column if sparse or too wide."""
    if not isinstance(matrix, np.ndarray):
        return pa.table({VECTOR_COLUMN: _build_sparse_vectors(matrix)})
    if matrix.shape[1] > MAX_COLUMNS:
        return pa.table({VECTOR_COLUMN: _build_dense_vectors(matrix)})
    return pa.table(list(np.asfortranarray(matrix).T), build_positional_names(matrix.shape[1]))


def get_vector_size(model: FeatureModel) -> int | None:
    """Return the vector's length if the model's only input is one vector column; otherwise None."""
    coders = model.encoder.coders
    return None if len(coders) != 1 or coders[0].path else getattr(coders[0], "size", None)


@dataclass(frozen=True)
class PositionalModel:
    """A model applied to batches whose columns, or vector entries, match `names` by position."""

    model: FeatureModel
    names: Sequence[str]

    def assign(self, batch: pa.RecordBatch, watch: Any = None) -> pa.RecordBatch:
        """Return the assignments of `batch`; `watch` is passed to the model's `assign`."""
        return concatenate_batches(self._map_blocks(partial(self.model.assign, watch=watch), batch))

    def compute_support(self, batch: pa.RecordBatch) -> Floats:
        """Return the support of each row of `batch` for each cluster index."""
        return np.concatenate(self._map_blocks(self.model.compute_support, batch))

    def check_schema(self, schema: pa.Schema) -> None:
        """Raise InputError if the model cannot read columns of these types."""
        empty = pa.record_batch([pa.array([], field.type) for field in schema], schema.names)
        encoder, arranged = self.model.encoder, self._arrange_columns(empty).schema
        actual_names = dict(zip(encoder.columns, encoder.resolve_columns(arranged), strict=True))
        # A file may have no other way to store a vector, but in a typed frame text is an error.
        for coder in encoder.coders:
            is_text = get_content_kind(arranged.field(actual_names[coder.column]).type) == "text"
            if is_text and isinstance(coder, VectorCoder) and not coder.from_text:
                raise InputError(
                    f"Column {coder.name!r} is text, but the model needs a vector; convert it."
                )

    def _map_blocks(
        self, function: Callable[[pa.RecordBatch], BlockResult], batch: pa.RecordBatch
    ) -> list[BlockResult]:
        """Apply `function` to blocks of rows, to bound the memory of densified vectors."""
        blocks = split_row_blocks(batch.num_rows, len(self.names) // batch.num_columns)
        return [function(self._arrange_columns(batch[rows])) for rows in blocks]

    def _arrange_columns(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return `batch` with the model's column names, splitting or assembling vectors.

        Raises InputError if the number of features differs from the model's.
        """
        columns = batch.columns
        size = get_vector_size(self.model) if len(self.names) == 1 else None
        contents = [get_content_kind(column.type) for column in columns]
        if contents == ["vector"] and size is None:
            columns = list(_densify_vectors(columns[0], len(self.names)).T)
        elif len(contents) == size and set(contents) == {"number"}:
            columns = [
                _build_dense_vectors(
                    np.column_stack([to_floats(to_decoded_array(column)) for column in columns])
                )
            ]
        if len(columns) != len(self.names):
            raise _build_width_error(len(columns), size or len(self.names))
        return pa.record_batch(columns, list(self.names))


def _build_width_error(actual: int, expected: int) -> InputError:
    return InputError(
        f"The model takes {expected:,} features, not {actual:,}; pass those of the fit."
    )


def _densify_vectors(column: pa.Array, width: int) -> Floats:
    """Return a vector column as a matrix (n_rows, width), with NaN for null or empty vectors.

    Raises InputError if another vector's length is not `width`.
    """
    entries = to_csr_vectors(column)
    present_sizes = entries.sizes[entries.sizes > 0]
    if len(wrong_sizes := present_sizes[present_sizes != width]):
        raise _build_width_error(wrong_sizes[0], width)
    matrix = np.zeros((len(column), width), order="F")
    matrix[entries.compute_entry_coordinates()] = entries.values
    matrix[entries.sizes <= 0] = np.nan
    return matrix


def _build_dense_vectors(matrix: Floats) -> pa.Array:
    """Return the rows of `matrix` as a fixed-size list array."""
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def _build_sparse_vectors(matrix: Any) -> pa.Array:
    """Return the rows of a CSR matrix as structs in the layout of Spark's sparse vectors."""
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    n_rows, width = matrix.shape
    fields = {
        "type": np.zeros(n_rows, np.int8),
        "size": np.full(n_rows, width),
        "indices": pa.LargeListArray.from_arrays(matrix.indptr, matrix.indices),
        "values": pa.LargeListArray.from_arrays(matrix.indptr, matrix.data),
    }
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))
