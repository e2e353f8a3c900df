"""The lineage of thousands of clusters, from the pairs of clusters that share rows.

The fit's sample has too few rows of each cluster, so the pairs are counted in one more pass.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Floats, Ints, sum_by_group
from ensemble_lib.core.tables import Table
from ensemble_lib.fitting.refit.lineage import (
    MAX_NOVEL_INLIER_SHARE,
    MIN_RETAINED_SHARE,
    Lineage,
    build_lineage_record,
)
from ensemble_lib.fitting.refit.matching import assign_numbers
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.monitoring.drift_reference import list_absent_columns
from ensemble_lib.preprocessing.features.candidate_columns import find_column
from ensemble_lib.preprocessing.sampling.sample import Sample
from ensemble_lib.preprocessing.sampling.thinning import Thinning
from ensemble_lib.preprocessing.sampling.weights import quantize_weights

ROWS_PER_CLUSTER = 32


class _Overlaps(NamedTuple):
    """The pairs that occur, ascending. A cluster index of -1 stands for no cluster."""

    pairs: Ints
    """Encodes the previous and the new cluster index."""
    row_counts: Floats
    inlier_counts: Floats
    """Of the rows that are no outliers to the previous model."""
    weights: Floats

    @classmethod
    def sum_by_pair(cls, pairs: Ints, *amounts: Floats) -> "_Overlaps":
        distinct, codes = np.unique(pairs, return_inverse=True)
        return cls(distinct, *(sum_by_group(codes, values) for values in amounts))

    def merge(self, other: "_Overlaps") -> "_Overlaps":
        return self.sum_by_pair(*map(np.append, self, other))


def trace_sparse_lineage(
    previous: Model, model: Model, table: Table, sample: Sample, next_number: int
) -> Lineage:
    """Number the clusters of `model` by their overlap with those of `previous` on `table`.

    `sample` is the fit's. Clusters without a predecessor count from `next_number`.
    """
    pairs, row_counts, inlier_counts, weights = _count_overlaps(previous, model, table, sample)
    sources, targets = (pairs >> 32) - 1, (pairs & 0xFFFFFFFF) - 1
    sizes = sum_by_group(targets + 1, row_counts, model.k + 1)[1:]
    inlier_sizes = sum_by_group(targets + 1, inlier_counts * (sources >= 0), model.k + 1)[1:]
    is_novel = inlier_sizes <= MAX_NOVEL_INLIER_SHARE * sizes
    is_link = (sources >= 0) & (targets >= 0) & (inlier_counts > 0) & ~is_novel[targets]
    links = np.flatnonzero(is_link)[np.argsort(-inlier_counts[is_link], kind="stable")]

    # The heaviest links come first. A match must be the heaviest link of one of its two clusters.
    predecessors = _match_equal_centres(previous, model)
    matched = set(predecessors.tolist())
    main_sources: dict[int, int] = {}
    main_targets: dict[int, int] = {}
    for source, target in zip(sources[links].tolist(), targets[links].tolist(), strict=True):
        is_heaviest = source not in main_targets or target not in main_sources
        main_targets.setdefault(source, target)
        main_sources.setdefault(target, source)
        if is_heaviest and source not in matched and predecessors[target] < 0:
            predecessors[target] = source
            matched.add(source)
    numbers, next_number = assign_numbers(predecessors, previous.numbers, next_number)

    new_numbers, previous_numbers = numbers.tolist(), previous.numbers.tolist()
    splits: dict[int, list[int]] = defaultdict(list)
    merges: dict[int, list[int]] = defaultdict(list)
    born, gone = [], []
    for target in np.flatnonzero(predecessors < 0).tolist():
        if target in main_sources:
            splits[previous_numbers[main_sources[target]]].append(new_numbers[target])
        else:
            born.append(new_numbers[target])
    retained = sum_by_group(sources[links], inlier_counts[links], previous.k)
    has_rows = retained > MIN_RETAINED_SHARE * previous.baseline.shares * sizes.sum()
    for source in sorted(set(range(previous.k)) - matched):
        if has_rows[source]:
            merges[new_numbers[main_targets[source]]].append(previous_numbers[source])
        else:
            gone.append(previous_numbers[source])
    kept = numbers[predecessors >= 0]
    kept_numbers = set(kept.tolist())
    for events in (splits, merges):
        for number in events.keys() & kept_numbers:
            events[number].insert(0, number)
    is_changed = np.append(previous.numbers, -1)[sources] != np.append(numbers, -1)[targets]
    changed_share = float(np.average(is_changed, weights=weights))
    record = build_lineage_record(
        kept, np.array(born, int), splits, merges, np.array(gone, int), changed_share
    )
    return Lineage(numbers, next_number, record)


def _match_equal_centres(previous: Model, model: Model) -> Ints:
    """Return the previous index of each cluster that a warm start did not move, and else -1."""
    if model.transformer is not previous.transformer or len(model.assigner.points) != model.k:
        return np.full(model.k, -1)
    indices = {centre.tobytes(): index for index, centre in enumerate(previous.assigner.points)}
    return np.array([indices.pop(centre.tobytes(), -1) for centre in model.assigner.points])


def _count_overlaps(previous: Model, model: Model, table: Table, sample: Sample) -> _Overlaps:
    """Assign about `ROWS_PER_CLUSTER` rows for each cluster with both models, in one pass."""
    row_count = max(ROWS_PER_CLUSTER * max(previous.k, model.k), len(sample.weights))
    weight_column = model.settings.get("row_weight")
    thinning = Thinning.from_sample(sample, row_count, model.settings["seed"], weight_column)
    absent = list_absent_columns(previous.encoder.columns, table.schema)
    present = [name for name in previous.encoder.columns if name not in absent]
    columns = [*thinning.columns, *(find_column(name, table.schema.names) for name in present)]

    def count_batch(batch: pa.RecordBatch) -> _Overlaps:
        batch = batch.filter(thinning.select_rows(batch))
        nulls = [pa.nulls(batch.num_rows)] * len(absent)
        padded = pa.record_batch([*batch.columns, *nulls], [*batch.schema.names, *absent])
        before, after = previous.assign(padded), model.assign(batch)
        sources, targets = _to_indices(before, previous) + 1, _to_indices(after, model) + 1
        is_inlier, ones = ~np.asarray(before["far"]), np.ones(batch.num_rows)
        weights = quantize_weights(thinning.compute_weights(batch))
        return _Overlaps.sum_by_pair(sources << 32 | targets, ones, ones * is_inlier, weights)

    def count_batches(batches: Iterator[pa.RecordBatch]) -> _Overlaps:
        return reduce(_Overlaps.merge, map(count_batch, batches))

    overlaps = table.summarise(list(dict.fromkeys(columns)), count_batches, _Overlaps.merge)
    assert overlaps is not None
    return overlaps


def _to_indices(assigned: pa.RecordBatch, model: Model) -> Ints:
    indices = pc.index_in(assigned["cluster"], pa.array(model.numbers, pa.int32()))
    return indices.fill_null(-1).to_numpy().astype(np.int64)
