"""The outline of a hinted clustering of points, given the ensemble's unhinted results on them."""

from functools import partial
from typing import NamedTuple

from ensemble_lib.clustering.hints import classifiers
from ensemble_lib.clustering.hints.coverage import add_anchors
from ensemble_lib.clustering.hints.fusion import (
    Candidate,
    CrossValidation,
    cross_validate,
    fuse_classifiers,
)
from ensemble_lib.clustering.hints.seeds import Seeds
from ensemble_lib.clustering.members.mixture import reduce_dimensions
from ensemble_lib.clustering.methods.auto.graph_ensemble import MAX_MIXTURE_CLUSTERS
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.links import Links
from ensemble_lib.core.tasks import SERIAL
from ensemble_lib.preprocessing.sampling.weighted_points import WeightedPoints

UNHINTED_NAME = "unhinted result"
PARTITION_PRIOR = 0.1
"""The prior of each of the ensemble's candidates, which are many and alike; most others have 1."""
TREES_PRIOR = 0.5


class Metric(NamedTuple):
    matrix: Floats
    """The linear map of the points."""
    links: Links


class UnhintedEnsemble(NamedTuple):
    """What the ensemble found without hints. All labels are numbered consecutively from 0."""

    view: WeightedPoints
    rescaled_view: WeightedPoints
    """The same points with heavy tails compressed, which suits Gaussians."""
    result: Ints
    candidates: dict[str, Ints]
    members: Ints
    """points × members."""
    metrics: list[Metric]


class SteeredClustering(NamedTuple):
    support: Floats
    """points × k; the first clusters are the hints' labels."""
    seeds: Seeds
    """The anchors, and the hints that do not look wrong."""
    validation: CrossValidation

    @property
    def is_unhinted(self) -> bool:
        """Whether the clusters are those of the unhinted result, or unions of them."""
        return list(self.validation.weights) == [UNHINTED_NAME]


def validate_partition(
    partition: Ints, hints: Seeds, k: int, view: WeightedPoints, context: FitContext
) -> SteeredClustering:
    """Return `partition` in the hints' numbering, with the clusters of one label merged."""
    seeds = add_anchors(hints, k, [partition], view, context.create_rng("anchors"))
    classify = partial(classifiers.classify_by_partition, partition)
    candidates = {UNHINTED_NAME: Candidate(classify, 1)}
    validation = cross_validate(candidates, seeds, len(hints.indices), view.weights, SERIAL)
    return SteeredClustering(classify(seeds), seeds, validation)


def meets_seeds(support: Floats, seeds: Seeds) -> bool:
    """Return whether `support` has a cluster for every point, and each seed in its own."""
    return bool(support.any(axis=1).all() and support[seeds.indices, seeds.clusters].all())


def steer_clustering(
    ensemble: UnhintedEnsemble, hints: Seeds, k: int, context: FitContext, can_keep: bool = True
) -> SteeredClustering:
    """Fuse classifiers that are built on `ensemble` into k clusters, weighted by `hints`.

    With `can_keep`, the unhinted result stands if it meets all hints but those that look wrong.
    """
    partitions = [ensemble.result, *ensemble.candidates.values(), *ensemble.members.T]
    rng, links = context.create_rng("anchors"), ensemble.metrics[0].links
    seeds = add_anchors(hints, k, partitions, ensemble.view, rng, links)
    candidates = _build_candidates(ensemble, seeds.k, context)
    weights = ensemble.view.weights
    validation = cross_validate(candidates, seeds, len(hints.indices), weights, context.runner)
    seeds = seeds.select(validation.is_trusted)
    support = candidates[UNHINTED_NAME].classify(seeds)
    if can_keep and meets_seeds(support, seeds):
        return SteeredClustering(support, seeds, validation._replace(weights={UNHINTED_NAME: 1}))
    support = fuse_classifiers(candidates, validation.weights, seeds)
    return SteeredClustering(support, seeds, validation)


def _build_candidates(
    ensemble: UnhintedEnsemble, k: int, context: FitContext
) -> dict[str, Candidate]:
    """Return the classifiers by their names in run.json."""
    view, members = ensemble.view, ensemble.members
    graphs = [classifiers.build_walk_graph(metric.links, members) for metric in ensemble.metrics]
    functions: dict[str, classifiers.Classifier] = {
        UNHINTED_NAME: partial(classifiers.classify_by_partition, ensemble.result),
        "member votes": partial(classifiers.classify_by_member_votes, members),
        "seeded tied mixture": partial(
            classifiers.classify_by_tied_mixture, ensemble.rescaled_view
        ),
    }
    for number, graph in enumerate(graphs, 1):
        functions[f"random walks {number}"] = partial(classifiers.classify_by_random_walks, graph)
    if k <= MAX_MIXTURE_CLUSTERS:
        functions["seeded full mixture"] = partial(
            classifiers.classify_by_full_mixture, reduce_dimensions(view), graphs[0]
        )
    if not context.embedded:  # the axes of an embedding have no meaning of their own
        functions["learnt metric"] = partial(classifiers.classify_in_learnt_metric, view)
    candidates = {name: Candidate(function, 1) for name, function in functions.items()}
    if k <= MAX_MIXTURE_CLUSTERS and not context.embedded:
        random_seed = int(context.create_rng("trees").integers(1 << 31))
        trees = partial(classifiers.classify_by_trees, view.points, random_seed)
        candidates["trees"] = Candidate(trees, TREES_PRIOR)
    return candidates | {
        name: Candidate(partial(classifiers.classify_by_partition, labels), PARTITION_PRIOR)
        for name, labels in ensemble.candidates.items()
    }
