"""The default method's members and single clusterers, which share one metric's inputs."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.clustering.members.communities import cluster_by_communities
from ensemble_lib.clustering.members.density_tree import build_density_tree
from ensemble_lib.clustering.members.generation import GeneratedMembers, MemberTask, run_members
from ensemble_lib.clustering.members.mixture import (
    LIGHT_SHRINKAGE,
    CovarianceType,
    fit_mixture,
    merge_gaussians,
    reduce_dimensions,
)
from ensemble_lib.clustering.members.spectral_embedding import (
    SpectralEmbedding,
    compute_neighbour_embedding,
)
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.kmeans import run_kmeans
from ensemble_lib.core.numerics.links import Links, link_neighbours
from ensemble_lib.preprocessing.sampling.coreset import Coreset
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample
from ensemble_lib.preprocessing.sampling.weighted_points import WeightedPoints

MIXTURE_TYPES = ("tied mixture", "full mixture")
SPECTRAL_TYPES = ("spectral", "diffusion linkage")

MAX_MIXTURE_ROWS = 2_000
MAX_EIGENVECTORS = 30


class MemberInputs(NamedTuple):
    """The points under one metric, with their neighbour links and spectral embedding."""

    view: WeightedPoints
    reduced_view: WeightedPoints
    """`view` in few enough dimensions for full covariances."""
    links: Links
    embedding: SpectralEmbedding


Clusterer = Callable[[int, np.random.Generator, MemberInputs], Ints]


def build_member_inputs(view: WeightedPoints, max_k: int) -> MemberInputs:
    """Link the jittered points to their neighbours; embed that graph for up to `max_k` clusters."""
    vector_count = max(max_k, min(math.isqrt(len(view.points)), MAX_EIGENVECTORS))
    links = link_neighbours(view.jittered_points)
    embedding = compute_neighbour_embedding(links, view.weights, vector_count)
    return MemberInputs(view, reduce_dimensions(view), links, embedding)


def generate_family_members(
    inputs: MemberInputs,
    cluster_counts: Floats,
    single_clusterers: Mapping[str, Clusterer],
    rng: np.random.Generator,
    context: FitContext,
) -> GeneratedMembers:
    """Fit `single_clusterers` at the first of `cluster_counts`, and each member type at all."""
    view = inputs.view
    clusterers: list[Clusterer] = [
        partial(_fit_mixture_member, "tied"),
        partial(_fit_mixture_member, "full"),
        _fit_spectral_member,
        _fit_linkage_member,
    ]
    counts = [min(round(count), len(view.points)) for count in cluster_counts]
    runs = [(name, clusterer, counts[0]) for name, clusterer in single_clusterers.items()]
    for count in counts:
        runs += zip(MIXTURE_TYPES + SPECTRAL_TYPES, clusterers, [count] * 4, strict=True)
    tasks = [MemberTask(name, partial(run, k, rng.spawn(1)[0])) for name, run, k in runs]
    return run_members(tasks, inputs, Coreset.from_rows(view.points, view.weights), context)


def select_members_by_type(
    members: GeneratedMembers, member_types: tuple[str, ...] = MIXTURE_TYPES + SPECTRAL_TYPES
) -> Ensemble:
    """Return the ensemble of the `members` whose name is in `member_types`."""
    is_selected = [record["name"] in member_types for record in members.records]
    return members.ensemble.with_members(np.flatnonzero(is_selected))


def cluster_by_merged_mixture(k: int, rng: np.random.Generator, inputs: MemberInputs) -> Ints:
    """Fit many small Gaussians and merge them into k; finds crossing and unequal clusters."""
    view = inputs.reduced_view
    subsample = view.select_rows(*draw_priority_sample(view.weights, MAX_MIXTURE_ROWS, rng))
    count = max(k, min(2 * k + 8, len(subsample.points) // 4))
    components = fit_mixture(
        subsample, run_kmeans(subsample.points, subsample.weights, count, rng), "full"
    )
    start = merge_gaussians(components, k)[components.predict_labels(view)]
    return fit_mixture(view, start, "full", shrinkage=LIGHT_SHRINKAGE).predict_labels(view)


def cut_density_tree(power: float, k: int, rng: np.random.Generator, inputs: MemberInputs) -> Ints:
    """Return k clusters of the density tree; `power` is as in `build_density_tree`."""
    view = inputs.view
    return build_density_tree(view.jittered_points, inputs.links, view.weights, power).cut_into(k)


def find_communities(k: int, rng: np.random.Generator, inputs: MemberInputs) -> Ints:
    """Return labels of at most k modularity communities of the neighbour graph."""
    return cluster_by_communities(inputs.links.neighbours, k, rng)


def _fit_mixture_member(
    covariance_type: CovarianceType, k: int, rng: np.random.Generator, inputs: MemberInputs
) -> Ints:
    """Return the labels of a Gaussian mixture that is fitted on a subsample."""
    view = inputs.view if covariance_type == "tied" else inputs.reduced_view
    subsample = view.select_rows(*draw_priority_sample(view.weights, MAX_MIXTURE_ROWS, rng))
    return fit_mixture(
        subsample, run_kmeans(subsample.points, subsample.weights, k, rng), covariance_type
    ).predict_labels(view)


def _fit_spectral_member(k: int, rng: np.random.Generator, inputs: MemberInputs) -> Ints:
    """Return a normalised cut into k or more clusters; small clusters follow any shape."""
    count = int(rng.integers(k, max(k, len(inputs.embedding.eigenvalues)), endpoint=True))
    return inputs.embedding.cluster_by_cut(inputs.view.weights, count, rng)


def _fit_linkage_member(k: int, rng: np.random.Generator, inputs: MemberInputs) -> Ints:
    """Return the labels of Ward's linkage on a diffusion map."""
    return inputs.embedding.cluster_by_linkage(inputs.view.weights, k, rng)
