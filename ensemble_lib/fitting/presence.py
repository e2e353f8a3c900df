"""How much belief a row loses for each missing value."""

from dataclasses import replace

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints, divide_or_default
from ensemble_lib.core.numerics.groups import compute_group_means
from ensemble_lib.core.numerics.quantization import GRID_STEP, quantize_values
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer


def weight_presence_by_importance(
    transformer: FeatureTransformer, values: Floats, weights: Floats, clusters: Ints
) -> FeatureTransformer:
    """Return `transformer` with half of its presence weight shared by between-cluster variance.

    An imputed value is typical of some cluster, so a row that lacks the one column which separates
    the clusters would otherwise be core.
    """
    assigned = clusters >= 0
    values, weights, clusters = values[assigned], weights[assigned], clusters[assigned]
    points = replace(transformer, projection=None, origin=None).transform(values).points
    labels, presence = np.unique(clusters, return_inverse=True)[1], transformer.presence_weights
    shares = np.bincount(labels, weights) / weights.sum()
    centroids = compute_group_means(points, weights, labels)
    variances = shares @ (centroids - shares @ centroids) ** 2
    # A feature of several columns, such as a category, counts as one value, in its first column.
    starts, presence = np.flatnonzero(presence), presence.copy()
    importance = np.add.reduceat(variances, starts)
    factors = (1 + divide_or_default(importance, importance.mean(keepdims=True), 1)) / 2
    presence[starts] = np.maximum(presence[starts] * factors / factors.max(), GRID_STEP)
    return replace(transformer, presence_weights=quantize_values(presence))
