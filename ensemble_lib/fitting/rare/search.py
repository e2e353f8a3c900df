"""The search for rare clusters: a pass samples the outliers, and compact groups become clusters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from typing import Self

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Bools, Floats
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.links import search_neighbours
from ensemble_lib.core.tables import Table
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.fitting.rare.detection import MIN_SAMPLED_ROWS, ClusterDetector
from ensemble_lib.fitting.rare.model_update import add_clusters
from ensemble_lib.model.assignment.assigner import OUTLIER_SCORE_THRESHOLD, Assigner
from ensemble_lib.model.feature_model import Model
from ensemble_lib.preprocessing.sampling.priority_sample import (
    MAX_ROWS,
    PrioritySampler,
    compute_outlier_priorities,
    merge_optional_samples,
    to_outlier_priorities,
)
from ensemble_lib.preprocessing.sampling.sample import PartialSample, Sample
from ensemble_lib.preprocessing.sampling.weights import read_weights

MAX_RARE_ROWS = 20
"""A cluster is rare if a sample is expected to have fewer of its rows."""
MAX_NEW_CLUSTERS = 20
MIN_DETACHED_SCORE = 3
"""A detached group of units is this many outlier thresholds from the rest of its cluster."""


def create_sampler(model: Model, sample: Sample, seed: int) -> PrioritySampler:
    """Return a sampler of the features of `model`, in the table that gave `sample`."""
    columns = model.encoder.resolve_columns(sample.rows.schema)
    has_text = bool(model.encoder.declarations["text"])
    return PrioritySampler.create(columns, columns if has_text else (), seed, sample.weight_unit)


def scan_table(
    table: Table,
    weight_column: str | None,
    model: Model,
    sampler: PrioritySampler,
    compute_priorities: Callable[[pa.RecordBatch], Floats],
) -> PartialSample | None:
    """Assign all rows in one pass, and sample them by the priorities of their assignments."""

    def sample_batch(batch: pa.RecordBatch) -> PartialSample | None:
        weights = read_weights(batch[weight_column], weight_column) if weight_column else None
        return sampler.sample_batch(batch, compute_priorities(model.assign(batch)), weights)

    # The summary is a list, as None would mean that a partition has no rows.
    def sample_batches(batches: Iterator[pa.RecordBatch]) -> list[PartialSample | None]:
        return [reduce(merge_optional_samples, map(sample_batch, batches))]

    columns = list(dict.fromkeys([*sampler.columns, *filter(None, [weight_column])]))
    parts = table.summarise(
        columns, sample_batches, lambda a, b: [merge_optional_samples(a[0], b[0])]
    )
    return parts[0] if parts else None


@dataclass(frozen=True)
class RareClusterSearch:
    """The search among the outliers of `fit`, of which only `sampler` goes to executors."""

    fit: Fit
    context: FitContext
    model: Model
    """The fit's, but rows near its detached units are outliers too."""
    is_inlier: Bools
    """For each row of the fit's labelled sample."""
    sampler: PrioritySampler

    @classmethod
    def from_fit(cls, fit: Fit, context: FitContext) -> Self | None:
        """Return the search; None if the sample has all rows, or no cluster may be added."""
        settings, model, labelled = context.settings, fit.model, fit.labelled_sample
        if fit.sample.complete or fit.is_frozen or settings.k != "auto":
            return None
        min_share = settings.compute_min_cluster_share(float(fit.sample.weights.sum()))
        if model.k >= settings.max_k or min_share * len(labelled.weights) >= MAX_RARE_ROWS:
            return None
        if (isolation := _isolate_detached_units(model.assigner)) is not None:
            model = replace(model, assigner=replace(model.assigner, isolation=isolation))
        assignments, is_outlier, _ = model.assign_points(
            model.transformer.transform(labelled.values)
        )
        sampler = create_sampler(model, fit.sample, settings.seed)
        # With so many outliers the threshold ends below this, so tasks need not return more.
        if (total := to_outlier_priorities(is_outlier, assignments.belief).sum()) > 0:
            expected = float(total) / fit.sample.threshold
            sampler = replace(sampler, max_threshold=4 * MAX_ROWS / expected)
        return cls(fit, context, model, ~is_outlier & (assignments.cluster >= 0), sampler)

    @property
    def needs_own_pass(self) -> bool:
        """Whether the outliers differ from those of the fit's model."""
        return self.model is not self.fit.model

    def search_table(self, table: Table, weight_column: str | None) -> Fit:
        """Return the fit with any rare clusters of `table`, from one pass over it."""
        with self.context.progress.time_stage("search"):
            part = scan_table(
                table, weight_column, self.model, self.sampler, compute_outlier_priorities
            )
            if not (groups := self.find_groups(part)):
                return self.fit
            assert part is not None
            assigner = self.model.assigner
            is_detached = assigner.isolation > OUTLIER_SCORE_THRESHOLD * assigner.outlier_threshold
            outliers = self.sampler.finish_sample(part)
            return add_clusters(self.fit, outliers, groups, is_detached, self.context)

    def find_groups(self, part: PartialSample | None) -> list[Bools]:
        """Return a mask of the sampled outliers in `part` for each rare cluster."""
        if part is None or not len(part.keys) or not self.is_inlier.any():
            return []
        outliers, settings = self.sampler.finish_sample(part), self.context.settings
        copies = outliers.weights / outliers.distinct_counts
        if copies.clip(1).sum() < MIN_SAMPLED_ROWS:
            return []
        labelled = self.fit.labelled_sample
        detector = ClusterDetector.from_inliers(
            self.model,
            labelled.values[self.is_inlier],
            labelled.assignments.cluster[self.is_inlier],
        )
        values = self.model.encoder.encode_table(outliers.rows).values
        total_weight = float(self.fit.sample.weights.sum())
        min_weight = settings.compute_min_cluster_share(total_weight) * total_weight
        groups = detector.iter_groups(values, copies, outliers.distinct_counts)
        large_groups = (group for group in groups if outliers.weights @ group >= min_weight)
        return list(islice(large_groups, min(MAX_NEW_CLUSTERS, settings.max_k - self.model.k)))


def _isolate_detached_units(assigner: Assigner) -> Floats | None:
    """Return a higher `isolation` for small groups of units far from their cluster; None if none.

    A few sampled rows of a rare cluster would otherwise make its other rows inliers.
    """
    labels, thresholds = assigner.clusters[:, 0], assigner.outlier_threshold
    is_eligible = np.bincount(labels)[labels] > 2 * MAX_RARE_ROWS
    if not is_eligible.any():
        return None
    distances = search_neighbours(assigner.points, MAX_RARE_ROWS)[0][:, -1]
    is_detached = is_eligible & (distances > MIN_DETACHED_SCORE * thresholds)
    if not (is_detached & (assigner.isolation <= thresholds)).any():
        return None
    return np.where(is_detached, distances, assigner.isolation)
