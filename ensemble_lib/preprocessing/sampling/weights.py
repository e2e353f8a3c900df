"""Row weights: their validation, and whether they are row counts or relative weights."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Bools, Floats
from ensemble_lib.core.arrow_values import to_decoded_array, to_floats
from ensemble_lib.core.errors import InputError, InsufficientDataError

MAX_ROW_COUNT = 2**40
"""A larger weight is not a row count; sums of such integers would not be exact."""
MAX_ROW_WEIGHT = 1e100
"""Keeps the weighted sums finite."""


def read_weights(column: pa.Array, name: str) -> Floats:
    """Return the numeric column `name` as quantised weights; InputError if one is invalid."""
    weights = to_floats(to_decoded_array(column)).astype(np.float64, copy=False)
    is_valid = (weights >= 0) & (weights <= MAX_ROW_WEIGHT)
    if is_valid.all():
        return quantize_weights(weights)
    value = weights[is_valid.argmin()]
    if np.isnan(value):
        cause = "a missing weight"
    elif np.isinf(value):
        cause = "an infinite weight"
    else:
        cause = f"the weight {value:g}"
    limit = f"at most {MAX_ROW_WEIGHT:g}" if MAX_ROW_WEIGHT < value < np.inf else "finite"
    raise InputError(
        f"Column {name!r} has {cause}; each row needs a weight that is {limit} and not negative, "
        "or 0 to be ignored."
    )


def quantize_weights(weights: Floats) -> Floats:
    """Round all but row counts to 24 significant bits, so that sums are order-independent."""
    if (is_count := _match_row_counts(weights)).all():
        return weights
    fractions, exponents = np.frexp(weights)
    rounded = np.ldexp(fractions.astype(np.float32).astype(np.float64), exponents)
    return np.where(is_count, weights, rounded)


def _match_row_counts(weights: Floats) -> Bools:
    """Return the mask of the integers up to `MAX_ROW_COUNT`."""
    is_integer: Bools = weights == np.rint(weights)
    return is_integer & (weights <= MAX_ROW_COUNT)


@dataclass(frozen=True)
class WeightSummary:
    """Mergeable statistics of a weight column."""

    total: float = 0.0
    squared_total: float = 0.0
    maximum: float = 0.0
    are_counts: bool = True
    """Whether all weights are integers, which stand for so many observed rows."""

    @classmethod
    def from_weights(cls, weights: Floats) -> Self:
        return cls(
            float(weights.sum()),
            float(np.square(weights).sum()),
            float(weights.max(initial=0)),
            bool(_match_row_counts(weights).all()),
        )

    def merge(self, other: Self) -> Self:
        return type(self)(
            self.total + other.total,
            self.squared_total + other.squared_total,
            max(self.maximum, other.maximum),
            self.are_counts and other.are_counts,
        )

    @property
    def unit(self) -> float:
        """The weight of one observation; 1 for row counts.

        Other weights, such as a survey's, have an arbitrary scale, which must not decide
        significance tests. In this unit they sum to Kish's effective sample size.
        """
        if self.are_counts:
            return 1.0
        unit = self.squared_total / self.total or self.maximum  # tiny squares underflow
        return float(quantize_weights(np.array([unit]))[0])

    def require_positive_total(self, name: str) -> None:
        """Raise InputError if all weights of the column `name` are zero."""
        if not self.total:
            raise InsufficientDataError(
                f"All weights in column {name!r} are zero; at least one must be positive."
            )
