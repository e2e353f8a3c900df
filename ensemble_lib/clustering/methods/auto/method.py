"""The default method: a stable segmentation, unless an ensemble finds reproducible clusters."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from ensemble_lib.clustering.members.families import MAX_MIXTURE_ROWS
from ensemble_lib.clustering.methods.auto import candidates, segmentation
from ensemble_lib.clustering.methods.auto.candidate_fusion import (
    build_ensemble_result,
    fuse_candidates,
)
from ensemble_lib.clustering.methods.auto.graph_ensemble import (
    MAX_MIXTURE_CLUSTERS,
    fit_graph_ensemble,
)
from ensemble_lib.clustering.methods.auto.support import NEGLIGIBLE, discount_support_by_resamples
from ensemble_lib.clustering.methods.method_result import MethodResult, ResampledFits
from ensemble_lib.clustering.selection.candidate_scoring import (
    Baseline,
    CandidateScores,
    score_candidates,
)
from ensemble_lib.clustering.selection.cluster_count import choose_cluster_count
from ensemble_lib.clustering.selection.sample_graph import MAX_SUBSAMPLE_ROWS, SampleGraph
from ensemble_lib.clustering.selection.validity_indices import compute_dimension_discount
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.contingency_scores import compute_ari
from ensemble_lib.core.numerics.groups import renumber_labels
from ensemble_lib.core.numerics.links import MAX_KD_TREE_DIMENSIONS
from ensemble_lib.core.tasks import SERIAL
from ensemble_lib.preprocessing.features.rescaling import rescale_points
from ensemble_lib.preprocessing.sampling.coreset import Coreset
from ensemble_lib.preprocessing.sampling.sample_sizes import SAMPLE_ROWS
from ensemble_lib.preprocessing.sampling.subsample import draw_subsample
from ensemble_lib.preprocessing.sampling.weighted_points import build_weighted_points

SUBSAMPLE_ROWS = 5_000
"""The number of rows that members run on. It is doubled for a medium-sized table with few columns,
where thin shapes need more rows and the neighbour search is fast."""
MIN_SCREENING_MARGIN = -3
"""If no candidate of the first round reaches this margin, further rounds would not win either. In
few dimensions it is lower, as the learnt metric changes more."""
MIN_CONFIRMING_CANDIDATES = 3
MIN_CONFIRMING_ARI = 0.93
"""If that many other candidates agree this well with the best, a second round changes little."""
MAX_SERIAL_ROWS = 500
"""On so few rows, the tasks take less time than starting a Spark job or a thread pool for them."""
SEGMENTATION_NAME = "compact cut"
"""The segmentation's name in run.json."""


class EnsembleEvidence(NamedTuple):
    """The ensemble's candidates and their scores."""

    fit: candidates.EnsembleFit
    labels: list[Ints]
    """points × candidates: for all points, then for each resample if these were fitted."""
    scores: CandidateScores
    resampled_labels: list[Ints]
    """The best candidate of each resample, or the candidates that stand in for these."""
    probability: float
    """That the ensemble beats the segmentation; 0 if the screening failed."""


def fit_auto(units: Coreset, k: int | None, context: FitContext) -> MethodResult:
    """Run the default method; it chooses k if that is None."""
    if len(units.rows) <= MAX_SERIAL_ROWS:
        context = replace(context, runner=SERIAL)
    graph, record = SampleGraph(units, k, context), {}
    if k is None:
        k, record["k_choice"] = choose_cluster_count(units, context, graph)
    if context.embedded or k > MAX_MIXTURE_CLUSTERS or k == len(units):
        result = fit_graph_ensemble(graph, k, context)
    else:
        result = _cluster_table(units, k, context)
    return replace(result, metadata=record | result.metadata)


def _cluster_table(units: Coreset, k: int, context: FitContext) -> MethodResult:
    """Fit the segmentation and the ensemble, select one, and measure it on resamples."""
    rng = context.create_rng("auto")
    with context.progress.time_stage("generate"):
        subsample = points, weights = draw_subsample(units, _count_rows(units, context), rng)
        sample, segments = segmentation.fit_sample_segments(units, k, context)
        rescaled = rescale_points(points, sample.rescaling)
    baseline = Baseline(segments.predict_labels(rescaled), rescaled, context.weight_spread)
    row_counts = weights / context.row_weight * len(points) / len(units.rows)
    evidence = evaluate_ensemble(subsample, row_counts, baseline, k, context)

    with context.progress.time_stage("agree"):
        segment_labels = []
        if evidence.probability < 1 - NEGLIGIBLE:
            fits = segmentation.fit_resampled_segmentations(sample, k, context)
            segment_labels = [renumber_labels(fit.predict_labels(rescaled)) for fit in fits]
        if evidence.probability > 1 / 2:
            fused = fuse_candidates(np.hstack(evidence.labels), evidence.scores.odds, weights)
            result = build_ensemble_result(evidence.fit, fused, subsample, units, rng)
        else:
            result = segmentation.build_segment_result(
                segments, sample, (rescaled, weights), np.column_stack(segment_labels), rng
            )
        resamples = _combine_resamples(segment_labels, evidence)
        support = discount_support_by_resamples(result.supports[0], resamples, weights)
    record = result.metadata | _build_evidence_record(evidence)
    return replace(result, supports=[support], resamples=resamples, metadata=record)


def evaluate_ensemble(
    subsample: tuple[Floats, Floats],
    row_counts: Floats,
    baseline: Baseline,
    k: int,
    context: FitContext,
) -> EnsembleEvidence:
    """Screen with one round of members; unless that decides, run the second and the resamples."""
    rng = context.create_rng("ensemble")
    is_incomplete = len(np.unique(baseline.labels)) < k

    def score_fits(fit: candidates.EnsembleFit, resampled: list[Ints]) -> EnsembleEvidence:
        """Return the evidence of `fit` and its `resampled` candidates."""
        labels = [np.column_stack(list(fit.candidates.values())), *resampled]
        with context.progress.time_stage("select"):
            scores = score_candidates(labels, [round_.inputs for round_ in fit.rounds], baseline)
        odds = scores.odds.reshape(len(labels), -1)[1:]
        best = [each[:, row.argmax()] for each, row in zip(resampled, odds, strict=True)]
        return EnsembleEvidence(fit, labels, scores, best, max(expit(scores.margin), is_incomplete))

    with context.progress.time_stage("generate"):
        view = build_weighted_points(*subsample, rng)
        fit = candidates.run_first_round(view, k, rng, context)
    screening = score_fits(fit, [])
    min_margin = MIN_SCREENING_MARGIN * (
        1 + 2 * compute_dimension_discount(fit.rounds[0].inputs.view)
    )
    if screening.scores.margins.max() < min_margin and not is_incomplete:
        return screening._replace(probability=0)
    if len(confirming := _list_confirming_candidates(screening)) >= MIN_CONFIRMING_CANDIDATES:
        return screening._replace(resampled_labels=confirming)
    with context.progress.time_stage("generate"):
        fit = candidates.run_second_round(fit, k, rng, context)
        resampled = candidates.fit_resamples(view, row_counts, k, context)
    return score_fits(fit, resampled)


def _list_confirming_candidates(screening: EnsembleEvidence) -> list[Ints]:
    """Return the other candidates of the first round that nearly equal a clearly winning one.

    They stand in for resampled fits. Unless the mixtures drew subsamples, they must be closer.
    """
    if screening.probability < 1 - NEGLIGIBLE:
        return []
    labels, best = screening.labels[0].T, screening.scores.odds.argmax()
    is_subsampled = labels.shape[1] > 2 * MAX_MIXTURE_ROWS
    min_ari = MIN_CONFIRMING_ARI if is_subsampled else 1 - NEGLIGIBLE
    others = np.delete(labels, best, axis=0)
    return [other for other in others if compute_ari(labels[best], other) >= min_ari]


def _count_rows(units: Coreset, context: FitContext) -> int:
    """Return the size of the subsample; a large table's is small, as each unit slows assignment."""
    if context.settings.units != "auto":
        return min(len(units), MAX_SUBSAMPLE_ROWS)
    is_large = 2 * len(units.rows) > SAMPLE_ROWS
    is_wide = units.rows.shape[1] > MAX_KD_TREE_DIMENSIONS
    return SUBSAMPLE_ROWS if is_large or is_wide else 2 * SUBSAMPLE_ROWS


def _combine_resamples(segment_labels: list[Ints], evidence: EnsembleEvidence) -> ResampledFits:
    """Return the resampled fits of both kinds, weighted by each kind's probability of winning."""
    best = evidence.resampled_labels
    weights = [(1 - evidence.probability) / len(segment_labels) for _ in segment_labels]
    weights += [evidence.probability / len(best) for _ in best]
    return ResampledFits(np.column_stack(segment_labels + best), np.divide(weights, sum(weights)))


def _build_evidence_record(evidence: EnsembleEvidence) -> dict[str, Any]:
    """Return run.json's `clustered` and `results`; a candidate's resamples count towards it."""
    odds = evidence.scores.odds.reshape(len(evidence.labels), -1).sum(axis=0)
    is_selected = evidence.probability > 1 / 2
    shares = (odds / odds.sum() * is_selected).tolist()
    weights = dict(zip(evidence.fit.candidates, shares, strict=True))
    weights[SEGMENTATION_NAME] = 1 - is_selected
    ranked = sorted(weights.items(), key=lambda item: -item[1])
    return {
        "results": [{"name": name, "weight": round(float(weight), 4)} for name, weight in ranked],
        "clustered": round(float(evidence.probability), 4),
    }
