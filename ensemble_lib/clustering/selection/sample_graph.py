"""The neighbour graph of a subsample, which the choice of k and the clustering at that k share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ensemble_lib.clustering.members.resolution_sweep import (
    GRAPH_VARIANTS,
    KnnGraph,
    ResolutionSweep,
    SmoothedHierarchy,
    build_knn_graph,
    build_sweeps,
)
from ensemble_lib.clustering.selection.feature_relevance import compute_column_relevance
from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.preprocessing.sampling.coreset import Coreset
from ensemble_lib.preprocessing.sampling.sample_sizes import UNITS_PER_CLUSTER, compute_sample_sizes
from ensemble_lib.preprocessing.sampling.subsample import draw_subsample
from ensemble_lib.preprocessing.sampling.weighted_points import (
    WeightedPoints,
    build_weighted_points,
)

MIN_SUBSAMPLE_ROWS = 10_000
MAX_SUBSAMPLE_ROWS = 2 * MIN_SUBSAMPLE_ROWS
ROWS_PER_CLUSTER = 60
"""The subsample's rows per cluster, if k is known."""


@dataclass(frozen=True)
class SampleGraph:
    """A subsample with its kNN graph and sweeps, each of which is built on first use."""

    units: Coreset
    k: int | None
    context: FitContext
    _sweep_cache: dict[int, tuple[range, ResolutionSweep]] = field(default_factory=dict)
    """By graph variant: the range of counts that its sweep covers, and the sweep."""

    @cached_property
    def subsample(self) -> tuple[Floats, Floats]:
        """The subsample's rows and weights."""
        settings = self.context.settings
        requested = UNITS_PER_CLUSTER * settings.max_k
        if self.k is not None:
            requested = min(ROWS_PER_CLUSTER * self.k, MAX_SUBSAMPLE_ROWS)
        count = max(MIN_SUBSAMPLE_ROWS, requested, compute_sample_sizes(settings).max_units)
        rng = self.context.create_rng("many")
        return draw_subsample(self.units, count, rng, has_named_columns=not self.context.embedded)

    @cached_property
    def view_and_metric(self) -> tuple[WeightedPoints, Floats]:
        """The subsample, and the map to its informative columns: the identity for an embedding."""
        with self.context.progress.time_stage("generate"):
            points, weights = self.subsample
            view = build_weighted_points(points, weights, self.context.create_rng("graph view"))
            if self.context.embedded:
                return replace(view, points=points, jittered_points=points), np.eye(points.shape[1])
            return view, compute_column_relevance(view).matrix

    @cached_property
    def knn_graph(self) -> KnnGraph:
        """The kNN graph of the jittered subsample, under the metric of `view_and_metric`."""
        view, metric = self.view_and_metric
        with self.context.progress.time_stage("generate"):
            return build_knn_graph(
                view.jittered_points @ metric, view.weights, self.context.embedded
            )

    def get_sweeps(
        self,
        min_k: int,
        max_k: int,
        count: int = len(GRAPH_VARIANTS),
        halves: Sequence[SmoothedHierarchy] = (),
    ) -> list[ResolutionSweep]:
        """Return cached or new sweeps for `min_k` to `max_k`, of the first `count` variants."""
        knn_graph, cache = self.knn_graph, self._sweep_cache
        cached = {
            variant for variant, (counts, _) in cache.items() if min_k in counts and max_k in counts
        }
        missing = [variant for variant in range(count) if variant not in cached]
        with self.context.progress.time_stage("generate"):
            sweeps = build_sweeps(knn_graph, min_k, max_k, self.context, missing, halves)
        for variant, sweep in zip(missing, sweeps, strict=True):
            cache[variant] = range(min_k, max_k + 1), sweep
        return [cache[variant][1] for variant in range(count)]
