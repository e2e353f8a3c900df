"""Drift: how far new rows differ from a model's baseline."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.progress import Progress
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.model.drift_counter import ColumnChanges
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.label_model import LabelModel
from ensemble_lib.model.monitoring.column_drift import (
    DRIFT_WARNING_THRESHOLD,
    ColumnChange,
    format_changes,
    has_significant_change,
    select_drifted_columns,
)
from ensemble_lib.preprocessing.sampling.sample_sizes import SAMPLE_ROWS


def measure_drift(
    model: Model | LabelModel,
    sizes: Floats,
    mean_belief: float,
    outlier_share: float,
    changes: ColumnChanges | None = None,
    row_count: float | None = None,
) -> dict[str, Any]:
    """Return the `drift` entry of run.json; `sizes` counts the new rows in each cluster.

    With the effective `row_count`, only significant differences enter the score.
    """
    columns, reference_columns = changes or ColumnChanges({})
    baseline = model.baseline
    shares = sizes / (sizes.sum() or 1)
    before, after = baseline.shares, shares
    if isinstance(model, Model) and isinstance(assigner := model.assigner, CentroidAssigner):
        before, after = assigner.pool_shares(before), assigner.pool_shares(after)
    shift = float(np.abs(after - before).sum() / 2) if sizes.any() else 1.0
    # A mean of beliefs varies no more than a share of the same size, so the same test is valid.
    comparisons: list[tuple[float, ArrayLike, ArrayLike]] = [
        (shift, before, after),
        (baseline.mean_belief - mean_belief, [baseline.mean_belief], [mean_belief]),
        (outlier_share - baseline.outlier_share, [baseline.outlier_share], [outlier_share]),
    ]
    if row_count is not None:
        distributions = baseline.distributions
        counts = distributions.n_rows if distributions else SAMPLE_ROWS, row_count
        comparisons = [each for each in comparisons if has_significant_change(*each[1:], *counts)]
    drifts = _round_drifts(columns)
    score = round(max([0.0, *(each[0] for each in comparisons), *drifts.values()]), 6)
    since_baseline: dict[str, Any] = {"since_baseline": score}
    if reference_columns is not None:
        since_baseline = {
            "since_baseline": max(_round_drifts(reference_columns).values(), default=0.0),
            "baseline_changes": select_drifted_columns(reference_columns),
        }
    return {
        "score": score,
        **(since_baseline if isinstance(model, Model) else {}),
        "share_shift": round(shift, 6),
        "shares": [
            {"cluster": int(model.numbers[i]), **_format_comparison(baseline.shares[i], shares[i])}
            for i in np.argsort(model.numbers)
        ],
        "belief": _format_comparison(baseline.mean_belief, mean_belief),
        "far": _format_comparison(baseline.outlier_share, outlier_share),
        **({"columns": drifts, "changes": select_drifted_columns(columns)} if columns else {}),
    }


def warn_of_drift(drift: dict[str, Any], progress: Progress) -> None:
    """Warn if either drift score exceeds `DRIFT_WARNING_THRESHOLD`, naming what changed."""
    if drift["score"] > DRIFT_WARNING_THRESHOLD:
        details = format_changes(drift.get("changes", {})) or (
            f"the clusters' shares moved by {drift['share_shift']:.0%}, mean belief went from "
            f"{drift['belief']['fit']:.2f} to {drift['belief']['now']:.2f}, and "
            f"{drift['far']['now']:.0%} of the rows are outliers"
        )
        progress.warn(
            f"The rows have drifted by {drift['score']:.2f} since the last fit: {details}."
        )
    changes = drift.get("baseline_changes", {})
    if changes.keys() - drift.get("changes", {}).keys():
        progress.warn(
            f"Over several refits the rows have drifted by {drift['since_baseline']:.2f} from the "
            f"baseline: {format_changes(changes)}."
        )


def _round_drifts(columns: Mapping[str, ColumnChange]) -> dict[str, float]:
    return {name: round(float(change.drift), 6) for name, change in columns.items()}


def _format_comparison(at_fit: float, current: float) -> dict[str, float]:
    """Return the run.json pair `fit` and `now`, rounded to six decimals."""
    return {"fit": round(float(at_fit), 6), "now": round(float(current), 6)}
