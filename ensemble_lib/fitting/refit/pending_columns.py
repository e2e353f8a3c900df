"""Columns that a previous fit left out only because they were empty or constant at the time."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.tables import Table
from ensemble_lib.fitting.refit.restart import is_undersampled
from ensemble_lib.model.feature_model import Model
from ensemble_lib.preprocessing.features.candidate_columns import extract_field, select_columns
from ensemble_lib.preprocessing.features.encoding import Encoder
from ensemble_lib.preprocessing.features.type_inference import SampledColumn, infer_column_type
from ensemble_lib.preprocessing.sampling.sample import draw_sample

EMPTY, CONSTANT = "empty", "constant"
MIN_PRESENT_SHARE = 0.1
"""An empty column with fewer values than this is no reason to fit afresh."""
PROBE_ROWS = 5_000


class PendingColumns(NamedTuple):
    usable: list[str]
    """Those that should now become features."""
    left_out: dict[str, str]
    """The reason for each of the others."""


def probe_pending_columns(
    table: Table,
    schema: pa.Schema,
    previous: Model,
    previous_left_out: Mapping[str, str],
    columns: ColumnSettings,
    has_given_features: bool,
    afresh: bool,
) -> PendingColumns:
    """Examine the pending columns again, in one pass over them alone; without any, in none.

    `columns` are the refit's settings for `schema`, the table's without its weights. A column that
    was constant returns only if the fit is `afresh` or the previous one had few rows, as one
    deviating row must not restart the fit.
    """
    selection = select_columns(schema, columns)
    left_out = {
        name: reason
        for name, reason in previous_left_out.items()
        if reason in (EMPTY, CONSTANT)
        and (
            name in selection.candidates
            or (selection.left_out.get(name) == "not named" and not has_given_features)
        )
    }
    may_be_undersampled = afresh or is_undersampled(previous, np.inf)
    names = [name for name, reason in left_out.items() if reason == EMPTY or may_be_undersampled]
    candidates = {name: selection.candidates[name] for name in names if name in selection.named}
    if fields := [schema.field(name) for name in names if name not in candidates]:
        with suppress(InputError):  # none has a usable name and type
            candidates |= select_columns(pa.schema(fields), ColumnSettings()).candidates
    if not candidates:
        return PendingColumns([], left_out)

    sampled = list(dict.fromkeys(source.column for source in candidates.values()))
    sample = draw_sample(table, sampled, PROBE_ROWS, seed=0)
    usable = []
    for name, source in candidates.items():
        is_named = name in selection.named
        cells = extract_field(sample.rows[source.column], source.column, source.path)
        column = SampledColumn(name, cells, sample.weights, columns.missing, is_named, is_named)
        coder, reason, *_ = infer_column_type(column, selection, columns.text_model)
        if coder is None or (reason and not is_named):
            left_out[name] = reason or EMPTY
            continue
        if left_out[name] == CONSTANT:
            is_usable = is_undersampled(previous, sample.n_rows)
        else:
            values = Encoder([coder]).encode(pa.table({name: cells})).values
            is_present = ~np.isnan(values).all(axis=1)
            is_usable = float(np.average(is_present, weights=sample.weights)) >= MIN_PRESENT_SHARE
        if is_usable or afresh:
            usable.append(name)
            del left_out[name]
    return PendingColumns(usable, left_out)
