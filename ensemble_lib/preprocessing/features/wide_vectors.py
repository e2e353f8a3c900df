"""Dimensionality reduction of wide vectors, such as word counts, without making them dense."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.arrow_values import CsrVectors
from ensemble_lib.core.serialization import stored
from ensemble_lib.preprocessing.sampling.hashing import mix_bits

MAX_LOADINGS = 1 << 21
"""Bounds entries × components in a model; the entries with the least energy are dropped."""
SKETCH_WIDTH = 384
_SKETCH_COPIES = 2
_UNIT_TOLERANCE = 0.01


@stored("components", normalise="unit")
@dataclass(frozen=True)
class Components:
    """The leading singular vectors of the fit's sample, as in latent semantic analysis.

    Unlike a random sketch, which preserves noise and adds its own, they keep the shared structure.
    """

    entries: Ints
    """The indices of the vector entries that are used, in ascending order."""
    loadings: Floats
    """entries × components."""
    normalise: bool
    """True if the inputs had unit norm; it is restored, or short texts would gather at the origin.
    """

    @property
    def width(self) -> int:
        """The number of components."""
        return self.loadings.shape[1]

    def project_into(self, vectors: CsrVectors, size: int, out: Floats) -> None:
        """Write the projection of `vectors`, each of length `size`, into `out`, rows × components.

        The sparse product sums each row separately in entry order, so batching has no effect.
        """
        finite = np.isfinite(vectors.values)
        reduced = _build_sparse_matrix(vectors, finite, self.entries) @ self.loadings.astype(
            np.float64
        )
        if self.normalise:
            norms = np.sqrt(np.square(reduced, order="C").sum(axis=1, keepdims=True))
            reduced /= np.where(norms > 0, norms, 1)
        out[:] = reduced
        _propagate_missing_values(vectors, finite, size, out)


def fit_components(vectors: CsrVectors, weights: Floats, width: int) -> Components:
    """Fit at most `width` components by truncated SVD, in memory linear in the stored entries."""
    from sklearn.utils.extmath import randomized_svd

    finite = np.isfinite(vectors.values)
    entries = np.unique(vectors.compute_entry_coordinates()[1][finite & (vectors.values != 0)])
    if not len(entries):
        return Components(np.zeros(1, int), np.ones((1, 1), np.float32), False)
    matrix = _build_sparse_matrix(vectors, finite, entries)
    rows = np.repeat(np.arange(len(weights)), np.diff(matrix.indptr))
    # Rows are normalised, so that no row with a large norm dominates a component.
    matrix.data *= np.sqrt(weights / weights.sum())[rows] / _compute_norms(vectors)[rows]
    energies = sum_by_group(matrix.indices, matrix.data**2, len(entries))
    kept = np.sort(np.argsort(-energies, kind="stable")[: MAX_LOADINGS // width])
    matrix = matrix[:, kept]
    if matrix.nnz > np.prod(matrix.shape) / 4:
        matrix = matrix.astype(np.float32).toarray()
    axes = randomized_svd(matrix, min(width, *matrix.shape), n_iter=7, random_state=0)[2]
    return Components(
        entries[kept], np.ascontiguousarray(axes.T, np.float32), have_unit_length(vectors)
    )


def have_unit_length(vectors: CsrVectors) -> bool:
    """Return whether nearly all non-zero vectors have unit norm, as TF-IDF and most embeddings."""
    norms = _compute_norms(vectors)
    return bool((np.abs(norms - 1) < _UNIT_TOLERANCE).sum() > 0.9 * np.count_nonzero(norms))


def _compute_norms(vectors: CsrVectors) -> Floats:
    """Return the Euclidean norm of each vector's finite entries."""
    values = np.where(np.isfinite(vectors.values), vectors.values, 0).astype(np.float64)
    return np.sqrt(
        sum_by_group(vectors.compute_entry_coordinates()[0], values**2, len(vectors.sizes))
    )


def _build_sparse_matrix(vectors: CsrVectors, finite: Bools, entries: Ints) -> Any:
    """Return a CSR matrix, rows × `entries`, without zeros: dense and sparse input agree."""
    from scipy.sparse import csr_array

    indices = vectors.compute_entry_coordinates()[1]
    columns = np.minimum(np.searchsorted(entries, indices), len(entries) - 1)
    kept = finite & (vectors.values != 0) & (entries[columns] == indices)
    offsets = np.append(0, np.cumsum(kept))[vectors.offsets]
    values = vectors.values[kept].astype(np.float64)
    return csr_array((values, columns[kept], offsets), shape=(len(vectors.sizes), len(entries)))


def write_count_sketch(vectors: CsrVectors, size: int, out: Floats) -> None:
    """Write the count sketch into `out`: add each entry, with a sign, to hashed columns."""
    rows, indices = vectors.compute_entry_coordinates()
    finite = np.isfinite(vectors.values)
    values = np.where(finite, vectors.values, 0).astype(np.float64) / np.sqrt(_SKETCH_COPIES)
    hashes = mix_bits(indices.astype(np.uint64) + np.uint64(1))
    copy_width = SKETCH_WIDTH // _SKETCH_COPIES
    for start in range(0, SKETCH_WIDTH, copy_width):
        cells = rows * copy_width + ((hashes >> 1) % copy_width).astype(np.intp)
        sums = np.bincount(cells, np.where(hashes & 1, values, -values), len(out) * copy_width)
        out[:, start : start + copy_width] = sums.reshape(-1, copy_width)
        hashes >>= 64 // _SKETCH_COPIES
    _propagate_missing_values(vectors, finite, size, out, slice(None))


def _propagate_missing_values(
    vectors: CsrVectors, finite: Bools, size: int, out: Floats, order: slice = slice(None, None, -1)
) -> None:
    """Set the same share of each row of `out` to NaN as is missing in its vector.

    By default `order` selects the last columns. A row with any present entry keeps at least one
    column.
    """
    if finite.all():
        return
    width = out.shape[1]
    missing_share = (
        np.bincount(vectors.compute_entry_coordinates()[0][~finite], minlength=len(out)) / size
    )
    missing_counts = np.minimum(missing_share * width, width - (missing_share < 1))
    out[np.arange(width)[order] < missing_counts[:, None]] = np.nan
