"""The entry point for explaining a fit: cluster names, rules and stability."""

from dataclasses import replace

import numpy as np

from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.settings.fit_settings import MAX_ENSEMBLE_K, FitSettings
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.fitting.rare.tracking import flag_rare_clusters
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.reporting.explanation.bins import fit_bins
from ensemble_lib.reporting.explanation.cluster_names import generate_cluster_names
from ensemble_lib.reporting.explanation.row_sampling import (
    draw_stratified_subset,
    find_describable_clusters,
    get_cluster_indices,
    split_weights,
)
from ensemble_lib.reporting.explanation.rules import fit_rules
from ensemble_lib.reporting.explanation.text_topics import extract_feature_topics

SUBSET_ROWS, MIN_ROWS_PER_CLUSTER = 8_000, 30
"""Row budget of each subset, which is divided equally among the clusters."""


def explain_fit(fit: Fit) -> Record:
    """Return run.json's `rules`, and its `clusters` with their names, rules and stability.

    Only the fit's sample is read, so the cost does not grow with the table. Of a fit in parts,
    only the `MAX_ENSEMBLE_K` largest clusters get rules and names from their columns.
    """
    numbers, stability, topics = fit.model.numbers, fit.stability, extract_feature_topics(fit)
    is_partial = isinstance(fit.model.assigner, CentroidAssigner) and fit.model.k > MAX_ENSEMBLE_K
    is_rare = flag_rare_clusters(fit.model.baseline.shares, fit.sample) & (not is_partial)
    if is_partial:
        fit = _select_largest_clusters(fit, MAX_ENSEMBLE_K)
    else:
        stability = np.where(find_describable_clusters(fit), stability, np.nan)
    create_rng = FitContext(FitSettings(seed=fit.model.settings["seed"])).create_rng
    clusters = get_cluster_indices(fit)
    max_rows = np.full(clusters.max() + 1, max(SUBSET_ROWS // fit.model.k, MIN_ROWS_PER_CLUSTER))
    if is_partial:  # the rules must exclude the rows of all other clusters
        max_rows[fit.model.k :] = SUBSET_ROWS
    training_weights, held_out_weights = split_weights(fit, create_rng("held-out rows"))
    training, held_out, overall = (
        draw_stratified_subset(clusters, weights, max_rows, create_rng("explained rows"))
        for weights in (training_weights, held_out_weights, fit.labelled_sample.weights)
    )
    bins = fit_bins(fit, training)
    keywords = {index: topic.keywords for index, topic in topics.items()}
    names = generate_cluster_names(fit, bins, overall, keywords, numbers)
    rules = fit_rules(fit, bins, training, held_out, create_rng("blends"), len(numbers))
    records = [
        {
            "cluster": int(numbers[index]),
            "name": names[index],
            **({"rare": True} if is_rare[index] else {}),
            **(topics[index]._asdict() if index in topics else {}),
            **rules.clusters[index],
            "stability": None if np.isnan(stability[index]) else round(float(stability[index]), 2),
        }
        for index in np.argsort(numbers)
    ]
    return {"clusters": records, "rules": rules.case}


def _select_largest_clusters(fit: Fit, count: int) -> Fit:
    """Return a view of `fit` in which the rows of all but the first `count` clusters have none."""
    sample, model = fit.labelled_sample, fit.model
    clusters = np.where(sample.assignments.cluster < count, sample.assignments.cluster, -1)
    sample = replace(sample, assignments=replace(sample.assignments, cluster=clusters))
    return replace(fit, model=model.with_numbers(model.numbers[:count]), labelled_sample=sample)
