"""Data augmentation for the rule search on small tables: synthetic rows, labelled by the model."""

from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.reporting.explanation.row_sampling import RowSubset

MAX_ROWS, MAX_VALUES = 3_000, 200_000
"""Size up to which the training set is augmented, in rows and in rows × columns."""
MAX_SYNTHETIC_PER_ROW = 10
N_NEIGHBOURS = 20


class TrainingSet(NamedTuple):
    values: Floats
    clusters: Ints
    core: Bools
    weights: Floats


def add_synthetic_rows(fit: Fit, rows: RowSubset, rng: np.random.Generator) -> TrainingSet:
    """Return `rows`, followed by synthetic rows that mix the features of a row and a neighbour.

    Only `rows` are mixed, so held-out rows do not leak into the training set. The model labels the
    synthetic rows; there are none if `rows` leave no room within the size limits.
    """
    sample, model, n_rows = fit.labelled_sample, fit.model, len(rows.indices)
    values = sample.values[rows.indices]
    real = TrainingSet(values, rows.clusters, sample.assignments.core[rows.indices], rows.weights)
    max_rows = min(MAX_ROWS, MAX_VALUES // values.shape[1])
    n_per_row = min(max_rows // n_rows - 1, MAX_SYNTHETIC_PER_ROW)
    if n_per_row < 1:
        return real
    points, parents = sample.points[rows.indices], np.tile(np.arange(n_rows), n_per_row)
    neighbours = find_nearest(points, points, N_NEIGHBOURS).index
    partners = neighbours[parents, rng.integers(neighbours.shape[1], size=len(parents))]
    widths = [block.stop - block.start for block in model.encoder.blocks]
    is_swapped = rng.random((len(parents), len(widths))) < 0.5
    parent_values, partner_values = values[parents], values[partners]
    mixed = np.where(is_swapped.repeat(widths, axis=1), partner_values, parent_values)
    assignments = model.assign_points(model.transformer.transform(mixed)).assignments
    clusters = np.where(assignments.cluster < 0, model.k, assignments.cluster).clip(max=model.k)
    # A mix of two rows with many duplicates may never occur, so its weight is capped.
    weights = np.minimum(rows.weights, rows.weights.min() * 2)[parents]
    synthetic = TrainingSet(mixed, clusters, assignments.core, weights)
    return TrainingSet._make(map(np.concatenate, zip(real, synthetic, strict=True)))
