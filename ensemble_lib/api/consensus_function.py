"""`consensus`: the consensus of a label matrix, computed in this process."""

import warnings
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from joblib import cpu_count

from ensemble_lib.commands.consensus import fit_consensus
from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.label_settings import ConsensusSettings, MemberSettings
from ensemble_lib.core.tables import MemoryTable
from ensemble_lib.core.tasks import ThreadRunner
from ensemble_lib.io.label_matrix import convert_label_matrix
from ensemble_lib.io.model_files import deserialize_model, serialize_model
from ensemble_lib.model.label_model import LabelModel

HEAD_ROWS = 5_000
"""The leading rows that `build_codebook` gets as its `head`."""


@dataclass(frozen=True, eq=False)
class ConsensusResult:
    """One entry for each row. A row with no label has the cluster -1 and belief 0."""

    labels: Ints
    belief: Floats
    """The share of the members that label the row and agree with its cluster."""
    core: Bools
    n_clusters: int
    facts: dict[str, Any] = field(repr=False)
    """As in run.json: the members, and how k was chosen."""
    _rows: MemoryTable = field(repr=False)
    _model: LabelModel = field(repr=False)

    @cached_property
    def fringe(self) -> list[list[int]]:
        """For each row that is not core, the clusters whose fringe contains it, likeliest first.

        It is computed on first use, as it costs more than all other attributes together.
        """
        return _assign_rows(self._rows, self._model, with_fringe=True)["fringe"].to_pylist()

    def __getstate__(self) -> dict[str, Any]:
        """The model is pickled in its stored format, which later versions can load too."""
        return vars(self) | {"_rows": self._rows.rows, "_model": serialize_model(self._model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rows = MemoryTable(state["_rows"], ThreadRunner(cpu_count()))
        vars(self).update(
            state, _rows=rows, _model=deserialize_model(state["_model"], "the pickle")
        )


def consensus(
    label_matrix: Any,
    n_clusters: int | str | None = ConsensusSettings().k,
    method: str | None = ConsensusSettings().consensus,
    random_state: int | None = ConsensusSettings().seed,
    **settings: Any,
) -> ConsensusResult:
    """Merge the clusterings in the columns of a rows × members array, data frame or Arrow table.

    Labels are numbers or text; None, NaN, blank text and negative numbers abstain. `method` is a
    name from the catalogue, and `settings` may hold `min_k`, `max_k`, `core_belief`,
    `fringe_floor`, `min_cluster_size`, `members` and `exclude`. Time is linear in the rows. Bad
    input raises `InputError`; the fit's warnings are emitted as Python warnings.
    """
    members = MemberSettings(*(settings.pop(name, ()) for name in ("members", "exclude")))
    given: dict[str, Any] = {"k": n_clusters, "consensus": method, "seed": random_state}
    given = {name: value for name, value in given.items() if value is not None}
    consensus_settings = ConsensusSettings(**given, **settings)
    runner, progress = ThreadRunner(cpu_count()), Progress()
    table = MemoryTable(convert_label_matrix(label_matrix, runner), runner)
    if not table.rows.num_rows:
        raise InputError("The label matrix is empty; it needs a row for each item.")
    head = table.rows.slice(0, HEAD_ROWS)
    model, record = fit_consensus(table, consensus_settings, members, progress, head=head)
    for warning in progress.warnings:
        warnings.warn(warning, stacklevel=2)
    assigned = _assign_rows(table, model, with_fringe=False)
    labels = np.array(assigned["cluster"].fill_null(-1))
    belief, core = np.array(assigned["belief"]), np.array(assigned["core"])
    return ConsensusResult(labels, belief, core, int(labels.max()) + 1, record, table, model)


def _assign_rows(table: MemoryTable, model: LabelModel, *, with_fringe: bool) -> pa.Table:
    """Return `model.assign` for all rows of `table`, in their order."""
    assign = partial(LabelModel.assign, with_fringe=with_fringe)
    batches = table.to_batches(model.encoder.columns)
    return pa.Table.from_batches(table.runner.map(assign, batches, model))
