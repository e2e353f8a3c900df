"""Choosing k for a table with features, from searches on resamples and on the neighbour graph."""

from statistics import median_low
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ensemble_lib.clustering.selection.count_search import (
    MAX_EXHAUSTIVE_K,
    CountSearch,
    search_cluster_counts,
)
from ensemble_lib.clustering.selection.graph_counts import (
    COUNT_RATIO,
    MIN_ROWS_PER_CLUSTER,
    CountScore,
    score_counts,
    score_finer_counts,
)
from ensemble_lib.clustering.selection.k_choice import KChoice, warn_about_k_choice
from ensemble_lib.clustering.selection.sample_graph import SampleGraph
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.preprocessing.sampling.coreset import Coreset
from ensemble_lib.preprocessing.sampling.subsample import (
    CANDIDATE_RESAMPLE_SHARE,
    draw_kept_shares,
)

SEARCH_COUNT = 3
"""The first search is on all rows, and the others are on resamples."""
MIN_DISTINCT_SCORE = 35
"""From this mean score the best count is taken; lower peaks move between resamples."""
MIN_SCORE_GAIN = 5
"""The gain in score that another k needs to replace the previous fit's k."""
COUNT_TOLERANCE = 1.12
"""Counts within this ratio, or within 1, agree."""
SEGMENT_COUNT_RANGE = (4, 8)
"""The inclusive range of segment counts that are useful in practice."""
TYPICAL_SEGMENT_COUNT = 4.5
MIN_PREVIOUS_SCORE_RATIO = 0.9
"""On the neighbour graph, the previous k stays if it reaches this share of the best score."""
MIN_CLEAR_AGREEMENT = 0.5
"""From this agreement, the graph's clusters count as clear structure."""


class _CountEstimate(NamedTuple):
    k: int
    clear: bool
    scores: dict[int, float]
    """Best first."""
    alternatives: tuple[int, ...] = ()
    """Other counts that resamples preferred."""


def choose_cluster_count(
    units: Coreset, context: FitContext, graph: SampleGraph | None = None
) -> KChoice:
    """Return the best k from `min_k` to `max_k`, and warn if it does not stand out.

    A caller that needs the neighbour `graph` afterwards passes its own.
    """
    settings, graph = context.settings, graph or SampleGraph(units, None, context)
    min_k, max_k = min(settings.min_k, len(units)), settings.max_k
    repeated = units.is_exact and bool(units.weights.min() >= MAX_EXHAUSTIVE_K - 2)
    if len(units) == min_k or (repeated and len(units) <= min(max_k, MAX_EXHAUSTIVE_K)):
        k = len(units)
        return KChoice(k, {"k": k, "clear": repeated, "at_limit": False, "scores": []})
    estimate = None if context.embedded else _estimate_small_count(units, min_k, context)
    if estimate is None:
        estimate = _choose_scored_count(score_counts(graph, min_k, context), context.previous_k)
        if not estimate.clear:
            estimate = estimate._replace(k=_clip_segment_count(min_k, len(units), context))
    else:
        # To the first search, many clusters look like noise or like the groups that they form.
        coarse_k = max(estimate.k, MAX_EXHAUSTIVE_K)
        can_search_finer = COUNT_RATIO * coarse_k < min(
            max_k, len(units.rows) / MIN_ROWS_PER_CLUSTER
        )
        if can_search_finer and (count_scores := score_finer_counts(graph, coarse_k, context)):
            estimate = _choose_scored_count(count_scores, context.previous_k)
    k = min(estimate.k, max_k)
    listed = [{"k": count, "score": round(score, 3)} for count, score in estimate.scores.items()]
    record = {"k": k, "clear": estimate.clear, "at_limit": k == max_k, "scores": listed}
    if estimate.alternatives:
        record["alternatives"] = list(estimate.alternatives)
    warn_about_k_choice(record, context.progress)
    return KChoice(k, record)


def _estimate_small_count(units: Coreset, min_k: int, context: FitContext) -> _CountEstimate | None:
    """Estimate k from searches that run as parallel tasks; None if none has `min_k` clusters.

    The previous k stays if it is nearly as good.
    """
    tasks = list(enumerate(context.create_seeds("cluster count", SEARCH_COUNT)))
    with context.progress.time_stage("select"):
        searches = context.runner.map(
            _search_resample, tasks, (units, context.row_weight), "select"
        )
    usable = [each for each in searches if any(item.k >= min_k for item in each.candidates)]
    if not usable:
        return None
    search_scores = [
        {item.k: item.score for item in reversed(search.candidates) if item.k >= min_k}
        for search in usable
    ]
    scores = _average_scores(search_scores)
    listed = {k: score for k, score in scores.items() if k <= context.settings.max_k}
    dimension_count, best_score = searches[0].dimension_count, max(scores.values())
    if not searches[0].has_structure:
        k = _compute_expected_count(scores, dimension_count)
        return _CountEstimate(_clip_segment_count(k, len(units), context), False, listed)

    missed_count = 0
    if best_score >= MIN_DISTINCT_SCORE:
        k, *preferred = (max(each, key=each.__getitem__) for each in (scores, *search_scores))
        # A search that prefers another count may have given the groups their own clusters.
        agreeing = [search for search, count in zip(usable, preferred, strict=True) if count == k]
        missed_count = median_low(search.missed_group_count for search in agreeing or usable)
    else:
        k, *preferred = (
            _compute_expected_count(each, dimension_count) for each in (scores, *search_scores)
        )
    previous = context.previous_k or 0
    if (
        not missed_count
        and listed.get(previous, -np.inf) > scores.get(k, best_score) - MIN_SCORE_GAIN
    ):
        k = previous
    k, *preferred = (min(count + missed_count, context.settings.max_k) for count in (k, *preferred))
    alternatives = tuple(sorted({other for other in preferred if not _are_close(other, k)}))
    return _CountEstimate(k, not alternatives, listed, alternatives)


def _search_resample(shared: tuple[Coreset, float], task: tuple[int, int]) -> CountSearch:
    """Search the counts on a resample; on all rows if the task's index is 0, or if they are few."""
    (units, row_weight), (index, seed) = shared, task
    rows, weights, rng = units.rows, units.row_weights, np.random.default_rng(seed)
    if index:
        counts = weights / row_weight
        weights = weights * draw_kept_shares(
            counts, CANDIDATE_RESAMPLE_SHARE, MAX_EXHAUSTIVE_K, rng
        )
    resample = Coreset.from_rows(rows[weights > 0], weights[weights > 0])
    return search_cluster_counts(resample, rng, row_weight)


def _average_scores(search_scores: list[dict[int, float]]) -> dict[int, float]:
    """Return each count's mean score over the searches, best first.

    A search that did not try a count gives it a close count's score less 2, or else its lowest.
    """

    def estimate_score(scores: dict[int, float], k: int) -> float:
        close = [score - 2 for other, score in scores.items() if _are_close(other, k)]
        return scores.get(k, max(close, default=min(scores.values())))

    counts = sorted(set().union(*search_scores))
    means = {k: float(np.mean([estimate_score(each, k) for each in search_scores])) for k in counts}
    return dict(sorted(means.items(), key=lambda item: -item[1]))


def _are_close(first: int, second: int) -> bool:
    """Return whether two cluster counts agree within 1 or within `COUNT_TOLERANCE`."""
    low, high = sorted((first, second))
    return high <= max(low + 1, low * COUNT_TOLERANCE)


def _compute_expected_count(scores: dict[int, float], dimension_count: int) -> int:
    """Return the geometric mean of the counts, weighted by their odds and by a prior.

    Unlike the best count, it changes little when the scores do. The prior favours
    `TYPICAL_SEGMENT_COUNT`, and widens with the dimensions, which have room for more clusters.
    """
    log_ratios = np.log(np.divide(list(scores), TYPICAL_SEGMENT_COUNT))
    precision = 3 * min(8 / dimension_count, 1) ** 1.5
    weights = softmax((np.array(list(scores.values())) - precision * log_ratios**2) / 2)
    return round(TYPICAL_SEGMENT_COUNT * float(np.exp(weights @ log_ratios)))


def _clip_segment_count(k: int, row_count: int, context: FitContext) -> int:
    """Return k within `SEGMENT_COUNT_RANGE` and the settings, for data without clear clusters.

    The previous k takes precedence if it is in range and at most `MAX_EXHAUSTIVE_K`.
    """
    settings, previous = context.settings, context.previous_k
    if previous and settings.min_k <= previous <= min(settings.max_k, MAX_EXHAUSTIVE_K, row_count):
        return previous
    k = min(int(np.clip(k, *SEGMENT_COUNT_RANGE)), row_count // MIN_ROWS_PER_CLUSTER)
    return max(k, min(settings.min_k, row_count))


def _choose_scored_count(count_scores: list[CountScore], previous_k: int | None) -> _CountEstimate:
    """Take the first of `count_scores`, or `previous_k` if that scores nearly as well."""
    scores, best = {item.k: item.score for item in count_scores}, count_scores[0]
    keeps_previous = (
        previous_k in scores and scores[previous_k] >= MIN_PREVIOUS_SCORE_RATIO * best.score
    )
    return _CountEstimate(
        previous_k if previous_k and keeps_previous else best.k,
        best.agreement >= MIN_CLEAR_AGREEMENT,
        scores,
    )
