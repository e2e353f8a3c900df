"""The scaling of a segmentation, which is continuous in the rows: no threshold decides it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints, compute_weighted_quantile
from ensemble_lib.core.fit_context import ScaledColumns
from ensemble_lib.core.numerics.quantization import quantize_values
from ensemble_lib.core.serialization import stored
from ensemble_lib.preprocessing.features.imputation import (
    MixtureImputer,
    MixtureParameters,
    fit_cluster_imputer,
)
from ensemble_lib.preprocessing.features.scaling import SPAN, Scaling

KNEE = 1.5
"""The offset at which compression begins, as a multiple of the squared mean root of the offsets.
Unlike the mean offset, that scale is hardly inflated by a heavy tail."""
OUTLIER_THRESHOLD = 3.5
"""Values beyond this many standard deviations are compressed further."""


@stored("rescaling")
@dataclass(frozen=True)
class Rescaling:
    """Undoes the first scaling's asinh, which only some columns get, and applies `scaling`."""

    asinh_factors: Floats
    """The first scaling's, for each column; 0 if it is linear."""
    scaling: Scaling
    imputer_means: Floats | None = None
    """The segments' means, if the fit had missing values; they then replace the first imputer."""
    imputer_parameters: MixtureParameters | None = None

    @cached_property
    def imputer(self) -> MixtureImputer | None:
        if self.imputer_means is None:
            return None
        return MixtureImputer(self.imputer_means, self.imputer_parameters)


def rescale_points(points: Floats, rescaling: Rescaling | None) -> Floats:
    """Return the quantised `points` under `rescaling`; `points` itself if that is None.

    NaNs get their expected values if `rescaling` has an imputer.
    """
    if rescaling is None:
        return points
    restored = invert_asinh(points, rescaling.asinh_factors)
    rescaled = quantize_values(rescaling.scaling.apply(restored))
    if rescaling.imputer is not None:
        rescaling.imputer.impute_expected_values(rescaled, np.isnan(rescaled))
    return rescaled


def has_imputer(rescaling: Rescaling | None) -> bool:
    """Return whether `rescaling` takes points with missing values."""
    return rescaling is not None and rescaling.imputer_means is not None


def add_imputer(rescaling: Rescaling, points: Floats, weights: Floats, labels: Ints) -> Rescaling:
    """Return `rescaling` with an imputer of the clusters `labels`; `points` are not rescaled."""
    imputer = fit_cluster_imputer(rescale_points(points, rescaling), weights, labels)
    return replace(rescaling, imputer_means=imputer.means, imputer_parameters=imputer.parameters)


def fit_rescaling(points: Floats, weights: Floats, columns: ScaledColumns) -> Rescaling:
    """Compress each number by asinh around its interquartile mean, standardise it and weight it.

    Other columns are halved, which gives a category of two equal levels a variance of 1. NaNs
    are ignored.
    """
    points, width = invert_asinh(points, columns.asinh_factors), points.shape[1]
    centre, factor = np.zeros(width), np.full(width, 2 / SPAN)
    threshold = np.full(width, np.finfo(float).max)
    spans = np.fmax.reduce(points) - np.fmin.reduce(points)
    numbers = np.flatnonzero((columns.number_weights > 0) & (spans > 0))
    asinh_factor = columns.number_weights[numbers]
    threshold[numbers] = OUTLIER_THRESHOLD * asinh_factor
    for index, column in enumerate(numbers):
        present = ~np.isnan(points[:, column])
        values, shares = points[present, column], weights[present] / weights[present].sum()
        central = compute_weighted_quantile(values, weights[present], np.linspace(0.25, 0.75, 101))
        centre[column] = central.mean()
        offsets = values - centre[column]
        factor[column] = 1 / (KNEE * (shares @ np.sqrt(np.abs(offsets))) ** 2)
        compressed = np.arcsinh(offsets * factor[column])
        asinh_factor[index] /= np.sqrt(shares @ (compressed - shares @ compressed) ** 2)
    scaling = Scaling(centre, factor, numbers, asinh_factor, threshold)
    return Rescaling(columns.asinh_factors, scaling)


def invert_asinh(points: Floats, factors: Floats) -> Floats:
    """Return `points` with sinh(x / factor) in each column whose factor is not 0; not in place."""
    if not len(columns := factors.nonzero()[0]):
        return points
    restored, exponents = points.copy(order="K"), points[:, columns] / factors[columns]
    restored[:, columns] = np.sinh(exponents.clip(-300, 300))
    return restored
