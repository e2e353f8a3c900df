"""The search for k centres in rounds: each part adds centres, and the driver merges down to k.

The first round cuts the space coarsely, so the merges rejoin the clusters that a border cuts. In
later rounds a row goes to the part of its nearest centre, so that no border cuts a cluster.
"""

from collections.abc import Callable

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints, divide_or_default, sum_by_group
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.centre_index import CentreIndex, fit_cell_centres
from ensemble_lib.core.numerics.centre_resizing import grow_clusters, merge_by_ward
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.quantization import quantize_values
from ensemble_lib.fitting.large_k.parts import (
    PartReader,
    PartRows,
    count_parts,
    group_into_parts,
)
from ensemble_lib.fitting.large_k.summaries import ClusterSummaries

ROWS_PER_CLUSTER = 64
FIRST_SURPLUS, LATER_SURPLUS = 2.5, 0.5
"""The centres that a round adds before it merges, as a multiple of their number."""
MAX_ROUNDS = 6
MIN_ERROR_REDUCTION = 0.01
"""The rounds end with one that lowers the squared error by less than this share."""
MIN_RELOCATED_SHARE = 0.02
"""They also end with one that leaves fewer of the previous centres without a successor."""
ROUTING_PROBES = 2


def find_initial_clusters(
    reader: PartReader, points: Floats, weights: Floats, k: int, context: FitContext
) -> ClusterSummaries:
    """Run the first round, on parts that are fitted to the sample's `points`."""
    with context.progress.time_stage("generate"):
        part_centres = fit_cell_centres(points, count_parts(k), context.create_rng("parts"))
        parts, squared = find_nearest(points, part_centres).get_nearest()
        sizes = np.bincount(parts, minlength=len(part_centres))
        errors = sum_by_group(parts, weights * squared, len(part_centres))
        counts = _share_centres(k, sizes, errors, 1 + FIRST_SURPLUS)
        seed = context.create_seeds("first round", 1)[0]

        def fit_part(part: int, rows: PartRows) -> ClusterSummaries:
            return _grow_part(rows, part_centres[[part]], counts[part], [seed, part])

        fitted = reader.map_parts(
            ROWS_PER_CLUSTER * k,
            lambda rows: find_nearest(rows, part_centres).index[:, 0],
            fit_part,
        )
    return _merge_clusters(list(fitted.values()), k, context)


def improve_clusters(
    reader: PartReader, clusters: ClusterSummaries, k: int, context: FitContext
) -> tuple[ClusterSummaries, int]:
    """Run rounds on the movable `clusters` until they converge; also return the round count."""
    round_count = 0
    while round_count < MAX_ROUNDS and clusters.is_movable.any():
        round_count += 1
        previous, clusters = clusters, _run_round(reader, clusters, k, round_count, context)
        reduction = previous.errors.sum() - clusters.errors.sum()
        is_growing = previous.k != clusters.k < k
        min_reduction = MIN_ERROR_REDUCTION * previous.errors[previous.is_movable].sum()
        if not is_growing and (reduction <= min_reduction or _has_settled(previous, clusters)):
            break
    return clusters, round_count


def create_router(
    centres: Floats, parts: Ints, rng: np.random.Generator
) -> Callable[[Floats], Ints]:
    """Return a function that maps points to the `parts` of their nearest `centres`."""
    index = CentreIndex.from_centres(centres, rng)
    return lambda points: parts[index.search(points, 1, ROUTING_PROBES).index[:, 0]]


def _has_settled(previous: ClusterSummaries, clusters: ClusterSummaries) -> bool:
    """Return whether nearly every movable `previous` centre is the nearest one of a new centre."""
    index = CentreIndex.from_centres(previous.centres, np.random.default_rng(0))
    predecessors = index.search(clusters.centres, 1, ROUTING_PROBES).index
    relocated_count = previous.k - len(np.unique(predecessors))
    return bool(relocated_count < MIN_RELOCATED_SHARE * previous.is_movable.sum())


def _run_round(
    reader: PartReader, clusters: ClusterSummaries, k: int, number: int, context: FitContext
) -> ClusterSummaries:
    """Refit the rows of the movable `clusters` with more centres, and merge all down to k."""
    with context.progress.time_stage("generate"):
        rng, seed = context.create_rng("round", number), context.create_seeds("rounds", number)[-1]
        centres, parts = quantize_values(clusters.centres), np.full(clusters.k, -1)
        is_movable = clusters.is_movable
        parts[is_movable] = group_into_parts(centres[is_movable], rng)
        sizes = np.bincount(parts[is_movable])
        errors = sum_by_group(parts[is_movable], clusters.errors[is_movable])
        surplus = LATER_SURPLUS if is_movable.all() else 1
        counts = sizes + _share_centres(int(sizes.sum()) + k - clusters.k, sizes, errors, surplus)

        def fit_part(part: int, rows: PartRows) -> ClusterSummaries:
            return _grow_part(rows, centres[parts == part], counts[part], [seed, part])

        fitted = reader.map_parts(
            ROWS_PER_CLUSTER * k, create_router(centres, parts, rng), fit_part
        )
    return _merge_clusters([clusters.take(~is_movable), *fitted.values()], k, context)


def _share_centres(k: int, sizes: Ints, errors: Floats, factor: float) -> Ints:
    """Share `factor` · k centres among the parts, half by their size and half by their error."""
    size_shares = sizes / sizes.sum()
    error_shares = divide_or_default(errors, errors.sum()) if errors.any() else size_shares
    return np.ceil(factor * k * (size_shares + error_shares) / 2).astype(int).clip(1)


def _grow_part(rows: PartRows, centres: Floats, count: int, seed: list[int]) -> ClusterSummaries:
    """Fit `count` clusters to the rows of one part, starting from its `centres`."""
    labels = grow_clusters(rows.points, rows.weights, centres, count, np.random.default_rng(seed))
    return ClusterSummaries.from_points(rows.points, rows.weights).merge_groups(labels)


def _merge_clusters(parts: list[ClusterSummaries], k: int, context: FitContext) -> ClusterSummaries:
    """Merge the clusters of all `parts` down to k, which gives each part as many as it needs."""
    with context.progress.time_stage("agree"):
        clusters = ClusterSummaries.concatenate(parts)
        rng = context.create_rng("merges", clusters.k)
        return clusters.merge_groups(merge_by_ward(clusters.centres, clusters.weights, k, rng))
