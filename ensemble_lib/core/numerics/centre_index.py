"""An inverted index for nearest-neighbour search among many centres.

The space is cut into cells, and each centre is listed in its `REPLICA_COUNT` nearest cells. A
search in one cell thus takes about 2·√(`REPLICA_COUNT` · centres) distances.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints, iter_group_indices
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.numerics.kmeans import run_lloyd
from ensemble_lib.core.numerics.neighbours import (
    Neighbours,
    build_query_matrix,
    find_nearest,
    find_nearest_by_query_matrix,
    iter_row_minima,
)
from ensemble_lib.core.numerics.quantization import quantize_values

REPLICA_COUNT = 8
MAX_UNINDEXED_CENTRES = 512
"""Up to this count, one cell lists all centres."""
CELL_ITERATIONS = 3
MAX_PROBES_PER_BLOCK = 1 << 18


def fit_cell_centres(points: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Return at most `count` quantised centres whose cells hold similar numbers of `points`.

    The seeds are uniform, as k-means++ would leave a dense region in one large cell.
    """
    seeds = points[rng.choice(len(points), min(count, len(points)), replace=False)]
    labels = find_nearest(points, seeds).index[:, 0]
    return run_lloyd(points, np.ones(len(points)), labels, CELL_ITERATIONS, quantize_values)[0]


@dataclass(frozen=True)
class CentreIndex:
    """Finds near centres. On quantised coordinates a point's result depends on it alone."""

    centres: Floats
    cell_centres: Floats
    cell_starts: Ints
    cell_members: Ints
    """Cell c lists the centres `cell_members[cell_starts[c] : cell_starts[c + 1]]`."""

    @classmethod
    def from_centres(cls, centres: Floats, rng: np.random.Generator) -> Self:
        is_indexed = len(centres) > MAX_UNINDEXED_CENTRES
        cell_count = math.isqrt(REPLICA_COUNT * len(centres)) if is_indexed else 1
        cell_centres = fit_cell_centres(centres, cell_count, rng)
        cells = find_nearest(centres, cell_centres, REPLICA_COUNT).index
        members = np.argsort(cells.ravel(), kind="stable") // cells.shape[1]
        sizes = np.bincount(cells.ravel(), minlength=len(cell_centres))
        return cls(centres, cell_centres, np.r_[0, sizes.cumsum()], members.astype(np.int32))

    @property
    def exhaustive_probe_count(self) -> int:
        """The probe count from which a comparison with all centres is no slower, and is used."""
        return max(len(self.cell_centres) // (2 * REPLICA_COUNT), 1)

    def search(self, points: Floats, count: int, probe_count: int = 1) -> Neighbours:
        """Return each point's `count` nearest centres among those of its `probe_count` cells.

        If these list fewer centres, the last squared distances are infinite.
        """
        count = min(count, len(self.centres))
        if probe_count >= self.exhaustive_probe_count:
            return find_nearest(points, self.centres, count)
        found = Neighbours(np.empty((len(points), count), np.intp), np.empty((len(points), count)))
        for rows in split_row_blocks(len(points), probe_count, MAX_PROBES_PER_BLOCK):
            cells = find_nearest(points[rows], self.cell_centres, probe_count).index
            candidates = self._search_cells(np.ascontiguousarray(points[rows]), cells, count)
            found.index[rows], found.squared[rows] = _select_distinct_nearest(candidates, count)
        return found

    def _search_cells(self, points: Floats, cells: Ints, count: int) -> Neighbours:
        """Return the `count` nearest centres in each of a point's `cells`, side by side."""
        index, squared = (
            np.zeros((cells.size, count), np.intp),
            np.full((cells.size, count), np.inf),
        )
        for cell, probes in iter_group_indices(cells.ravel(), len(self.cell_centres)):
            members = self.cell_members[self.cell_starts[cell] : self.cell_starts[cell + 1]]
            nearest = find_nearest_by_query_matrix(
                points[probes // cells.shape[1]], self._query_rows[members].T, count
            )
            index[probes, : len(members)] = members[nearest.index]
            squared[probes, : len(members)] = nearest.squared
        return Neighbours(index.reshape(len(points), -1), squared.reshape(len(points), -1))

    @cached_property
    def _query_rows(self) -> Floats:
        """The transposed `build_query_matrix`, from which a cell's rows are gathered quickly."""
        return np.ascontiguousarray(build_query_matrix(self.centres).T)


def _select_distinct_nearest(candidates: Neighbours, count: int) -> Neighbours:
    """Return the `count` nearest `candidates` of each point, without repeated centres."""
    if candidates.index.shape[1] == count:
        return candidates
    rows, indices, distances = np.arange(len(candidates.index)), [], []
    for columns, squared in islice(iter_row_minima(candidates.squared), count):
        indices.append(candidates.index[rows, columns])
        distances.append(squared)
        candidates.squared[candidates.index == indices[-1][:, None]] = np.inf
    return Neighbours(np.column_stack(indices), np.column_stack(distances))
