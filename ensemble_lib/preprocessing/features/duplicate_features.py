"""Detection of features that duplicate another: copies, unit conversions and renamed levels."""

from collections.abc import Sequence

import numpy as np

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.numerics.groups import renumber_labels
from ensemble_lib.preprocessing.features.coders import Block

MIN_ROWS = 20
"""With fewer distinct rows, columns may agree by chance."""
MIN_CORRELATION = 0.999
_PROJECTION_COUNT = 64
_SINGLE_PRECISION = 2.0**-22


def find_duplicate_features(values: Floats, blocks: Sequence[Block]) -> dict[str, str]:
    """Map each feature that is a linear function of a preceding one to that original.

    Categories that differ only in their levels' names count too. `values` are distinct encoded
    rows; with fewer than `MIN_ROWS`, the result is empty.
    """
    if len(values) < MIN_ROWS or len(blocks) < 2:
        return {}
    rng = np.random.default_rng(0)
    columns = [_reduce_to_column(values[:, b.start : b.stop], b) for b in blocks]
    # A random projection of the columns finds the few pairs that are worth comparing.
    projection = rng.uniform(-1, 1, (len(values), _PROJECTION_COUNT))
    centred = np.array([_centre_column(column) for column in columns])
    signatures = np.array([_normalise_vector(row) for row in centred @ projection])
    duplicates: dict[str, str] = {}
    for index, block in enumerate(blocks):
        similarities = np.abs(signatures[:index] @ signatures[index])
        for other in np.flatnonzero(similarities > 0.9).tolist():
            original = blocks[other]
            comparable = (block.kind == "vector") == (original.kind == "vector")
            if (
                comparable
                and original.name not in duplicates
                and _is_linear_function(columns[index], columns[other])
            ):
                duplicates[block.name] = original.name
                break
    return duplicates


def _reduce_to_column(values: Floats, block: Block) -> Floats:
    """Reduce a feature's encoded columns to one, which is NaN where the feature is missing."""
    if block.kind == "number":
        return values[:, 0]
    if block.kind != "category":
        return values @ np.random.default_rng(0).normal(size=(values.shape[1],))
    levels = renumber_labels(np.where(np.isnan(values[:, 0]), -1, values.argmax(axis=1)))
    # Unevenly spaced, so that no level is a rounding error away from another.
    return np.where(levels < 0, np.nan, np.sin(levels + 1.0))


def _centre_column(column: Floats) -> Floats:
    """Return the column centred and scaled to within ±2, with 0 for missing values."""
    present = np.isfinite(column)
    column = np.where(present, column, 0)
    column /= np.abs(column).max() or 1
    mean = column.sum() / max(int(present.sum()), 1)
    return (column - mean) * present


def _normalise_vector(vector: Floats) -> Floats:
    """Scale `vector` to unit norm; a zero vector is unchanged."""
    return vector / (np.linalg.norm(vector) or 1)


def _is_linear_function(column: Floats, original: Floats) -> bool:
    """Return whether `column` is a linear function of `original`, up to rounding errors.

    Correlation alone would also accept two columns that show the same distant clusters.
    """
    present = ~np.isnan(column)
    if present.sum() < MIN_ROWS or np.isnan(original[present]).any():
        return False
    column, original = column[present], original[present]
    y, x = _centre_column(column), _centre_column(original)
    if abs(_normalise_vector(x) @ _normalise_vector(y)) < MIN_CORRELATION:
        return False
    slope = x @ y / (x @ x)
    residuals = np.abs(y - slope * x)
    tolerance = _estimate_rounding_error(y) + abs(slope) * _estimate_rounding_error(x)
    return bool(residuals.max() <= tolerance)


def _estimate_rounding_error(column: Floats) -> float:
    """Return float32 precision, plus the smallest step between values if they are numerous.

    With enough distinct values, that step is the unit of their last digit.
    """
    steps = np.diff(np.unique(column))
    return _SINGLE_PRECISION + (float(steps.min()) if len(steps) >= MIN_ROWS else 0)
