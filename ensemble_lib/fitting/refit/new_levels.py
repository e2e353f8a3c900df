"""Adding new category levels to a model without moving its clusters.

The encoder and the transformer are fitted again. A regression then maps their points into the
space of the previous assigner, which keeps its units and borders.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.quantization import quantize_values
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.fitting.point_description import describe_points
from ensemble_lib.fitting.presence import weight_presence_by_importance
from ensemble_lib.fitting.refit.assigner_update import shift_clusters
from ensemble_lib.fitting.refit.refit_record import MAX_UNREPORTED_CHANGE
from ensemble_lib.model.assignment.assigner import Assigner, apply_metric
from ensemble_lib.model.monitoring.border_density import MIN_CLUSTER_ROWS
from ensemble_lib.preprocessing.features.encoding import EncodedRows, Encoder
from ensemble_lib.preprocessing.features.preparation import prepare_features
from ensemble_lib.preprocessing.features.rescaling import add_imputer, fit_rescaling
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer
from ensemble_lib.preprocessing.sampling.sample import Sample

MIN_NEW_LEVEL_SHARE = 0.01
"""Rarer new levels stay unseen, and count as missing values."""
IMPUTED_ROW_WEIGHT = 0.01
"""In the regression; an imputed position must decide only what the complete rows leave open."""
MIN_SINGULAR_RATIO = 1e-3
"""Weaker directions are the rounding errors of a category's collinear indicators."""


class ExtendedModel(NamedTuple):
    encoder: Encoder
    transformer: FeatureTransformer
    assigner: Assigner
    offset: Floats
    """The translation of the assigner's space."""
    learned_share: float
    """The share of the rows whose levels are no longer unseen."""
    preserves_labels: bool
    """Whether the other rows keep their clusters, but for `MAX_UNREPORTED_CHANGE`."""


def learn_new_levels(
    previous_transformer: FeatureTransformer,
    previous_assigner: Assigner,
    previous_encoded: EncodedRows,
    sample: Sample,
    schema: pa.Schema,
    columns: ColumnSettings,
    context: FitContext,
) -> ExtendedModel | None:
    """Return a model that knows the unseen levels of `sample`; None if too few rows would gain."""
    weights = sample.weights / sample.base_weight
    min_weight = max(MIN_NEW_LEVEL_SHARE * weights.sum(), MIN_CLUSTER_ROWS)
    if weights @ previous_encoded.unseen < min_weight:
        return None
    context = replace(context, progress=Progress())  # the first fit has warned of the columns
    encoder, transformer, *_ = prepare_features(sample, schema, columns, context)
    encoded = encoder.encode_table(sample.rows)
    if (learned_weight := weights @ (previous_encoded.unseen & ~encoded.unseen)) < min_weight:
        return None

    previous_rows = previous_transformer.transform(previous_encoded.values)
    previous_labels = previous_assigner.assign(*previous_rows).assignments.cluster
    scaled_columns = describe_points(transformer, encoder.blocks, context).scaled_columns
    if previous_transformer.rescaling is not None and scaled_columns is not None:
        assigned = previous_labels >= 0
        points = transformer.transform_without_imputation(encoded.values[assigned])
        rescaling = fit_rescaling(points, weights[assigned], scaled_columns)
        if np.isnan(points).any():
            rescaling = add_imputer(rescaling, points, weights[assigned], previous_labels[assigned])
        transformer = replace(transformer, rescaling=rescaling)
    transformer = weight_presence_by_importance(
        transformer, encoded.values, weights, previous_labels
    )
    rows = transformer.transform(encoded.values)
    metric, offset = _fit_affine_map(
        rows.points,
        apply_metric(previous_rows.points, previous_assigner.metric),
        weights * np.where(previous_rows.present_share < 1, IMPUTED_ROW_WEIGHT, 1),
    )
    shifts = np.tile(-offset, (previous_assigner.k, 1))
    assigner = replace(
        shift_clusters(previous_assigner, shifts, context.settings.seed), metric=metric
    )
    is_moved = assigner.assign(*rows).assignments.cluster != previous_labels
    moved_share = weights @ (is_moved & ~previous_encoded.unseen) / weights.sum()
    return ExtendedModel(
        encoder,
        transformer,
        assigner,
        -offset,
        float(learned_weight / weights.sum()),
        bool(moved_share <= MAX_UNREPORTED_CHANGE),
    )


def _fit_affine_map(points: Floats, targets: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the quantised matrix and offset that map `points` to `targets` by least squares."""
    mean, target_mean = np.average(points, 0, weights), np.average(targets, 0, weights)
    scales = np.sqrt(weights)[:, None]
    inputs, outputs = (points - mean) * scales, (targets - target_mean) * scales
    matrix = quantize_values(np.linalg.lstsq(inputs, outputs, rcond=MIN_SINGULAR_RATIO)[0])
    return matrix, quantize_values(target_mean - mean @ matrix)
