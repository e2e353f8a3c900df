"""The result of a fit or refit, and the statistics that both derive from the labelled sample."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from ensemble_lib.clustering.methods.method_result import MethodResult
from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.numerics.groups import compute_cluster_spreads, compute_group_means
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.progress import Progress
from ensemble_lib.model.assignment.assigner import Assigner, apply_metric, apply_metric_unquantized
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.model.assignment.row_assignments import Assignments
from ensemble_lib.model.feature_model import Baseline, Model
from ensemble_lib.model.monitoring.border_contrast import measure_contrast
from ensemble_lib.model.monitoring.distributions import Distributions
from ensemble_lib.model.monitoring.verdict import build_verdict, warn_if_weak
from ensemble_lib.model.regrouping import Regrouping
from ensemble_lib.preprocessing.features.encoding import EncodedRows, Encoder
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer
from ensemble_lib.preprocessing.sampling.priority_sample import PrioritySampler
from ensemble_lib.preprocessing.sampling.sample import PartialSample, Sample


@dataclass(frozen=True)
class LabelledSample:
    """The sample's distinct rows, as the model transforms and assigns them."""

    values: Floats
    """rows × `Encoder.names`, unscaled; NaN where missing."""
    points: Floats
    weights: Floats
    assignments: Assignments
    """Its clusters are indices into `Model.numbers`."""


class PendingSearch(Protocol):
    """The search for rare clusters, for a caller that assigns all rows anyway."""

    @property
    def sampler(self) -> PrioritySampler: ...

    def find_groups(self, part: PartialSample | None) -> list[Bools]:
        """Return the rare clusters in the merged sample; with any, the fit must be repeated."""


@dataclass(frozen=True)
class Fit:
    model: Model
    record: dict[str, Any]
    """The fit's entries in run.json."""
    sample: Sample
    result: MethodResult
    """Its cluster c is the assigner's cluster `model.assigner.ranks[c]`."""
    labelled_sample: LabelledSample
    stability: Floats = field(default_factory=lambda: np.empty(0))
    """By cluster index; the last step of a fit measures it."""
    is_frozen: bool = False
    """Whether a refit kept the model because a column is broken; no later step may change it."""
    centres: Floats | None = None
    """clusters × encoded features, if they were measured on more rows than the sample has."""
    pending_search: PendingSearch | None = None
    """Set if the caller has taken over the pass that samples the outliers."""

    def label_units(self) -> Ints:
        """Return each unit of `result` as an index into `model.numbers`."""
        assigner, sample = self.model.assigner, self.labelled_sample
        if self.model.regrouping is None:
            return assigner.ranks[np.argmax(sum(self.result.supports), axis=1)]
        assigned = sample.assignments.cluster >= 0
        points = apply_metric(sample.points[assigned], assigner.metric)
        nearest_rows = find_nearest(self.result.units.points, points).index[:, 0]
        return sample.assignments.cluster[assigned][nearest_rows]


def compute_baseline(
    encoder: Encoder,
    transformer: FeatureTransformer,
    assigner: Assigner,
    labelled: LabelledSample,
    is_outlier: Bools,
    base_weight: float,
    regrouping: Regrouping | None = None,
) -> Baseline:
    """Compute the statistics against which later rows are tested for drift."""
    k = int(regrouping.clusters.max()) + 1 if regrouping else assigner.k
    assigned = labelled.assignments.cluster >= 0
    labels = labelled.assignments.cluster[assigned]
    points, weights = labelled.points[assigned], labelled.weights[assigned]
    metric_points = apply_metric_unquantized(points, assigner.metric)
    return replace(
        measure_sample(encoder, transformer, labelled, is_outlier, base_weight),
        shares=sum_by_group(labels, weights, k) / weights.sum(),
        centres=compute_group_means(points, weights, labels),
        spreads=compute_cluster_spreads(metric_points, weights, labels, k),
        contrast=measure_contrast(
            encoder.blocks, transformer, assigner, labelled.values[assigned], weights, regrouping
        ),
    )


def measure_sample(
    encoder: Encoder,
    transformer: FeatureTransformer,
    labelled: LabelledSample,
    is_outlier: Bools,
    base_weight: float,
) -> Baseline:
    """Return a baseline with the statistics of all rows, and none of single clusters."""
    assigned = labelled.assignments.cluster >= 0
    beliefs, weights = labelled.assignments.belief[assigned], labelled.weights[assigned]
    encoded = EncodedRows(labelled.values, np.zeros(len(labelled.values), bool))
    return Baseline(
        shares=np.empty(0),
        mean_belief=float(np.average(beliefs, weights=weights)),
        outlier_share=float(np.average(is_outlier, weights=labelled.weights)),
        centres=np.empty(0),
        distributions=Distributions.fit(encoder, encoded, labelled.weights / base_weight),
        out_of_range_share=float(
            np.average(transformer.flag_outliers(labelled.values), weights=labelled.weights)
        ),
    )


def build_fit_record(
    model: Model,
    labelled: LabelledSample,
    sample: Sample,
    background_share: float,
    progress: Progress,
) -> dict[str, Any]:
    """Return the run.json entries `k`, `verdict` and `sample`; warn if the verdict is weak."""
    k, assignments = model.baseline.cluster_count, labelled.assignments
    assigned_weights = labelled.weights * (assignments.cluster >= 0)
    core_share = float(np.average(assignments.core, weights=assigned_weights))
    baseline, has_members = model.baseline, not isinstance(model.assigner, CentroidAssigner)
    verdict = build_verdict(k, core_share, baseline.contrast, baseline.is_k_guessed, has_members)
    warn_if_weak(verdict, k, progress)
    return {
        "k": k,
        "verdict": verdict,
        "sample": {
            "rows": len(labelled.values),
            "complete": sample.complete,
            "units": len(model.assigner.points),
            "background": round(background_share, 6),
        },
    }
