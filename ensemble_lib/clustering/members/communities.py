"""Louvain community detection (Blondel et al., 2008) over a sequence of resolutions.

Nodes move simultaneously, so a pass is a few array operations over the links. No cost grows with
the number of communities.
"""

from collections.abc import Iterator
from itertools import takewhile

import numpy as np
from scipy import sparse

from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.numerics.sparse_graphs import (
    build_indicator,
    contract_graph,
    find_components,
)

MAX_MOVE_PASSES = 12


def cluster_by_communities(neighbours: Ints, k: int, rng: np.random.Generator) -> Ints:
    """Return labels of at most k communities of the graph with points × count `neighbours`."""
    graph = build_shared_neighbour_graph(np.column_stack([np.arange(len(neighbours)), neighbours]))
    resolutions = max(k / 4, 1) / 2.0 ** np.arange(8)
    sweep = zip(run_louvain_sweep(graph, resolutions, rng), resolutions, strict=True)
    finest = next(sweep)
    *_, (labels, resolution) = finest, *takewhile(lambda step: step[0].max() + 1 >= k, sweep)
    return merge_communities_to_k(graph, labels, resolution, k)


def build_shared_neighbour_graph(neighbourhoods: Ints) -> sparse.csr_array:
    """Return links weighted by the Jaccard index of their ends' neighbourhoods.

    Mutual links count twice. Each row of `neighbourhoods` holds a node and then its neighbours,
    with -1 for none.
    """
    n, listed = len(neighbourhoods), neighbourhoods >= 0
    shared = np.empty(neighbourhoods.shape)
    for rows in split_row_blocks(n, n):
        # Each row is a mask of one node's neighbourhood; the index -1 maps to a spare last column.
        masks = np.zeros((rows.stop - rows.start, n + 1), bool)
        starts = np.arange(0, masks.size, n + 1)
        np.put_along_axis(masks, neighbourhoods[rows], listed[rows], axis=1)
        cells = neighbourhoods[neighbourhoods[rows]] + starts[:, None, None]
        shared[rows] = masks.take(cells).sum(axis=2)
    sources, ranks = np.nonzero(listed & (neighbourhoods != np.arange(n)[:, None]))
    targets = neighbourhoods[sources, ranks]
    intersections = shared[sources, ranks]
    sizes = listed.sum(axis=1)
    jaccard = intersections / (sizes[sources] + sizes[targets] - intersections)
    links = sparse.csr_array((jaccard, (sources, targets)), (n, n))
    return links + links.T


def run_louvain_sweep(
    graph: sparse.csr_array, resolutions: Floats, rng: np.random.Generator
) -> Iterator[Ints]:
    """Yield the labels of connected communities at each of the descending `resolutions`.

    Each resolution starts from the communities of the previous one.
    """
    labels = np.arange(graph.shape[0])
    for resolution in resolutions:
        labels = _move_nodes(
            graph, _aggregate_communities(graph, labels, resolution, rng), resolution, rng
        )
        inner = graph.copy()
        inner.data[_mask_crossing_links(graph, labels)] = 0
        inner.eliminate_zeros()
        labels = find_components(inner)
        yield labels


def merge_communities_to_k(
    graph: sparse.csr_array, labels: Ints, resolution: float, k: int
) -> Ints:
    """Merge the pair of communities that loses the least modularity, until at most k are left."""
    if (count := labels.max() + 1) <= k:
        return labels
    gains = contract_graph(graph, labels).toarray()
    groups = np.arange(count)
    volumes = gains.sum(axis=1)
    gains -= resolution * np.outer(volumes, volumes) / max(volumes.sum(), 1e-9)
    np.fill_diagonal(gains, -np.inf)
    indices, partners = np.arange(count), gains.argmax(axis=1)
    for _ in range(count - k):
        kept = int(gains[indices, partners].argmax())
        removed = partners[kept]
        gains[kept] = gains[:, kept] = gains[kept] + gains[removed]
        gains[removed] = gains[:, removed] = -np.inf
        groups[groups == removed] = kept
        stale = (
            (partners == kept) | (partners == removed) | (gains[kept] > gains[indices, partners])
        )
        stale &= groups == indices
        partners[stale] = gains[stale].argmax(axis=1)
    return np.unique(groups, return_inverse=True)[1][labels]


def _aggregate_communities(
    graph: sparse.csr_array, labels: Ints, resolution: float, rng: np.random.Generator
) -> Ints:
    """Move whole communities, then groups of them, until modularity stops rising; return labels."""
    groups = labels
    while True:
        graph = contract_graph(graph, groups)
        groups = _move_nodes(graph, np.arange(graph.shape[0]), resolution, rng)
        if groups.max() + 1 == len(groups):
            return labels
        labels = groups[labels]


def _move_nodes(
    graph: sparse.csr_array, labels: Ints, resolution: float, rng: np.random.Generator
) -> Ints:
    """Move nodes to the neighbouring community of highest modularity gain; return the labels.

    Only a random subset moves in each pass, or neighbours would swap communities for ever.
    """
    degrees = graph.sum(axis=1)
    loops = graph.diagonal()
    labels = labels.copy()
    penalty = resolution * degrees / degrees.sum()
    pending = np.zeros(len(labels), bool)
    # Only a node on a border has a community to move to.
    pending[graph.indices[_mask_crossing_links(graph, labels)]] = True
    for _ in range(MAX_MOVE_PASSES):
        if not len(active := np.flatnonzero(pending)):
            break
        volumes = sum_by_group(labels, degrees)
        links = graph[active] @ build_indicator(labels)
        active_index = np.repeat(np.arange(len(active)), np.diff(links.indptr))
        nodes = active[active_index]
        own = links.indices == labels[nodes]
        gains = links.data - penalty[nodes] * volumes[links.indices]
        stay_gain = sum_by_group(active_index[own], links.data[own], len(active)) - loops[active]
        stay_gain -= penalty[active] * (volumes[labels[active]] - degrees[active])
        gains[own] = -np.inf
        best = np.maximum.reduceat(gains, links.indptr[:-1])
        can_gain = best > stay_gain + 1e-9 * degrees[active]
        moving = can_gain & (rng.random(len(active)) < 0.6)
        chosen = moving[active_index] & (gains == best[active_index])
        labels[nodes[chosen]] = links.indices[chosen]
        pending[active[~can_gain]] = False
        pending[graph[active[moving]].indices] = True
    return np.unique(labels, return_inverse=True)[1]


def _mask_crossing_links(graph: sparse.csr_array, labels: Ints) -> Bools:
    """Return, for each stored link, whether its ends are in different communities."""
    return labels.repeat(np.diff(graph.indptr)) != labels[graph.indices]
