"""Border contrast: the kNN links that a clustering cuts, relative to unstructured reference data.

Members agree as much on a partition of unimodal data as on real clusters, so belief cannot
distinguish the two. The links of a kNN graph that cross a border are therefore counted in the
result and in three references (compare Tibshirani, Walther and Hastie, 2001).

- The columns shuffled one by one, under the model's own borders. This keeps whatever a single
  column explains: flags, categories, integers and point masses at a limit.
- One Gaussian with the rows' covariance, cut by k-means. This keeps the correlations.
- The rows themselves, cut around random centres. This keeps their shape, such as a ring or the
  curved sheet that a derived column makes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.contingency import count_cluster_links
from ensemble_lib.core.numerics.distances import compute_squared_norms
from ensemble_lib.core.numerics.kmeans import run_kmeans
from ensemble_lib.core.numerics.neighbours import MAX_KD_TREE_DIMENSIONS, find_nearest
from ensemble_lib.model.assignment.assigner import Assigner, apply_metric_unquantized
from ensemble_lib.model.monitoring.border_density import find_neighbour_indices
from ensemble_lib.model.regrouping import Regrouping
from ensemble_lib.preprocessing.features.coders import Block
from ensemble_lib.preprocessing.features.time_of_day import centre_hours, decode_hours, encode_hours
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample
from ensemble_lib.preprocessing.sampling.weighted_points import build_weighted_points

DEFAULT_ROWS = 1_200
ROWS_IN_FEW_DIMENSIONS = 4_000
ROWS_PER_CLUSTER = 12
MAX_ROWS = 6_000
MIN_ROWS = 24
POINT_MASS_SHARE = 0.05
"""A value that this share of the rows have is a code or a limit, not the peak of a cluster."""
BINS = 24
NEIGHBOURS = 16
SMOOTHING_STEPS = 3
RANDOM_CUTS = 10


def measure_contrast(
    blocks: Sequence[Block],
    transformer: FeatureTransformer,
    assigner: Assigner,
    values: Floats,
    weights: Floats,
    regrouping: Regrouping | None = None,
) -> float | None:
    """Return 1 if no link crosses a border, down to 0 if as many do as in the best reference.

    `values` are encoded rows. Returns None if they are too few, or all in one cluster.
    """
    rng = np.random.default_rng(0)
    is_low_dimensional = assigner.points.shape[1] <= MAX_KD_TREE_DIMENSIONS
    count = max(
        ROWS_IN_FEW_DIMENSIONS if is_low_dimensional else DEFAULT_ROWS,
        ROWS_PER_CLUSTER * assigner.k,
    )
    values = values[draw_priority_sample(weights, min(count, MAX_ROWS), rng)[0]]
    assigner = replace(assigner, drops_noise=False)

    def transform_and_assign(values: Floats) -> tuple[Floats, Ints]:
        transformed = transformer.transform(values)
        output = (
            regrouping.assign(assigner, transformed)
            if regrouping
            else assigner.assign(*transformed)
        )
        points = build_weighted_points(
            transformed.points, np.ones(len(values)), rng
        ).jittered_points
        return apply_metric_unquantized(points, assigner.metric), output.assignments.cluster

    points, clusters = transform_and_assign(values)
    k = len(np.unique(clusters))
    if k < 2 or len(points) < max(MIN_ROWS, 3 * k):
        return None
    n_neighbours = int(np.clip(2 * len(points) // (3 * k), 3, NEIGHBOURS))
    graph, gaussian = (
        _KnnGraph.from_points(points, n_neighbours),
        _sample_matching_gaussian(points, rng),
    )
    shuffled, shuffled_clusters = transform_and_assign(_shuffle_columns(values, blocks, rng))
    cuts = (find_nearest(points, rng.choice(points, k, replace=False)) for _ in range(RANDOM_CUTS))
    reference = min(
        _KnnGraph.from_points(shuffled, n_neighbours).measure_cut(shuffled_clusters),
        _KnnGraph.from_points(gaussian, n_neighbours).measure_cut(
            run_kmeans(gaussian, np.ones(len(gaussian)), k, rng)
        ),
        float(np.mean([graph.measure_cut(cut.index[:, 0], steps=0) for cut in cuts])),
    )
    observed = graph.measure_cut(clusters)
    return round(1 - observed / reference, 4) if observed < reference else 0.0


class _KnnGraph(NamedTuple):
    neighbours: Ints
    weights: Floats

    @classmethod
    def from_points(cls, points: Floats, n_neighbours: int) -> "_KnnGraph":
        """Build the graph with Gaussian link weights, scaled by each point's local distances."""
        neighbours = find_neighbour_indices(points, n_neighbours)
        # Local scaling (Zelnik-Manor and Perona, 2004), or a sparse cluster would link to the next.
        squared = np.column_stack(
            [compute_squared_norms(points - points[column]) for column in neighbours.T]
        )
        scale_squared = squared[:, n_neighbours // 3]
        scales = np.sqrt(scale_squared) + 1e-9
        return cls(
            neighbours, np.exp(-np.minimum(squared / (scales[:, None] * scales[neighbours]), 50))
        )

    def measure_cut(self, clusters: Ints, steps: int = SMOOTHING_STEPS) -> float:
        """Return the cut link weight relative to random labels, after `steps` of smoothing."""
        # A method can fit its border to random density valleys; smoothing does so for references.
        clusters = _smooth_labels(
            np.unique(clusters, return_inverse=True)[1], self.neighbours, steps
        )
        shares = np.bincount(clusters) / len(clusters)
        if shares.max() == 1:
            return 1.0
        link_weights = count_cluster_links(clusters, self.neighbours, self.weights)
        cut_share = 1 - link_weights.trace() / link_weights.sum()
        return round(float(cut_share / (1 - shares @ shares)), 6)


def _smooth_labels(clusters: Ints, neighbours: Ints, steps: int) -> Ints:
    """Move each row to the cluster with which it shares most links, `steps` times."""
    n, k = len(clusters), int(clusters.max()) + 1
    starts, ends = np.repeat(np.arange(n), neighbours.shape[1]), neighbours.ravel()
    for _ in range(steps):
        pairs = np.r_[starts * k + clusters[ends], ends * k + clusters[starts]]
        votes = 2 * np.bincount(pairs, minlength=n * k).reshape(n, k)
        votes[np.arange(n), clusters] += 1
        clusters = votes.argmax(axis=1)
    return clusters


def _sample_matching_gaussian(points: Floats, rng: np.random.Generator) -> Floats:
    """Draw as many Gaussian points as `points`, with the same principal variances."""
    centred = points - points.mean(axis=0)
    variances = np.linalg.eigvalsh(centred.T @ centred / len(points)).clip(0)
    return rng.standard_normal(points.shape) * np.sqrt(variances)


def _shuffle_columns(values: Floats, blocks: Sequence[Block], rng: np.random.Generator) -> Floats:
    """Return `values` with each feature shuffled independently and numbers made unimodal."""
    shuffled = rng.permuted(values, axis=0)
    for block in blocks:
        columns = slice(block.start, block.stop)
        if block.kind == "category":
            shuffled[:, columns] = rng.permutation(values[:, columns])
        elif block.kind == "cycle":
            hours = centre_hours(decode_hours(values[:, columns]), np.ones(len(values)))
            _make_unimodal(hours, rng)
            shuffled[:, columns] = encode_hours(rng.permutation(hours))
        else:
            for column in shuffled[:, columns].T:
                _make_unimodal(column, rng)
    return shuffled


def _make_unimodal(column: Floats, rng: np.random.Generator) -> None:
    """Fill the valleys of the column's histogram in place, as two modes would be clusters.

    A column that is mostly repeated or missing values is left unchanged.
    """
    _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
    free = np.flatnonzero(
        (counts[inverse] <= max(POINT_MASS_SHARE * len(column), 2)) & ~np.isnan(column)
    )
    if len(free) < len(column) / 2:
        return
    low, high = np.quantile(column[free], [0.005, 0.995])
    if not 0 < high / 2 - low / 2 < np.finfo(float).max / 4:
        return
    shares = (column[free].clip(low, high) - low) / (high - low)
    heights = np.bincount((shares * BINS).astype(int).clip(max=BINS - 1), minlength=BINS)
    rising, falling = np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1]
    deficits = np.minimum(rising, falling) - heights
    moved = free[rng.random(len(free)) < deficits.sum() / (deficits.sum() + len(free))]
    if len(moved):
        bins = rng.choice(BINS, len(moved), p=deficits / deficits.sum())
        column[moved] = low + (bins + rng.random(len(moved))) / BINS * (high - low)
