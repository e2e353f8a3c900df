"""When the rows need a fresh fit instead of a warm start, why, and with how many clusters."""

from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.fitting.refit.change_tests import (
    has_significant_share_drop,
    is_significantly_larger,
)
from ensemble_lib.model.assignment.assigner import AssignerOutput
from ensemble_lib.model.assignment.row_assignments import sum_by_cluster
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.monitoring.border_density import MIN_CLUSTER_ROWS
from ensemble_lib.model.monitoring.column_drift import DRIFT_WARNING_THRESHOLD, compare_columns
from ensemble_lib.preprocessing.features.encoding import EncodedRows

MAX_UNSEEN_SHARE = 0.5
"""With more rows of unseen levels, the previous model's labels are unreliable."""
MAX_RENAMED_SHARE = 0.1
"""With more rows of unseen levels, a depleted cluster is taken for a renamed level."""
MAX_OUT_OF_RANGE_INCREASE = 0.25
"""With a larger increase in the share of rows outside the fitted ranges, the scaling is outdated.
"""
MAX_OUTLIER_SHARE_INCREASE = 0.5
"""With a larger increase in the share of outliers, the metric is outdated."""
MAX_COVERED_OUTLIER_INCREASE = 0.1
"""Up to this increase in the share of outliers, the previous clusters still cover the rows."""
MIN_RELIABLE_ROWS, MAX_GROWTH_FACTOR = 1_000, 3
"""A model of fewer rows is replaced once the table has grown by more than this factor."""


class Restart(NamedTuple):
    """The decision to fit afresh."""

    reason: str
    """A sentence for run.json's `refit_reason`."""
    holds_k: bool = False
    """Whether the fit keeps the previous cluster count, although k is "auto"."""

    def get_k(self, previous: Model, settings: FitSettings) -> int | None:
        """Return the count to hold; None if `settings` fix another or exclude it."""
        count = previous.baseline.cluster_count
        is_free = settings.k == "auto" and settings.with_k_for_levels().k == "auto"
        is_allowed = settings.with_k_for_levels().min_k <= count <= settings.max_k
        return count if self.holds_k and is_free and is_allowed else None

    def format_reason(self, previous: Model, settings: FitSettings) -> str:
        """Return `reason`, and whether the cluster count was held."""
        if (count := self.get_k(previous, settings)) is None:
            return self.reason
        return f"{self.reason} The fresh fit kept k = {count}."


def is_undersampled(model: Model, row_count: float) -> bool:
    """Return whether `model` was fitted on few rows, and `row_count` is several times as large."""
    fitted_rows = model.get_provenance().fitted_rows or MIN_RELIABLE_ROWS
    return fitted_rows < MIN_RELIABLE_ROWS and row_count > MAX_GROWTH_FACTOR * fitted_rows


def check_unseen_levels(
    encoded: EncodedRows, weights: Floats, max_share: float = MAX_UNSEEN_SHARE
) -> Restart | None:
    """Return a restart if significantly more than `max_share` of the rows have an unseen level."""
    share = float(np.average(encoded.unseen, weights=weights))
    if not _has_increased(share, 0, max_share, weights):
        return None
    return Restart(f"{share:.0%} of the rows have a category level that is new.", holds_k=True)


def check_coverage(
    previous: Model, encoded: EncodedRows, output: AssignerOutput, weights: Floats
) -> Restart | None:
    """Return a restart if `previous`, which gave `output`, no longer suits the `encoded` rows."""
    baseline, provenance = previous.baseline, previous.get_provenance()
    row_count, labels = float(weights.sum()), output.assignments.cluster
    if is_undersampled(previous, row_count):
        reason = (
            f"The previous model was fitted on only {provenance.fitted_rows:,.0f} rows, and the "
            f"sample now has {row_count:,.0f}."
        )
        return Restart(reason, holds_k=provenance.is_k_given)

    sizes = sum_by_cluster(labels, weights, previous.k)
    pairs = zip(sizes, baseline.shares, strict=True)
    if any(has_significant_share_drop(size, share, row_count) for size, share in pairs) and (
        restart := check_unseen_levels(encoded, weights, MAX_RENAMED_SHARE)
    ):
        return restart

    outlier_share = float(np.average(output.outlier, weights=weights))
    out_of_range = previous.transformer.flag_outliers(encoded.values)
    out_of_range_share = float(np.average(out_of_range, weights=weights))
    fitted_share = baseline.out_of_range_share
    if fitted_share is None:
        fitted_share = 0 if _has_column_drift(previous, encoded, weights) else out_of_range_share
    if _has_increased(out_of_range_share, fitted_share, MAX_OUT_OF_RANGE_INCREASE, weights):
        reason = (
            f"{out_of_range_share:.0%} of the rows are outside the range that the scaling was "
            f"fitted for ({fitted_share:.0%} at the fit)."
        )
    elif _has_increased(outlier_share, baseline.outlier_share, MAX_OUTLIER_SHARE_INCREASE, weights):
        reason = (
            f"{outlier_share:.0%} of the rows are outliers to the previous model "
            f"({baseline.outlier_share:.0%} at the fit)."
        )
    else:
        return None
    if outlier_share - baseline.outlier_share <= MAX_COVERED_OUTLIER_INCREASE:
        return Restart(reason, holds_k=True)
    # Outliers beside clusters that are all still there need clusters of their own.
    inlier_sizes = sum_by_cluster(labels, weights * ~output.outlier, previous.k)
    has_all_clusters = (inlier_sizes[baseline.shares > 0] >= MIN_CLUSTER_ROWS).all()
    return Restart(reason, holds_k=provenance.is_k_given and not has_all_clusters)


def _has_increased(share: float, fitted_share: float, max_increase: float, weights: Floats) -> bool:
    """Return whether `share` exceeds `fitted_share` by `max_increase`, and significantly."""
    is_significant = is_significantly_larger(share, fitted_share, float(weights.sum()))
    return is_significant and share - fitted_share > max_increase


def _has_column_drift(model: Model, encoded: EncodedRows, weights: Floats) -> bool:
    """Return whether a column's drift warrants a warning, or cannot be measured."""
    if (distributions := model.baseline.distributions) is None:
        return True
    changes = compare_columns(
        model.encoder, distributions, distributions.count_rows(encoded, weights)
    )
    return any(change.drift > DRIFT_WARNING_THRESHOLD for change in changes.values())
