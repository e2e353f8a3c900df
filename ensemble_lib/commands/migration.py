"""Migration: the counts of entities by their previous and their current cluster."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Floats, Ints, sum_by_group
from ensemble_lib.core.json_types import Record

PREVIOUS_CLUSTER = "previous_cluster"
JOINED_COLUMN = "__previous_cluster"
"""The join's column: null for a new entity, and -1 for one that had no cluster."""
_ARRIVED, _UNASSIGNED = -2, -1


@dataclass(frozen=True)
class MigrationCounts:
    """Mergeable counts of the (previous, current) pairs that occur."""

    pairs: Ints
    """Ascending; each holds the previous cluster + 2 above 32 bits of the current one + 2."""
    row_counts: Floats
    weights: Floats

    @classmethod
    def from_columns(cls, previous: pa.Array, current: pa.Array, weights: Floats | None) -> Self:
        """Count the rows of a `JOINED_COLUMN` and a `cluster` column."""
        sources = previous.fill_null(_ARRIVED).to_numpy().astype(np.int64) - _ARRIVED
        targets = current.fill_null(_UNASSIGNED).to_numpy() - _ARRIVED
        ones = np.ones(len(sources))
        return cls._sum_by_pair(sources << 32 | targets, ones, ones if weights is None else weights)

    @classmethod
    def _sum_by_pair(cls, pairs: Ints, row_counts: Floats, weights: Floats) -> Self:
        encoded = pa.array(pairs).dictionary_encode()  # hashing is faster than sorting all rows
        distinct, codes = encoded.dictionary.to_numpy(), encoded.indices.to_numpy()
        order = np.argsort(distinct)
        sums = (sum_by_group(codes, values)[order] for values in (row_counts, weights))
        return cls(distinct[order], *sums)

    def merge(self, other: Self) -> Self:
        return self._sum_by_pair(
            np.append(self.pairs, other.pairs),
            np.append(self.row_counts, other.row_counts),
            np.append(self.weights, other.weights),
        )

    def to_record(self, id_column: str, previous_name: str, previous_record: Record) -> Record:
        """Return the `migration` of run.json; null stands for the rows without a cluster."""
        sources, targets = (self.pairs >> 32) + _ARRIVED, (self.pairs & 0xFFFFFFFF) + _ARRIVED
        is_matched = sources != _ARRIVED
        matched_weight = float(self.weights @ is_matched)
        moved_weight = float(self.weights @ (is_matched & (sources != targets)))
        departures = {entry["cluster"]: entry["rows"] for entry in previous_record["clusters"]}
        departures[None] = previous_record["rows"]["unassigned"]
        counts, arrivals = [], {}
        for source, target, rows in zip(sources, targets, map(int, self.row_counts), strict=True):
            if source == _ARRIVED:
                arrivals[_to_number(target)] = rows
            else:
                counts.append({"from": _to_number(source), "to": _to_number(target), "rows": rows})
                departures[_to_number(source)] = departures.get(_to_number(source), rows) - rows
        return {
            "id_column": id_column,
            "previous": previous_name,
            "matched": sum(entry["rows"] for entry in counts),
            "arrived": sum(arrivals.values()),
            "departed": sum(departures.values()),
            "moved": sum(entry["rows"] for entry in counts if entry["from"] != entry["to"]),
            "moved_share": round(moved_weight / matched_weight, 6) if matched_weight else None,
            "counts": counts,
            "arrivals": [{"to": number, "rows": rows} for number, rows in arrivals.items()],
            "departures": [{"from": n, "rows": rows} for n, rows in departures.items() if rows],
        }


def _to_number(cluster: np.integer) -> int | None:
    return None if cluster == _UNASSIGNED else int(cluster)
