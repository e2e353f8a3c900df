"""One pass that routes the rows to the parts of the space, and runs a task on each part."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Floats, Ints, sum_by_group
from ensemble_lib.core.numerics.centre_index import fit_cell_centres
from ensemble_lib.core.numerics.groups import find_distinct_rows
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.strata import Strata, map_strata
from ensemble_lib.core.tables import Table
from ensemble_lib.preprocessing.features.encoding import Encoder
from ensemble_lib.preprocessing.features.preparation import transform_batch
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer
from ensemble_lib.preprocessing.sampling.sample import Sample
from ensemble_lib.preprocessing.sampling.thinning import Thinning

Result = TypeVar("Result")

CLUSTERS_PER_PART = 100
MAX_PART_ROWS = 60_000


class PartRows(NamedTuple):
    """The distinct sampled points of one part."""

    values: Floats
    """The encoded values of one row at each point."""
    points: Floats
    weights: Floats
    row_counts: Floats
    """The effective row counts, for significance tests."""


@dataclass(frozen=True)
class PartReader:
    """Reads `table` by part. `sample` is the fit's sample of it, drawn under `seed`."""

    table: Table
    sample: Sample
    weight_column: str | None
    seed: int
    encoder: Encoder
    transformer: FeatureTransformer

    def map_parts(
        self,
        row_count: int,
        find_parts: Callable[[Floats], Ints],
        function: Callable[[int, PartRows], Result],
    ) -> dict[int, Result]:
        """Return `function(part, rows)` for each part that gets any of about `row_count` rows.

        `find_parts` maps points to parts, or to -1 to drop them.
        """
        # The closures are sent to executors, so they must not capture `self` with its table.
        thinning = Thinning.from_sample(self.sample, row_count, self.seed, self.weight_column)
        encoder, transformer = self.encoder, self.transformer

        def compute_keys(batch: pa.RecordBatch) -> pa.Array:
            is_kept, keys = thinning.select_rows(batch), np.full(batch.num_rows, -1, np.int32)
            if is_kept.any():
                kept = batch if is_kept.all() else batch.filter(is_kept)
                rows, _ = transform_batch(encoder, transformer, kept)
                keys[is_kept] = np.where(rows.present_share > 0, find_parts(rows.points), -1)
            return pa.array(keys, mask=keys < 0)

        def run_task(part: int, stratum: Table) -> Result:
            sample, weights = thinning.sample_kept_rows(stratum, MAX_PART_ROWS)
            values = encoder.encode_table(sample.rows).values
            points, inverse = find_distinct_rows(transformer.transform(values).points)
            first_rows = np.unique(inverse, return_index=True)[1]
            row_counts = sum_by_group(inverse, sample.weights) / sample.base_weight
            rows = PartRows(values[first_rows], points, sum_by_group(inverse, weights), row_counts)
            return function(part, rows)

        columns = thinning.columns
        return map_strata(self.table, columns, Strata(columns, compute_keys), run_task)


def count_parts(k: int) -> int:
    return -(-k // CLUSTERS_PER_PART)


def group_into_parts(centres: Floats, rng: np.random.Generator) -> Ints:
    """Return the part of each centre; a part holds about `CLUSTERS_PER_PART` adjacent ones."""
    part_centres = fit_cell_centres(centres, count_parts(len(centres)), rng)
    return np.unique(find_nearest(centres, part_centres).index[:, 0], return_inverse=True)[1]
