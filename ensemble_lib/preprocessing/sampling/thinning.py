"""A filter that keeps more rows than the fit's sample by the same rule, wherever the rows are."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.arrow_values import to_contiguous_array
from ensemble_lib.core.tables import Table, rebatch_rows
from ensemble_lib.preprocessing.sampling.frequency_sketch import estimate_weights
from ensemble_lib.preprocessing.sampling.hashing import hash_rows
from ensemble_lib.preprocessing.sampling.sample import Sample, compute_sampling_keys, draw_sample
from ensemble_lib.preprocessing.sampling.weights import read_weights


@dataclass(frozen=True)
class Thinning:
    """Keeps each distinct row of positive weight with a probability that its values decide."""

    hashed_columns: tuple[str, ...]
    weight_column: str | None
    weight_unit: float
    seed: int
    threshold: float
    boosts: Floats | None

    @classmethod
    def from_sample(
        cls, sample: Sample, row_count: int, seed: int, weight_column: str | None
    ) -> Self:
        """Keep about `row_count` distinct rows of the table that gave `sample` under `seed`."""
        threshold = sample.threshold * row_count / len(sample.weights)
        columns = sample.hashed_columns
        return cls(columns, weight_column, sample.weight_unit, seed, threshold, sample.boosts)

    @property
    def columns(self) -> list[str]:
        """The columns that the filter reads."""
        weights = [] if self.weight_column is None else [self.weight_column]
        return list(dict.fromkeys([*self.hashed_columns, *weights]))

    def select_rows(self, batch: pa.RecordBatch) -> Bools:
        """Return the mask of the rows of `batch` that are kept."""
        is_kept = np.ones(batch.num_rows, bool)
        if self.threshold < 1:
            hashes = self._hash_rows(batch)
            is_kept = compute_sampling_keys(hashes) < self._compute_probabilities(hashes)
        if self.weight_column is not None:
            is_kept &= read_weights(batch[self.weight_column], self.weight_column) > 0
        return is_kept

    def compute_weights(self, kept: pa.RecordBatch) -> Floats:
        """Return the weight of the unthinned rows that each of the `kept` rows represents."""
        weights = 1 / self._compute_probabilities(self._hash_rows(kept))
        if self.weight_column is not None:
            weights *= read_weights(kept[self.weight_column], self.weight_column) / self.weight_unit
        return weights

    def sample_kept_rows(self, kept: Table, max_rows: int) -> tuple[Sample, Floats]:
        """Sample a table of `kept` rows; also return weights that represent the unthinned rows."""
        sample = draw_sample(
            kept,
            self.hashed_columns,
            max_rows,
            self.seed + 1,
            self.weight_column,
            preferred_rows=max_rows,
            keep_full_text=True,
        )
        weights = sample.weights * (sample.weight_unit / self.weight_unit)
        if self.boosts is None:
            return sample, weights / min(self.threshold, 1)
        hashes = np.concatenate(list(map(self._hash_rows, rebatch_rows(sample.rows.to_batches()))))
        return sample, weights / self._compute_probabilities(hashes)

    def _hash_rows(self, batch: pa.RecordBatch) -> Ints:
        arrays = [to_contiguous_array(batch[name]) for name in self.hashed_columns]
        return hash_rows(pa.record_batch(arrays, list(self.hashed_columns)), self.seed)

    def _compute_probabilities(self, hashes: Ints) -> Floats:
        boost = 1.0 if self.boosts is None else estimate_weights(self.boosts, hashes)
        return np.minimum(np.full(len(hashes), self.threshold) * boost, 1)
