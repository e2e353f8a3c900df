"""The fitted consensus: tables by base cluster that assign any row from its members' labels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.serialization import stored
from ensemble_lib.core.tables import concatenate_batches
from ensemble_lib.model.assignment.row_assignments import (
    Assignments,
    assign_by_support,
    assign_unambiguous,
)
from ensemble_lib.model.codebook import UNSEEN, Codebook
from ensemble_lib.model.feature_model import ASSIGNMENT_SCHEMA, Baseline, Model
from ensemble_lib.model.grouped_model import GroupedModel
from ensemble_lib.model.vote_matrix import VoteMatrix

MAX_BLOCK_CELLS = 1 << 18


@stored(
    "label-model",
    inherited_numbers="inherited",
    intercepts="start",
    override_clusters="excepted",
    override_hashes="exceptions",
    scores="points",
    vote_matrix="ballots",
)
@dataclass(frozen=True)
class LabelModel:
    """Scores choose a row's cluster; its belief is the share of its members that agree."""

    encoder: Codebook
    scores: Floats
    """base clusters × k. A row's cluster has the highest sum of scores plus `intercepts`."""
    intercepts: Floats
    vote_matrix: VoteMatrix
    override_hashes: Ints
    """Sorted hashes of the label rows whose consensus cluster differs from that by the scores."""
    override_clusters: Ints
    ranks: Ints
    """Each cluster's index by falling size."""
    core_belief: float
    fringe_floor: float
    baseline: Baseline
    member_weights: Floats | None = None
    """Each member's vote weight, if not 1: duplicate members share one vote."""
    quorum: float = 0
    """The minimum denominator of belief, for rows on which few members vote."""
    inherited_numbers: Ints | None = None
    """The public numbers by falling size, if a refit has fixed them."""

    @property
    def k(self) -> int:
        return len(self.ranks)

    @property
    def numbers(self) -> Ints:
        """The public number of each cluster, by falling size."""
        return np.arange(self.k) if self.inherited_numbers is None else self.inherited_numbers

    def with_numbers(self, numbers: Ints) -> "LabelModel":
        """Return a copy with these public cluster numbers."""
        return replace(self, inherited_numbers=numbers)

    @property
    def levels(self) -> tuple[()]:
        """Always empty: a consensus of labels has no levels."""
        return ()

    def assign(self, batch: pa.RecordBatch, *, with_fringe: bool = True) -> pa.RecordBatch:
        """Return the columns of `ASSIGNMENT_SCHEMA` for a batch of the members' columns.

        The columns must be in the encoder's order. Without `with_fringe` a fringe lists only the
        row's own cluster, which is faster.
        """
        codes = self.encoder.encode(batch)
        overrides = np.full(batch.num_rows, -1)
        if len(self.override_hashes):
            hashes = self.encoder.hash_rows(batch, 0)
            positions = np.searchsorted(self.override_hashes[:-1], hashes)
            overrides = np.where(
                self.override_hashes[positions] == hashes, self.override_clusters[positions], -1
            )
        blocks = split_row_blocks(batch.num_rows, max(self.k, len(codes)), MAX_BLOCK_CELLS)
        assignments = [
            self._assign_block(codes[:, rows], overrides[rows], with_fringe).to_arrow()
            for rows in blocks
        ]
        all_false = np.zeros(batch.num_rows, bool)
        flags = all_false, codes.min(0) < 0, (codes == UNSEEN).any(0), all_false
        columns = concatenate_batches(assignments).columns
        return pa.record_batch([*columns, *map(pa.array, flags)], ASSIGNMENT_SCHEMA)

    def _assign_block(self, codes: Ints, overrides: Ints, with_fringe: bool) -> Assignments:
        """Assign rows from their `codes`, members × rows; `overrides` holds a cluster or -1."""
        from scipy import sparse  # opening a model of features must not load it

        (n_members, n_rows), k = codes.shape, self.k
        columns = np.add(codes.T, 2, dtype=np.int32, order="C").ravel()
        starts = np.arange(0, len(columns) + 1, n_members, dtype=np.int32)
        shape = (n_rows, len(self._score_table))
        sums = sparse.csr_array((np.ones(len(columns), np.float32), columns, starts), shape)
        sums = sums @ self._score_table
        cluster = np.where(overrides < 0, (sums[:, :k] + self.intercepts).argmax(axis=1), overrides)
        voters = np.maximum(sums[:, -1], self.quorum) * (sums[:, -1] > 0)
        coarse = zip(
            codes[self._is_coarse_member], self._vote_weights[self._is_coarse_member], strict=True
        )
        support = self.vote_matrix.compute_support(sums[:, k:-1], voters, coarse, cluster)
        if with_fringe:
            assignments = assign_by_support(support, self.core_belief, self.fringe_floor)
        else:
            belief = support[np.arange(n_rows), cluster].astype(np.float64)
            assignments = assign_unambiguous(cluster, belief, self.core_belief)
        return assignments.map_clusters(self.numbers[self.ranks])

    @cached_property
    def _score_table(self) -> Floats:
        """Scores, votes and weight of each base cluster, after zero rows for the negative codes."""
        weights = np.repeat(self._vote_weights, np.diff(self.encoder.offsets))
        weighted_votes = self.vote_matrix.one_hot_votes * weights[:, None]
        table = np.column_stack([self.scores, weighted_votes, weights])
        return np.pad(table, [(2, 0), (0, 0)]).astype(np.float32)

    @cached_property
    def _vote_weights(self) -> Floats:
        """Each member's vote weight: `member_weights`, or ones if that is None."""
        weights = self.member_weights
        return np.ones(len(self.encoder.columns), np.float32) if weights is None else weights

    @cached_property
    def _is_coarse_member(self) -> Bools:
        """For each member, whether one of its base clusters contains several clusters."""
        return np.logical_or.reduceat(
            self.vote_matrix.contains.any(axis=1), self.encoder.offsets[:-1]
        )


AnyModel = Model | GroupedModel | LabelModel
