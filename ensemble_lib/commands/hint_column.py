"""The `hints` column: finding it, reading it, and inheriting it from a previous run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ensemble_lib.commands.reserved_columns import (
    find_reserved_field,
    is_same_column,
    require_not_feature,
)
from ensemble_lib.core.arrow_values import factorise_column, get_content_kind
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.preprocessing.features.number_parsing import (
    MISSING,
    cast_to_text,
    match_cells,
    nullify_missing_markers,
)
from ensemble_lib.preprocessing.sampling.hint_sample import BatchHints

LEFT_OUT_REASON = "the hints"
_UNLABELLED = rf"{MISSING}|-1(?:\.0*)?"
"""-1 marks an unlabelled row in scikit-learn."""


@dataclass(frozen=True)
class HintColumn:
    name: str
    missing: tuple[str, ...] = ()
    """Further markers of a row without a hint."""

    def read_labels(self, batch: pa.RecordBatch) -> BatchHints:
        """Return the hints in `batch`, with their labels as text."""
        cells, indices = factorise_column(batch[self.name])
        text = nullify_missing_markers(cast_to_text(cells), self.missing)
        is_marker = match_cells(text, _UNLABELLED)
        hinted = np.flatnonzero(~is_marker[indices])
        is_used = np.bincount(indices, minlength=len(text)) > 0
        markers = frozenset(text.filter(is_marker & is_used).fill_null("").to_pylist())
        return BatchHints(hinted, text.take(indices[hinted]), markers)


def resolve_hint_column(columns: ColumnSettings, schema: pa.Schema) -> HintColumn | None:
    """Return the column `columns.hints`, or None without one; raise if it cannot hold labels."""
    if not columns.hints:
        return None
    field = find_reserved_field(columns.hints, "--hints", schema)
    if get_content_kind(field.type) not in ("number", "text", "empty"):
        raise InputError(
            f"Column {field.name!r} is of type {field.type}; --hints needs text or numbers."
        )
    if is_same_column(columns.row_weight or "", field.name):
        raise InputError(f"Column {field.name!r} is both in --hints and in --row-weight.")
    require_not_feature(field.name, "--hints", "hints", columns)
    return HintColumn(field.name, columns.missing)


def drop_absent_hint_column(
    settings: Mapping[str, Any], given: Mapping[str, Any], schema: pa.Schema, progress: Progress
) -> dict[str, Any]:
    """Return a refit's `settings` without an inherited `hints` column that `schema` lacks."""
    column = settings.get("hints")
    if not column or "hints" in given or any(is_same_column(n, column) for n in schema.names):
        return dict(settings)
    progress.warn(
        f"The previous run's hints, {column!r}, are not in this table. Its clusters keep their "
        "names, but a fresh fit cannot follow the hints until the column is back."
    )
    return {**settings, "hints": None}
