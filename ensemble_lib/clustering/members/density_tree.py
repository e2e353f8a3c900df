"""Single linkage on mutual reachability, as in HDBSCAN, cut at its most prominent branches."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.numerics.links import Links, link_neighbours
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.sparse_graphs import build_minimum_spanning_tree, find_components

CORE_NEIGHBOUR = 2
MIN_EDGE_LENGTH = 1e-6
"""Added to every edge, as a sparse graph treats the length 0 as no edge."""


class DensityTree(NamedTuple):
    edges: Ints
    """2 × (points - 1): the tree's edges, most prominent first."""
    prominence: Floats
    """The excess mass of the lesser of the two branches that an edge joins."""

    def cut_into(self, k: int) -> Ints:
        """Return the labels of the k components left without the k - 1 most prominent edges."""
        kept, n = self.edges[:, k - 1 :], self.edges.shape[1] + 1
        graph = sparse.coo_array((np.ones(kept.shape[1]), tuple(kept)), shape=(n, n))
        return find_components(graph)


def cluster_by_density_tree(
    points: Floats, weights: Floats, k: int, rng: np.random.Generator
) -> Ints:
    """Return labels of clusters of any shape that sparse regions separate. Time: one kNN search."""
    return build_density_tree(points, link_neighbours(points), weights).cut_into(k)


def build_mutual_reachability_mst(points: Floats, links: Links) -> sparse.coo_array:
    """Return the minimum spanning tree of the kNN graph under mutual reachability distance.

    No edge is shorter than either end's distance to its second neighbour. Separate components are
    joined by short extra edges.
    """
    n, width = links.neighbours.shape
    core_distances = links.lengths[:, min(CORE_NEIGHBOUR, width) - 1]
    first = np.repeat(np.arange(n), width)
    second = links.neighbours.ravel()
    lengths = links.lengths.ravel()
    while True:
        first_core = core_distances[first]
        second_core = core_distances[second]
        max_core: Floats = np.maximum(first_core, second_core)
        reachability = np.maximum(lengths, max_core)
        graph = sparse.csr_array(
            (reachability + 1e-3 * lengths + MIN_EDGE_LENGTH, (first, second)), (n, n)
        )
        components = find_components(graph)
        if (count := components.max() + 1) == 1:
            return build_minimum_spanning_tree(graph)
        bridges: Ints = np.array(
            [_find_connecting_edge(points, components == component) for component in range(count)]
        )
        first, second = np.append(first, bridges[:, 0]), np.append(second, bridges[:, 1])
        offsets: Floats = points[bridges[:, 0]] - points[bridges[:, 1]]
        lengths = np.append(lengths, np.linalg.norm(offsets, axis=1))


def build_density_tree(
    points: Floats, links: Links, weights: Floats, power: float = 1.0
) -> DensityTree:
    """Rank the edges of the mutual reachability spanning tree by prominence.

    A branch's mass grows by size ** `power` per unit of log-distance; a `power` below 1 favours
    small branches.
    """
    tree = build_mutual_reachability_mst(points, links)
    order = np.argsort(tree.data, kind="stable")
    edges = np.array([tree.row[order], tree.col[order]])
    n = len(weights)
    parents = list(range(n))
    sizes = weights.tolist()
    masses = [0.0] * n
    last_level = [np.inf] * n
    prominence = []
    levels = np.log(tree.data[order]).tolist()

    def update_root_mass(node: int, level: float) -> int:
        """Return the root of the node's branch, after accumulating its mass up to `level`."""
        while (parent := parents[node]) != node:
            parents[node] = node = parents[parent]
        if level > last_level[node]:
            masses[node] += sizes[node] ** power * (level - last_level[node])
        return node

    for first, second, level in zip(*edges.tolist(), levels, strict=True):
        lesser, greater = update_root_mass(first, level), update_root_mass(second, level)
        if masses[lesser] > masses[greater]:
            lesser, greater = greater, lesser
        prominence.append(masses[lesser])
        parents[lesser], last_level[greater] = greater, level
        sizes[greater] += sizes[lesser]
    ranked = np.argsort(prominence, kind="stable")[::-1]
    return DensityTree(edges[:, ranked], np.array(prominence)[ranked])


def _find_connecting_edge(points: Floats, inside: Bools) -> tuple[int, int]:
    """Return the ends of a short edge from the `inside` points to the rest.

    It searches from at most 50 inside points, and then back from the nearest outside point.
    """
    inner, outer = np.flatnonzero(inside), np.flatnonzero(~inside)
    found = find_nearest(points[inner[:: -(-len(inner) // 50)]], points[outer])
    outer_end = outer[found.index[found.squared.argmin(), 0]]
    return inner[find_nearest(points[[outer_end]], points[inner]).index[0, 0]], outer_end
