"""Recording a published drift in a kept model, so that it does not fail the next run's gate."""

from dataclasses import replace

import numpy as np

from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.model.assignment.row_assignments import sum_by_cluster
from ensemble_lib.model.feature_model import Baseline, Model
from ensemble_lib.model.monitoring.distributions import Distributions
from ensemble_lib.preprocessing.features.encoding import EncodedRows

MIN_SHARE = 1e-9
"""Of a cluster that is empty only in this sample, as `Baseline.centres` omits those of share 0."""


def renew_baseline(model: Model, fit: Fit) -> Model:
    """Return `model` with the drift statistics of the sample of `fit`; no assignment changes."""
    values, weights = fit.labelled_sample.values, fit.labelled_sample.weights
    rows, encoded = model.transformer.transform(values), EncodedRows(values, weights < 0)
    distributions = Distributions.fit(model.encoder, encoded, weights / fit.sample.base_weight)

    def measure_baseline(model: Model) -> Baseline:
        assignments, is_outlier, _ = model.assign_points(rows)
        sizes = sum_by_cluster(assignments.cluster, weights, model.k)
        return replace(
            model.baseline,
            shares=np.where(model.baseline.shares > 0, (sizes / sizes.sum()).clip(MIN_SHARE), 0),
            mean_belief=float(assignments.belief @ weights / sizes.sum()),
            outlier_share=float(np.average(is_outlier, weights=weights)),
            distributions=distributions,
        )

    regrouping = model.regrouping and replace(
        model.regrouping, assigner_baseline=measure_baseline(model.without_edits())
    )
    return replace(model, baseline=measure_baseline(model), regrouping=regrouping)
