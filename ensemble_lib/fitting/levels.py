"""Grouping a fitted model's clusters into coarser levels."""

import numpy as np

from ensemble_lib.clustering.selection.hierarchy import Hierarchy
from ensemble_lib.core.arrays import Ints, rank_groups_by_weight, sum_by_group
from ensemble_lib.core.numerics.centre_resizing import merge_by_ward
from ensemble_lib.core.numerics.groups import compute_group_means
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.fitting.fit_result import LabelledSample
from ensemble_lib.model.assignment.assigner import apply_metric
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.level_mapping import Level
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample

SUBSAMPLE_ROWS = 5_000
ROWS_PER_CLUSTER = 30


def fit_levels(model: Model, sample: LabelledSample, settings: FitSettings) -> tuple[Level, ...]:
    """Return the levels that `settings` requests; groups are numbered by descending size."""
    if isinstance(model.assigner, CentroidAssigner):
        return _fit_centre_levels(model, settings)
    assigned = sample.assignments.cluster >= 0
    points, labels = sample.points[assigned], sample.assignments.cluster[assigned]
    weights = (sample.weights * sample.assignments.belief)[assigned]

    row_count = max(SUBSAMPLE_ROWS, ROWS_PER_CLUSTER * model.k)
    boost = np.ones(len(labels))
    boost[np.unique(labels, return_index=True)[1]] = 1e12  # keeps a row of every cluster
    drawn, weights = draw_priority_sample(weights, row_count, np.random.default_rng(0), boost)
    points = apply_metric(points[drawn], model.assigner.metric)
    present, labels = np.unique(labels[drawn], return_inverse=True)

    hierarchy = Hierarchy(points, weights, labels, model.transformer.origin is not None)
    counts = hierarchy.choose_level_counts() if settings.levels == "auto" else settings.level_counts
    indices = np.zeros(model.k, np.intp)  # an empty cluster is grouped with the largest
    indices[present] = np.arange(len(present))
    levels = []
    for count, groups in zip(counts, hierarchy.cut_levels(counts), strict=True):
        ranks = rank_groups_by_weight(groups, model.baseline.shares[present], groups.max() + 1)
        levels.append(Level() if count >= len(present) else Level(ranks[groups[indices]], count))
    return tuple(levels)


def _fit_centre_levels(model: Model, settings: FitSettings) -> tuple[Level, ...]:
    """Return the `levels` of a fit in parts, by Ward's method on its centres."""
    rng = np.random.default_rng(settings.seed)
    centres, shares = model.assigner.points, model.baseline.shares.clip(1e-12)
    groups: Ints = np.arange(model.k)
    levels = []
    for count in reversed(settings.level_counts):
        if count >= model.k:
            levels.append(Level())
            continue
        merged = merge_by_ward(centres, shares, count, rng)
        merged = rank_groups_by_weight(merged, shares * model.k, count)[merged]
        centres, shares = compute_group_means(centres, shares, merged), sum_by_group(merged, shares)
        groups = merged[groups]
        levels.append(Level(groups, count))
    return tuple(reversed(levels))
