"""Transductive classifiers: each extends the seeds to all points under a different assumption.

Each returns points × k probabilities; a row of zeros abstains.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from ensemble_lib.clustering.consensus_functions.support import normalise_rows
from ensemble_lib.clustering.hints.seeds import Seeds
from ensemble_lib.clustering.members.mixture import (
    MIN_VARIANCE,
    SHRINKAGE,
    CovarianceType,
    estimate_parameters,
)
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.contingency_scores import find_optimal_matching
from ensemble_lib.core.numerics.groups import compute_group_means
from ensemble_lib.core.numerics.links import Links, link_neighbours
from ensemble_lib.core.numerics.posteriors import compute_posteriors
from ensemble_lib.core.numerics.sparse_graphs import build_neighbour_matrix
from ensemble_lib.preprocessing.sampling.weighted_points import WeightedPoints, rank_columns

Classifier = Callable[[Seeds], Floats]

DAMPING = 0.98
"""The probability that a random walk continues; it takes 50 steps on average."""
MIN_LINK_WEIGHT = 0.01
"""The relative weight of a link that every member cuts."""
MIN_SCORE = 1e-6
"""A point that the walks reach less often than this, per seed, is outside their range."""
EM_STEPS = 5
SEED_SHARE = 0.3
"""In a mixture, the weight of a cluster's seeds relative to that of its other points."""
INITIAL_SHRINKAGE = 0.3
PRIOR_ROW_COUNT = 3
"""The variance of all points counts as so many seeds in an estimate of within-cluster variance."""
TREE_COUNT = 30


def classify_by_partition(partition: Ints, seeds: Seeds) -> Floats:
    """Give each cluster of `partition` its matched label, or else that of most of its seeds."""
    counts = seeds.count_by_group(partition)
    preferences = counts + counts.sum() * find_optimal_matching(counts)
    return (np.eye(seeds.k)[preferences.argmax(axis=1)] * preferences.any(axis=1)[:, None])[
        partition
    ]


def classify_by_member_votes(members: Ints, seeds: Seeds) -> Floats:
    """Let each base cluster of points × `members` vote with the label shares of its seeds."""
    votes = np.zeros((len(members), seeds.k))
    for member in members.T:
        votes += normalise_rows(seeds.count_by_group(member) + 0.1 / seeds.k)[member]
    return normalise_rows(votes**2)


def build_walk_graph(links: Links, members: Ints | None = None) -> sparse.csr_array:
    """Weight each link by 1 / rank, and by the squared share of the `members` that keep it."""
    neighbours = links.scaled_neighbours
    weights = np.ones(neighbours.shape) / np.arange(1, neighbours.shape[1] + 1)
    if members is not None:
        weights *= (members[neighbours] == members[:, None]).mean(axis=2) ** 2 + MIN_LINK_WEIGHT
    graph = build_neighbour_matrix(neighbours, weights, len(neighbours))
    return sparse.csr_array(graph + graph.T)


def classify_by_random_walks(graph: sparse.csr_array, seeds: Seeds) -> Floats:
    """Score each point by personalised PageRank from each cluster's seeds, with equal masses."""
    inverse_degrees = 1 / graph.sum(axis=1)[:, None]
    transitions = sparse.csr_array(graph * (DAMPING * inverse_degrees), dtype=np.float32)
    sources = seeds.count_by_group(np.arange(graph.shape[0])) / seeds.counts * inverse_degrees
    sources = sources.astype(np.float32)
    # Chebyshev acceleration needs the square root of the steps of plain iteration.
    previous, scores, relaxation = np.zeros_like(sources), sources, 2.0
    for _ in range(round(5 / math.sqrt(1 - DAMPING))):
        relaxation = 1 / (1 - DAMPING**2 * relaxation / 4)
        step = transitions @ scores + sources - previous
        previous, scores = scores, previous + relaxation * step
    return normalise_rows(np.where(scores > MIN_SCORE, scores, 0) ** 2)


def compute_column_factors(view: WeightedPoints, seeds: Seeds) -> Floats:
    """Return factors that standardise each column and weight it by the root of its F-ratio."""
    points, seed_count = view.points[seeds.indices], len(seeds.indices)
    means = compute_group_means(points, np.ones(seed_count), seeds.clusters)
    total = view.scatter.diagonal() / view.weights.sum() + MIN_VARIANCE
    squares = np.square(points - means[seeds.clusters]).sum(axis=0)
    within = (squares + PRIOR_ROW_COUNT * total) / (seed_count - seeds.k + PRIOR_ROW_COUNT)
    # Part of the variance between the means is their sampling error.
    ratios = means.var(axis=0) / within - np.mean(1 / seeds.counts) / 2
    return np.sqrt(ratios.clip(1e-6) / total)


def classify_in_learnt_metric(view: WeightedPoints, seeds: Seeds) -> Floats:
    """Run random walks on the neighbour graph of the columns that separate the seeds."""
    links = link_neighbours(view.points * compute_column_factors(view, seeds))
    return classify_by_random_walks(build_walk_graph(links), seeds)


def classify_by_tied_mixture(view: WeightedPoints, seeds: Seeds) -> Floats:
    """Fit Gaussians of one covariance by semi-supervised EM, from the seeds' own estimate."""
    seed_weights = seeds.count_by_group(np.arange(len(view.points))).T
    prior = PRIOR_ROW_COUNT / seeds.k * view.weights / view.weights.sum()
    start = _run_em_step(view, seed_weights + prior, "tied", INITIAL_SHRINKAGE)
    return _run_seeded_em(view, seeds, start, "tied")


def classify_by_full_mixture(view: WeightedPoints, graph: sparse.csr_array, seeds: Seeds) -> Floats:
    """Fit Gaussians of any covariance by semi-supervised EM, from random walks on `graph`."""
    start = normalise_rows(classify_by_random_walks(graph, seeds) ** 1.5 + MIN_SCORE)
    return _run_seeded_em(view, seeds, start.T, "full")


def classify_by_trees(points: Floats, random_seed: int, seeds: Seeds) -> Floats:
    """Fit extremely randomised trees, which find labels that follow thresholds on columns."""
    from sklearn.ensemble import ExtraTreesClassifier  # slow to import; only hints need it

    ordered = points[:, np.argsort(rank_columns(points))].astype(np.float32)
    forest = ExtraTreesClassifier(TREE_COUNT, random_state=random_seed)
    forest.fit(ordered[seeds.indices], seeds.clusters)
    return normalise_rows(forest.predict_proba(ordered) ** 2)


def _run_seeded_em(
    view: WeightedPoints, seeds: Seeds, posteriors: Floats, covariance_type: CovarianceType
) -> Floats:
    """Refine k × points `posteriors`, with the seeds held in their clusters; return points × k."""
    seed_shares = (seeds.count_by_group(np.arange(len(view.points))) / seeds.counts).T
    for _ in range(EM_STEPS):
        responsibilities = posteriors * view.weights
        responsibilities += SEED_SHARE * responsibilities.sum(axis=1, keepdims=True) * seed_shares
        posteriors = _run_em_step(view, responsibilities, covariance_type, SHRINKAGE)
    return posteriors.T


def _run_em_step(
    view: WeightedPoints,
    responsibilities: Floats,
    covariance_type: CovarianceType,
    shrinkage: float,
) -> Floats:
    """Return the k × points posteriors of the Gaussians that fit weighted `responsibilities`."""
    reweighted = replace(view, weights=responsibilities.sum(axis=0))
    mixture = estimate_parameters(reweighted, responsibilities, covariance_type, shrinkage)
    return compute_posteriors(mixture.compute_log_densities(reweighted))[0]
