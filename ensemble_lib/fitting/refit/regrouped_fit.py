"""Building a model and a fit whose published clusters are sets of parts; see `Regrouping`."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints, divide_or_default
from ensemble_lib.core.numerics.groups import compute_cluster_means, compute_group_means
from ensemble_lib.core.progress import Progress
from ensemble_lib.fitting.fit_result import Fit, build_fit_record, compute_baseline
from ensemble_lib.fitting.refit.change_tests import WeightedRows
from ensemble_lib.model.assignment.row_assignments import sum_by_cluster
from ensemble_lib.model.feature_model import Baseline, Model
from ensemble_lib.model.regrouping import PartSplit, Regrouping, assign_parts
from ensemble_lib.preprocessing.features.transformer import TransformedRows


@dataclass
class Parts:
    """The mutable parts of a model, with the labels of a sample."""

    rows: WeightedRows
    """Transformed rows without the metric, and their effective counts."""
    labels: Ints
    """The part of each row; -1 for an unassigned one."""
    splits: list[PartSplit]
    numbers: list[int]
    """For each part, the number of its published cluster."""

    @classmethod
    def from_model(cls, model: Model, rows: TransformedRows, weights: Floats) -> Self:
        """Label `rows` with the parts of `model`; without edits these are its clusters."""
        splits, numbers = [], model.numbers
        if regrouping := model.regrouping:
            splits, numbers = list(regrouping.splits), numbers[regrouping.clusters]
        roots = model.assigner.assign(*rows).assignments.cluster
        labels = assign_parts(roots, model.assigner.k, splits, rows.points)
        return cls(WeightedRows(rows.points, weights), labels, splits, numbers.tolist())

    @property
    def sizes(self) -> Floats:
        return sum_by_cluster(self.labels, self.rows.weights, len(self.numbers))

    def get_rows(self, part: int) -> WeightedRows:
        return self.rows.take(self.labels == part)

    def add_split(self, split: PartSplit, number: int) -> int:
        """Apply `split`, give its new part to the cluster `number`, and return the part's index."""
        new_part = len(self.numbers)
        self.labels = assign_parts(self.labels, new_part, [split], self.rows.points)
        self.splits.append(split)
        self.numbers.append(number)
        return new_part


def label_parts(model: Model, fit: Fit) -> Parts:
    """Label the sample of `fit` with the parts of `model`, which has the same transformer."""
    labelled = fit.labelled_sample
    rows = model.transformer.transform(labelled.values)
    return Parts.from_model(model, rows, labelled.weights / fit.sample.base_weight)


def build_regrouped_model(fit: Fit, splits: list[PartSplit], part_numbers: list[int]) -> Model:
    """Return the model of the unedited `fit` with these parts, and without levels and names."""
    unedited, labelled = replace(fit.model, levels=(), names=()), fit.labelled_sample
    if not splits and len(set(part_numbers)) == len(part_numbers):
        return unedited.with_numbers(np.array(part_numbers))
    parts = label_parts(unedited, fit)
    for split in splits:
        parts.add_split(split, -1)
    numbers, clusters = np.unique(part_numbers, return_inverse=True)
    regrouping = Regrouping(tuple(splits), clusters, unedited.baseline, unedited.baseline)
    part_baseline = _divide_baseline(unedited.baseline, regrouping.roots, parts)
    shares = np.bincount(clusters, part_baseline.shares)
    order = np.argsort(-shares, kind="stable")
    clusters, is_occupied = np.argsort(order)[clusters], part_baseline.shares > 0
    regrouping = replace(regrouping, clusters=clusters, part_baseline=part_baseline)
    model = replace(unedited, numbers=numbers[order], regrouping=regrouping)
    assignments, is_outlier, _ = model.assign_points(model.transformer.transform(labelled.values))
    measured = compute_baseline(
        model.encoder,
        model.transformer,
        model.assigner,
        replace(labelled, assignments=assignments),
        is_outlier,
        fit.sample.base_weight,
        regrouping,
    )
    # The sample may be small or have drifted, so it only measures what the edits change.
    belief_change = (assignments.belief - labelled.assignments.belief) @ labelled.weights
    assigned_weight = labelled.weights @ (assignments.cluster >= 0)
    baseline = replace(
        unedited.baseline,
        shares=shares[order],
        mean_belief=unedited.baseline.mean_belief + float(belief_change / assigned_weight),
        centres=compute_group_means(
            part_baseline.centres, part_baseline.shares[is_occupied], clusters[is_occupied]
        ),
        spreads=measured.spreads,
        origins=None,
        contrast=measured.contrast,
    )
    return replace(model, baseline=baseline)


def _divide_baseline(baseline: Baseline, roots: Ints, parts: Parts) -> Baseline:
    """Return the parts' shares and centres; a split divides its root's share as it does `parts`."""
    sizes, is_root = parts.sizes, roots == np.arange(len(roots))
    root_sizes = np.bincount(roots, sizes)[roots]
    fractions = np.where(root_sizes > 0, divide_or_default(sizes, root_sizes), is_root)
    shares = baseline.shares[roots] * fractions
    centres = compute_cluster_means(*parts.rows, parts.labels, len(roots))
    is_whole = (fractions == 1) & (shares > 0)
    centres[is_whole] = baseline.centres[np.cumsum(baseline.shares > 0)[roots[is_whole]] - 1]
    return Baseline(shares, mean_belief=0, outlier_share=0, centres=centres[shares > 0])


def copy_levels(source: Model, source_indices: Ints, model: Model) -> Model:
    """Put each cluster of `model` in the groups of the cluster `source_indices` of `source`."""
    levels = (
        level if level.groups is None else replace(level, groups=level.groups[source_indices])
        for level in source.levels
    )
    return replace(model, levels=tuple(levels))


def replace_model(fit: Fit, model: Model, progress: Progress) -> Fit:
    """Return the unedited `fit` with `model`, a regrouping of its model.

    An edited cluster has no stability, as the method would not reproduce it.
    """
    if (regrouping := model.regrouping) is None:
        return replace(fit, model=model)
    assigned = model.assign_points(model.transformer.transform(fit.labelled_sample.values))
    labelled = replace(fit.labelled_sample, assignments=assigned.assignments)
    stability, unedited = np.full(model.k, np.nan), np.flatnonzero(~regrouping.is_part_edited)
    stability[regrouping.clusters[unedited]] = fit.stability[unedited]
    background_share = fit.record["sample"]["background"]
    record = fit.record | build_fit_record(model, labelled, fit.sample, background_share, progress)
    return replace(fit, model=model, record=record, labelled_sample=labelled, stability=stability)
