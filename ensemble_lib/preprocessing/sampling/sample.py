"""A bounded sample of a table's distinct rows that depends on their values alone.

The rows with the smallest hashes are kept, each with its exact count. Such a sample takes all
copies of a row or none, so when a sketch detects heavy hitters (very frequent rows), a second
pass samples again with their inclusion probabilities raised.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Floats, Ints, sum_by_group
from ensemble_lib.core.arrow_values import (
    MAX_DOCUMENT_LENGTH,
    MAX_TEXT_LENGTH,
    measure_longest_list_text,
    to_contiguous_array,
    to_decoded_array,
    truncate_non_list_text,
)
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.tables import Table
from ensemble_lib.preprocessing.sampling import frequency_sketch
from ensemble_lib.preprocessing.sampling.hashing import flatten_structs, hash_rows
from ensemble_lib.preprocessing.sampling.hint_sample import HintReader, HintSample
from ensemble_lib.preprocessing.sampling.weights import (
    WeightSummary,
    quantize_weights,
    read_weights,
)

TARGET_VALUES = 1 << 22
"""Target for rows × width: a sample of wide rows has fewer rows."""
MAX_PREFERRED_VALUES = 1 << 24
"""Bound on rows × width for `preferred_rows`: a 2 GB driver can collect four such samples."""
MAX_VALUES = 1 << 27
"""Hard limit on rows × width (1 GB of doubles; the fit needs several times that memory)."""
MAX_SPARSE_WIDTH = 1_024
"""Sparse vectors up to this size are densified; also the most that a wider one counts for."""
MIN_SPARSE_WIDTH = 128
"""The minimum that a wider sparse vector counts for: it is reduced to about so many components."""
BYTES_PER_FORMATTED_VALUE = 12
HEAVY_HITTER_FACTOR = 4
"""A heavy hitter has more than this multiple of the mean weight of a sampled row."""

Hasher = Callable[[pa.RecordBatch, int], Ints]


@dataclass(frozen=True)
class Sample:
    rows: pa.Table
    """Distinct rows, in the order of their hashes; then the hinted rows that were not drawn."""
    weights: Floats
    """The number of table rows that each row represents; row weights are in `weight_unit`."""
    n_rows: int
    """The table's row count, regardless of weights."""
    threshold: float
    """The inclusion probability of a row that is no heavy hitter; infinite if none was dropped."""
    row_weights: WeightSummary | None = None
    """Of the table's weight column, if it has one."""
    hints: HintSample | None = None
    added_count: int = 0
    """The number of rows at the end that were not drawn, and represent only themselves."""
    hashed_columns: tuple[str, ...] = ()
    boosts: Floats | None = None
    """A sketch of the factors that raise the heavy hitters' inclusion probabilities."""

    @property
    def complete(self) -> bool:
        """Whether every distinct row of the table is in the sample."""
        return self.threshold == np.inf

    @property
    def weight_unit(self) -> float:
        """The row weight that counts as 1 in `weights`."""
        return self.row_weights.unit if self.row_weights else 1.0

    @property
    def max_row_weight(self) -> float:
        """The most that one table row contributes to a weight of a complete sample."""
        return self.row_weights.maximum / self.weight_unit if self.row_weights else 1.0

    @property
    def base_weight(self) -> float:
        """Weight of one drawn row; divide by it to get counts for significance tests."""
        weights = self.weights[: len(self.weights) - self.added_count]
        if self.row_weights and not self.row_weights.are_counts:
            # The cap keeps a few extreme weights from making all other rows insignificant.
            return min(1 / min(self.threshold, 1), float(np.quantile(weights, 0.99)))
        low_quantile = float(np.quantile(weights, 0.01))
        return min(low_quantile, 1) if self.complete else low_quantile


def draw_sample(
    table: Table,
    columns: Sequence[str],
    max_rows: int,
    seed: int,
    weight_column: str | None = None,
    hasher: Hasher = hash_rows,
    min_rows: int = 3_000,
    preferred_rows: int = 0,
    keep_full_text: bool = False,
    document_columns: Collection[str] = (),
    hint_reader: HintReader | None = None,
) -> Sample:
    """Draw up to `max_rows` distinct rows; fewer, down to `min_rows`, if the rows are wide.

    It keeps `preferred_rows` rows while they hold at most `MAX_PREFERRED_VALUES` values. Long text
    is truncated to what type inference needs, unless `keep_full_text` is set; `document_columns`
    keep `MAX_DOCUMENT_LENGTH` characters. The weights estimate how many table rows each represents.
    It takes one pass, or two if some rows are very frequent, and raises InputError if no row has a
    positive weight. The rows of `Sample.hints` are included beyond `max_rows`.
    """
    sampler = RowSampler(
        tuple(columns),
        max_rows,
        min_rows,
        preferred_rows,
        seed,
        weight_column,
        hasher,
        keep_full_text,
        frozenset(document_columns),
        hint_reader,
    )
    drawn = sampler.scan_table(table)
    if drawn.threshold < np.inf:
        excess = frequency_sketch.compute_excess_weights(drawn.sketch)
        if excess.max(axis=1).min() > HEAVY_HITTER_FACTOR * drawn.sketch[0].sum() / len(drawn.keys):
            sampler = replace(sampler, boosts=np.maximum(excess / np.median(drawn.counts), 1))
            drawn = sampler.scan_table(table)
    boosted_thresholds = drawn.threshold * sampler.get_boost(drawn.hashes)
    probabilities = np.minimum(boosted_thresholds, 1)
    rows, counts, hints = drawn.rows, drawn.counts, drawn.hints
    if hints is not None:
        hashes, first, inverse = np.unique(hints.hashes, return_index=True, return_inverse=True)
        is_absent = ~np.isin(hashes, drawn.hashes)
        rows = pa.concat_tables([rows, hints.rows.take(first[is_absent])])
        counts = np.append(counts, sum_by_group(inverse, hints.weights)[is_absent])
    added_count = len(rows) - len(drawn.rows)
    row_weights = None if weight_column is None else drawn.row_weights
    if row_weights and not row_weights.are_counts:
        counts = quantize_weights(counts / row_weights.unit)
    weights = counts / np.append(np.broadcast_to(probabilities, len(drawn.rows)), [1] * added_count)
    return Sample(
        rows,
        weights,
        drawn.n_rows,
        drawn.threshold,
        row_weights,
        hints,
        added_count,
        sampler.columns,
        sampler.boosts,
    )


def compute_sampling_keys(hashes: Ints) -> Floats:
    """Map row hashes to uniform keys in [0, 1); a sample keeps the rows with the smallest."""
    return (hashes >> 11).view(np.int64) * 2.0**-53


def compute_row_limit(width: int, min_rows: int, preferred_rows: int) -> int:
    """Return the maximum row count of a sample whose rows hold `width` values."""
    return max(min_rows, min(preferred_rows, MAX_PREFERRED_VALUES // width), TARGET_VALUES // width)


@dataclass(frozen=True)
class PartialSample:
    """A mergeable sample of part of the table: the distinct rows with keys below `threshold`."""

    rows: pa.Table
    hashes: Ints
    keys: Floats
    counts: Floats
    threshold: float
    limit: int
    width: int
    n_rows: int
    sketch: Floats
    """The frequency sketch of all rows read."""
    row_weights: WeightSummary
    hints: HintSample | None


@dataclass(frozen=True)
class RowSampler:
    columns: tuple[str, ...]
    max_rows: int
    min_rows: int
    preferred_rows: int
    seed: int
    weight_column: str | None
    hasher: Hasher
    keep_full_text: bool
    document_columns: frozenset[str]
    hint_reader: HintReader | None
    boosts: Floats | None = None

    def scan_table(self, table: Table) -> PartialSample:
        """Sample `table` in one pass; raise InputError if no row has a positive weight."""
        weight = () if self.weight_column is None else (self.weight_column,)
        hint = () if self.hint_reader is None else (self.hint_reader.name,)
        drawn = table.summarise(
            list(dict.fromkeys(self.columns + weight + hint)), self.sample_batches, merge_samples
        )
        if drawn is None:
            raise InputError("The input has no rows.")
        if self.weight_column is not None:
            drawn.row_weights.require_positive_total(self.weight_column)
        return drawn

    def get_boost(self, hashes: Ints) -> Floats | float:
        """Return the factor by which each row's inclusion probability is raised."""
        if self.boosts is None:
            return 1.0
        return frequency_sketch.estimate_weights(self.boosts, hashes)

    def sample_batches(self, batches: Iterator[pa.RecordBatch]) -> PartialSample:
        """Return the merged sample of one partition's `batches`, of which there is at least one."""
        pending: list[PartialSample] = []
        for batch in batches:
            pending.append(self.sample_batch(batch, pending[0].threshold if pending else np.inf))
            # Merging sorts and copies the sample, so defer it until the row count has doubled.
            if len(pending) > 64 or sum(len(part.keys) for part in pending) > 2 * pending[-1].limit:
                pending = [merge_samples(*pending)]
        return merge_samples(*pending)

    def sample_batch(
        self, batch: pa.RecordBatch, threshold: float, priorities: Floats | float = 1.0
    ) -> PartialSample:
        """Hash and sketch `batch`; keep the rows with positive weight and keys below `threshold`.

        The threshold is lowered if more distinct rows remain than the limit. Duplicates are not
        merged. `priorities` multiply the rows' inclusion probabilities.
        """
        weights, row_weights = None, WeightSummary()
        if self.weight_column is not None:
            weights = read_weights(batch[self.weight_column], self.weight_column)
            row_weights = WeightSummary.from_weights(weights)
        source = batch
        batch = pa.record_batch(
            [to_contiguous_array(batch[name]) for name in self.columns], list(self.columns)
        )
        hashes = self.hasher(batch, self.seed)
        keys = compute_sampling_keys(hashes) / (self.get_boost(hashes) * priorities)
        selected = np.flatnonzero(
            keys < threshold if weights is None else (keys < threshold) & (weights > 0)
        )
        width = max(1, sum(map(_measure_width, flatten_structs(batch.columns))))
        row_budget = min(
            self.max_rows, compute_row_limit(width, self.min_rows, self.preferred_rows)
        )
        limit = min(row_budget, MAX_VALUES // width + 1)
        # Until a threshold is known, this avoids copying rows that no merge could keep.
        if len(selected) > limit and len(distinct := np.unique(keys[selected])) > limit:
            threshold = float(distinct[limit])
            selected = selected[keys[selected] < threshold]
        return PartialSample(
            rows=self._take_rows(batch, selected),
            hashes=hashes[selected],
            keys=keys[selected],
            counts=np.ones(len(selected)) if weights is None else weights[selected],
            threshold=threshold,
            limit=limit,
            width=width,
            n_rows=batch.num_rows,
            sketch=frequency_sketch.build_sketch(hashes, weights),
            row_weights=row_weights,
            hints=self._sample_hints(source, batch, hashes, weights),
        )

    def _sample_hints(
        self, source: pa.RecordBatch, batch: pa.RecordBatch, hashes: Ints, weights: Floats | None
    ) -> HintSample | None:
        """Sample the rows of `batch` that have a positive weight, and a hint in `source`."""
        if self.hint_reader is None:
            return None
        hinted, labels, markers = self.hint_reader.read_labels(source)
        if weights is not None:
            hinted, labels = hinted[weights[hinted] > 0], labels.filter(weights[hinted] > 0)
        rows, counts = self._take_rows(batch, hinted), np.ones(len(hinted))
        weights, column = counts if weights is None else weights[hinted], self.hint_reader.name
        unmerged = HintSample(column, rows, hashes[hinted], labels, counts, weights, markers)
        return HintSample.merge([unmerged])

    def _take_rows(self, batch: pa.RecordBatch, indices: Ints) -> pa.Table:
        """Copy these rows of `batch`, decoded and with long text truncated."""
        kept = list(map(to_decoded_array, batch.take(indices).columns))
        lengths = [
            MAX_DOCUMENT_LENGTH if name in self.document_columns else MAX_TEXT_LENGTH
            for name in self.columns
        ]
        return pa.table(
            kept if self.keep_full_text else list(map(truncate_non_list_text, kept, lengths)),
            batch.schema.names,
        )


def merge_samples(*parts: PartialSample) -> PartialSample:
    """Merge duplicates across partial samples, and keep the rows with the smallest keys.

    Raises InputError if the sample would hold more than `MAX_VALUES` values.
    """
    threshold, limit = min(part.threshold for part in parts), min(part.limit for part in parts)
    seen = np.concatenate([part.hashes for part in parts])
    hashes, first, inverse = np.unique(seen, return_index=True, return_inverse=True)
    counts = sum_by_group(inverse, np.concatenate([part.counts for part in parts]), len(hashes))
    keys = np.concatenate([part.keys for part in parts])[first]
    width = max(part.width for part in parts)
    if min(len(keys), limit) * width > MAX_VALUES:
        raise InputError(
            f"With {width:,} values in a row, the fit's sample would exceed the limit of "
            f"{MAX_VALUES:,} values; shorten the vectors, or lower -k, --max-k or --units."
        )
    if len(keys) > limit:
        threshold = min(threshold, float(np.partition(keys, limit)[limit]))
    kept = keys < threshold
    rows = pa.concat_tables(part.rows for part in parts).take(first[kept])
    hints = [part.hints for part in parts if part.hints is not None]
    return PartialSample(
        rows,
        hashes[kept],
        keys[kept],
        counts[kept],
        threshold,
        limit,
        width,
        n_rows=sum(part.n_rows for part in parts),
        sketch=reduce(np.add, (part.sketch for part in parts)),
        row_weights=reduce(WeightSummary.merge, (part.row_weights for part in parts)),
        hints=HintSample.merge(hints) if hints else None,
    )


def _measure_width(column: pa.Array) -> int:
    """Return the value count of the widest cell; a maximum is independent of batching."""
    if pa.types.is_struct(column.type):
        size = pc.max(pc.struct_field(column, "size")).as_py() or 0
        stored = _measure_width(pc.struct_field(column, "values"))
        if size > MAX_SPARSE_WIDTH:
            return min(max(stored, MIN_SPARSE_WIDTH), MAX_SPARSE_WIDTH)
        return size or stored
    if pa.types.is_nested(column.type):
        return pc.max(pc.list_value_length(column)).as_py() or 0
    if pa.types.is_dictionary(column.type):
        return (
            _measure_width(to_decoded_array(column))
            if measure_longest_list_text(column.dictionary)
            else 1
        )
    return max(1, measure_longest_list_text(column) // BYTES_PER_FORMATTED_VALUE)
