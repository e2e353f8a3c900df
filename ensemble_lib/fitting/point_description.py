"""What a method must know of the geometry of the points that it clusters."""

from dataclasses import replace

import numpy as np

from ensemble_lib.core.fit_context import FitContext, ScaledColumns
from ensemble_lib.preprocessing.features.coders import Block
from ensemble_lib.preprocessing.features.scaling import is_scaled_robustly
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer


def describe_points(
    transformer: FeatureTransformer, blocks: list[Block], context: FitContext
) -> FitContext:
    """Return `context` with what a method must know of the points that `transformer` gives."""
    settings, columns = context.settings, None
    widths = [block.stop - block.start for block in blocks]
    weights = transformer.column_weights
    weights = np.ones(sum(widths)) if weights is None else weights
    by_column = all(is_scaled_robustly(block, settings.scaling) for block in blocks)
    if by_column and settings.distance == "euclidean" and transformer.projection is None:
        is_number = np.repeat([block.kind != "category" for block in blocks], widths)
        asinh_factors, scaling = np.zeros(len(weights)), transformer.scaling
        asinh_factors[scaling.asinh_columns] = scaling.asinh_factor
        columns = ScaledColumns(*(weights * [is_number, asinh_factors])[:, weights > 0])
    return replace(
        context,
        embedded=transformer.origin is not None,
        scaled_columns=columns,
        weight_spread=float(np.log(weights[weights > 0]).std()),
    )
