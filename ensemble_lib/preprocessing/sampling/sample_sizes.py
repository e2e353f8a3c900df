"""The sizes of the sample and of its coreset."""

from typing import NamedTuple

from ensemble_lib.core.settings.fit_settings import MAX_UNITS, FitSettings

SAMPLE_ROWS = 50_000
DEFAULT_UNITS = 1_500
UNITS_PER_CLUSTER = 20
UNITS_PER_POSSIBLE_CLUSTER = 3
"""Applies when k is "auto", as most tables have far fewer clusters than `max_k`."""
ROWS_PER_UNIT = 2
MIN_ROWS_PER_CLUSTER = 10


class SampleSizes(NamedTuple):
    max_units: int
    max_rows: int
    preferred_rows: int
    """The row count that the sample keeps as long as it fits the driver's memory."""
    min_rows: int
    """The row count that the sample keeps however wide the rows are."""


SIZES_FOR_PARTS = SampleSizes(
    DEFAULT_UNITS, SAMPLE_ROWS, SAMPLE_ROWS, ROWS_PER_UNIT * DEFAULT_UNITS
)
"""A fit in parts samples each part again, so its first sample does not grow with k."""


def compute_sample_sizes(settings: FitSettings) -> SampleSizes:
    """Return the limits on units and sampled rows that `units`, `k` and `max_k` imply."""
    if settings.units == "all":
        return SampleSizes(MAX_UNITS, MAX_UNITS, MAX_UNITS, MAX_UNITS)
    k = settings.max_k if settings.k == "auto" else settings.k
    units_per_cluster = UNITS_PER_POSSIBLE_CLUSTER if settings.k == "auto" else UNITS_PER_CLUSTER
    units = (
        max(DEFAULT_UNITS, units_per_cluster * k) if settings.units == "auto" else settings.units
    )
    preferred_rows = min_rows = ROWS_PER_UNIT * units
    if settings.units == "auto":
        min_rows = max(ROWS_PER_UNIT * DEFAULT_UNITS, MIN_ROWS_PER_CLUSTER * k)
    return SampleSizes(units, max(SAMPLE_ROWS, preferred_rows), preferred_rows, min_rows)
