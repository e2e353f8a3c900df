"""Agreement between two clusterings, computed from their contingency table."""

from typing import TypeAlias

import numpy as np
from scipy import sparse
from scipy.special import entr

from ensemble_lib.core.arrays import Bools, Floats, Ints

Counts: TypeAlias = Floats | sparse.csr_array
"""A clusters × classes table."""


def _get_cells(counts: Counts) -> Floats:
    """Return at least the non-zero cells."""
    return counts.data if isinstance(counts, sparse.csr_array) else counts


def compute_ari_from_counts(counts: Counts) -> float:
    """Return the adjusted Rand index (Hubert and Arabie, 1985) of a clusters × classes table."""

    def count_pairs(sizes: Floats) -> float:
        return float((sizes * (sizes - 1)).sum() / 2)

    joint_pairs = count_pairs(_get_cells(counts))
    cluster_pairs = count_pairs(counts.sum(axis=1))
    class_pairs = count_pairs(counts.sum(axis=0))
    if joint_pairs == cluster_pairs == class_pairs:
        return 1.0
    expected = cluster_pairs * class_pairs / count_pairs(np.array([counts.sum()]))
    return (joint_pairs - expected) / ((cluster_pairs + class_pairs) / 2 - expected)


def compute_ari(first: Ints, second: Ints) -> float:
    """Return the adjusted Rand index of two labellings of the same rows, both numbered from 0."""
    shape = int(first.max()) + 1, int(second.max()) + 1
    cells = np.bincount(first.astype(np.intp) * shape[1] + second, minlength=shape[0] * shape[1])
    return compute_ari_from_counts(cells.reshape(shape).astype(float))


def compute_nmi_from_counts(counts: Counts) -> float:
    """Return the mutual information divided by the arithmetic mean of the two entropies."""
    joint = counts / counts.sum()
    entropy_sum = entr(joint.sum(axis=0)).sum() + entr(joint.sum(axis=1)).sum()
    return (
        float(np.clip(2 - 2 * entr(_get_cells(joint)).sum() / entropy_sum, 0, 1))
        if entropy_sum > 1e-14
        else 1.0
    )


def find_optimal_matching(counts: Floats) -> Bools:
    """Return a mask of the cells in the one-to-one row-column matching with the largest sum."""
    from scipy.optimize import linear_sum_assignment  # slow to import; a default fit avoids it

    matched = np.zeros(counts.shape, bool)
    matched[linear_sum_assignment(counts, maximize=True)] = True
    return matched


def find_sparse_matching(counts: sparse.csr_array) -> tuple[Ints, Ints]:
    """Return the rows and columns of `find_optimal_matching` for a sparse table."""
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    # A spare column for each row lets it stay unmatched; the offset keeps that edge non-zero.
    shifted = counts.copy()
    shifted.data += 1
    padded = sparse.csr_array(sparse.hstack([shifted, sparse.identity(counts.shape[0])]))
    padded.indices, padded.indptr = padded.indices.astype(np.int32), padded.indptr.astype(np.int32)
    rows, columns = min_weight_full_bipartite_matching(padded, maximize=True)
    return rows[columns < counts.shape[1]], columns[columns < counts.shape[1]]
