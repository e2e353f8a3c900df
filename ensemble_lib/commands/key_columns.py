"""Key columns: they are always written to the output, and never chosen as features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.engines.rows import Rows
from ensemble_lib.io.reading.source import Source


@dataclass(frozen=True)
class _KeyedSource(Source):
    hidden_columns: frozenset[str] = frozenset()

    @property
    def rows(self) -> Rows:
        """The table's columns, without the raw text and `hidden_columns`."""
        rows = super().rows
        return rows.select({n: n for n in rows.schema.names if n not in self.hidden_columns})


def hide_key_columns(
    source: Source, key_columns: Sequence[str], given: Mapping[str, Any]
) -> Source:
    """Remove the keys from `source.rows`, except those that a column setting in `given` names."""
    settings = ColumnSettings.from_mapping(given)
    named = (
        *settings.features,
        *settings.text_columns,
        *settings.ordinal,
        *settings.feature_weight,
    )
    reserved = (*settings.group_by, *filter(None, [settings.row_weight]))
    others = (*settings.exclude, *settings.describe, *reserved)
    referenced = {name.strip().casefold() for name in (*named, *others)}
    hidden = frozenset(name for name in key_columns if name.strip().casefold() not in referenced)
    if isinstance(source, _KeyedSource):
        return replace(source, hidden_columns=hidden | source.hidden_columns)
    return _KeyedSource(**vars(source), hidden_columns=hidden)
