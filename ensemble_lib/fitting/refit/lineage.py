"""The lineage: which new clusters continue which previous ones, and the events between them.

This is the only source of cluster numbers and of the events in run.json (born, gone, split,
merged). It compares the two models' labels on one sample, so it does not depend on whether the
new model is a warm start, a fresh fit or a consensus.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.numerics.contingency import cross_tabulate
from ensemble_lib.fitting.refit.matching import assign_numbers, match_by_overlap, solve_assignment
from ensemble_lib.model.feature_model import Baseline

MAX_NOVEL_INLIER_SHARE = 0.25
"""A cluster is novel if at most this share of its rows are inliers of the previous model."""
MIN_RETAINED_SHARE = 0.2
"""A cluster without a successor is gone, not merged, below this fraction of its expected size."""
MAX_DISPLACEMENT = 0.4
"""A cluster keeps its identity within this fraction of the distance to its nearest neighbour."""


class Lineage(NamedTuple):
    numbers: Ints
    """The cluster number of each new cluster."""
    next_number: int
    record: dict[str, Any]


class PairedLabels(NamedTuple):
    """The new sample's cluster indices under both models; -1 for an unassigned row."""

    previous: Ints
    new: Ints
    is_outlier: Bools
    """Under the previous model, whose label for such a row is unreliable."""
    points: Floats
    """As the previous model transforms the rows; no columns for a consensus."""
    weights: Floats


class _Overlaps(NamedTuple):
    """The row weights that previous and new clusters share."""

    reliable: Floats
    """previous × new, without outliers and novel clusters."""
    total: Floats
    """previous × new, of all rows."""
    is_novel: Bools
    """For each new cluster, whether it is in a region that no previous cluster covered."""
    sizes: Floats
    """Of the new clusters."""
    expected_sizes: Floats
    """Of the previous clusters, had their shares not changed."""


def trace_lineage(
    rows: PairedLabels, previous_numbers: Ints, baseline: Baseline, k: int, next_number: int
) -> Lineage:
    """Number `k` new clusters by their overlap with the previous ones, and list the events.

    `baseline` is the previous model's. Clusters without a predecessor count from `next_number`.
    """
    overlaps = _measure_overlaps(rows, baseline, k)
    reliable, total, is_novel, sizes, expected_sizes = overlaps
    has_rows = reliable.sum(axis=1) > MIN_RETAINED_SHARE * expected_sizes
    predecessors = _find_predecessors(rows, baseline, overlaps, has_rows)
    numbers, next_number = assign_numbers(predecessors, previous_numbers, next_number)
    is_new = predecessors < 0
    kept = numbers[~is_new]
    gains = np.array([_compute_gain(new, predecessors, overlaps) for new in range(k)])

    # A cluster without a predecessor was either born or split off.
    splits: dict[int, list[int]] = {}
    born = is_new & is_novel
    for new in np.flatnonzero(is_new).tolist():
        sources = (total if is_novel[new] else reliable)[:, new]
        source = int(sources.argmax() if sources.any() else predecessors[gains.argmin()])
        for successor in np.flatnonzero((predecessors == source) & ~is_new).tolist():
            if -gains[successor] > max(sizes[new] / 2, MIN_RETAINED_SHARE * sizes[successor]):
                born[new] = False
            elif _has_kept_centre(rows, successor, new, baseline, source):
                born[new] = True
        if not born[new]:
            parent = int(previous_numbers[source])
            splits.setdefault(parent, [parent] if parent in kept else []).append(int(numbers[new]))

    # A cluster without a successor was either merged or is gone.
    ended = ~np.isin(previous_numbers, kept)
    merges: dict[int, list[int]] = {}
    for previous in np.flatnonzero(ended).tolist():
        target = reliable[previous].argmax() if has_rows[previous] else gains.argmax()
        # It also counts as merged if its rows vanished and another cluster gained as many.
        expected = expected_sizes[previous]
        has_rows[previous] |= abs(gains[target] - expected) < MIN_RETAINED_SHARE * expected
        if has_rows[previous]:
            number = int(numbers[target])
            parts = merges.setdefault(number, [number] if number in kept else [])
            parts.append(int(previous_numbers[previous]))

    changed = np.append(previous_numbers, -1)[rows.previous] != np.append(numbers, -1)[rows.new]
    changed_share = float(np.average(changed, weights=rows.weights))
    gone = previous_numbers[ended & ~has_rows]
    record = build_lineage_record(kept, numbers[born], splits, merges, gone, changed_share)
    return Lineage(numbers, next_number, record)


def trace_lineage_by_size(
    previous_numbers: Ints, previous_shares: Floats, shares: Floats, next_number: int
) -> Lineage:
    """Match clusters by their shares alone, for rows that the previous model cannot assign."""
    previous, new = solve_assignment(-((previous_shares[:, None] - shares) ** 2))
    predecessors = np.full(len(shares), -1)
    predecessors[new] = previous
    numbers, next_number = assign_numbers(predecessors, previous_numbers, next_number)
    gone = np.delete(previous_numbers, previous)
    record = build_lineage_record(numbers[new], numbers[predecessors < 0], {}, {}, gone, 1.0)
    return Lineage(numbers, next_number, record)


def build_unchanged_lineage(numbers: Ints, next_number: int) -> Lineage:
    """Return the lineage of a model that was kept: all numbers stay, and there are no events."""
    record = build_lineage_record(numbers, numbers[:0], {}, {}, numbers[:0], 0.0)
    return Lineage(numbers, next_number, record)


def build_lineage_record(
    kept: Ints,
    born: Ints,
    splits: dict[int, list[int]],
    merges: dict[int, list[int]],
    gone: Ints,
    changed_share: float,
) -> dict[str, Any]:
    """Format cluster numbers as the `lineage` entry of run.json."""
    return {
        "kept": sorted(kept.tolist()),
        "born": born.tolist(),
        "split": [{"from": parent, "into": parts} for parent, parts in sorted(splits.items())],
        "merged": [{"from": sorted(parts), "into": into} for into, parts in sorted(merges.items())],
        "gone": sorted(gone.tolist()),
        "changed_share": round(changed_share, 6),
    }


def _measure_overlaps(rows: PairedLabels, baseline: Baseline, k: int) -> _Overlaps:
    """Cross-tabulate previous against new labels, and decide which new clusters are novel."""
    assigned = rows.new >= 0
    sizes = sum_by_group(rows.new[assigned], rows.weights[assigned], k)
    expected_sizes = baseline.shares * sizes.sum()
    paired, shape = assigned & (rows.previous >= 0), (len(baseline.shares), k)
    reliable, total = (
        cross_tabulate(rows.previous[mask], rows.new[mask], rows.weights[mask], shape)
        for mask in (paired & ~rows.is_outlier, paired)
    )
    is_novel = reliable.sum(axis=0) <= MAX_NOVEL_INLIER_SHARE * sizes
    reliable[:, is_novel] = 0
    is_depleted = reliable.sum(axis=1) <= MIN_RETAINED_SHARE * expected_sizes
    regrouped = _find_regrouped(total * is_novel * is_depleted[:, None], expected_sizes)
    reliable[:, regrouped] = total[:, regrouped]
    is_novel &= ~regrouped
    # In high dimensions no row is an outlier, so a new cluster can resemble one that is gone.
    halved = reliable.any(axis=1) & (reliable.sum(axis=1) < expected_sizes / 2)
    for previous in np.flatnonzero(halved).tolist():
        new = int(reliable[previous].argmax())
        if (
            total[:, new].max() < sizes[new] / 2
            and rows.points.shape[1]
            and _find_nearby_predecessor(rows, new, baseline) != previous
        ):
            reliable[previous], is_novel[new] = 0, True
    reliable[:, is_novel] = 0
    return _Overlaps(reliable, total, is_novel, sizes, expected_sizes)


def _find_predecessors(
    rows: PairedLabels, baseline: Baseline, overlaps: _Overlaps, has_rows: Bools
) -> Ints:
    """Return the previous cluster that each new one continues, or -1.

    Clusters match by overlap; a novel one by distance, with a cluster that lost its rows.
    """
    overlap = overlaps.reliable
    # A pair must be the largest overlap of at least one of its two clusters.
    plausible = (overlap == overlap.max(axis=0)) | (overlap == overlap.max(axis=1, keepdims=True))
    predecessors = match_by_overlap(np.where(plausible, overlap, 0))
    for new in np.flatnonzero(overlaps.is_novel).tolist():
        nearby = _find_nearby_predecessor(rows, new, baseline)
        if nearby is not None and nearby not in predecessors and not has_rows[nearby]:
            predecessors[new] = nearby
    return predecessors


def _find_regrouped(overlap: Floats, expected_sizes: Floats) -> Bools:
    """Flag the novel clusters that are parts of one previous cluster, or the union of several.

    `overlap` is previous × new, and zero except between depleted and novel clusters.
    """
    flows = overlap > MIN_RETAINED_SHARE * expected_sizes[:, None]
    tolerance, sizes = 2 * MIN_RETAINED_SHARE, overlap.sum(axis=0)
    is_conserved = np.abs(overlap.sum(axis=1) - expected_sizes) < tolerance * expected_sizes
    is_split = (flows.sum(axis=1) > 1) & is_conserved
    is_union = (flows.sum(axis=0) > 1) & (
        np.abs(expected_sizes @ flows - sizes) < tolerance * sizes
    )
    return is_union | flows[is_split].any(axis=0)


def _compute_gain(new: int, predecessors: Ints, overlaps: _Overlaps) -> float:
    """Return the weight that cluster `new` gained, net of the other clusters' growth rate."""
    if predecessors[new] < 0:
        return 0.0
    sizes, expected_sizes = overlaps.sizes, overlaps.expected_sizes
    others = (predecessors >= 0) & (np.arange(len(sizes)) != new)
    growth = sizes[others].sum() / (expected_sizes[predecessors[others]].sum() or 1)
    return float(sizes[new] / (growth or 1) - expected_sizes[predecessors[new]])


def _has_kept_centre(
    rows: PairedLabels, successor: int, new: int, baseline: Baseline, previous: int
) -> bool:
    """Return whether `successor` is much nearer the centre of `previous` without `new`'s rows."""
    if not (baseline.shares[previous] and (rows.new == successor).any()):
        return False
    centre = baseline.centres[np.count_nonzero(baseline.shares[:previous])]
    alone, together = (
        np.linalg.norm(np.average(rows.points[mask], 0, rows.weights[mask]) - centre)
        for mask in (rows.new == successor, np.isin(rows.new, (successor, new)))
    )
    return bool(alone < together / 2)


def _find_nearby_predecessor(rows: PairedLabels, new: int, baseline: Baseline) -> int | None:
    """Return the previous cluster within `MAX_DISPLACEMENT` of cluster `new`, if any.

    A small shift turns all rows of a tight cluster into outliers, so overlap cannot match it.
    """
    mask = (rows.new == new) & (rows.previous >= 0)
    if not mask.any():
        return None
    centre = np.average(rows.points[mask], axis=0, weights=rows.weights[mask])
    distances = cdist([centre], baseline.centres)[0]
    closest = distances.argmin()
    spacings = np.delete(cdist([baseline.centres[closest]], baseline.centres)[0], closest)
    if distances[closest] < MAX_DISPLACEMENT * spacings.min(initial=np.inf):
        return int(np.flatnonzero(baseline.shares)[closest])
    return None
