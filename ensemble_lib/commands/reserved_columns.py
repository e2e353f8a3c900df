"""Columns that a setting such as `row_weight` or `hints` reserves, and that are never features."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import pyarrow as pa

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.preprocessing.features.candidate_columns import find_column

_FEATURE_SETTINGS = ("features", "categorical", "ordinal", "tags", "text", "feature_weight")


def find_reserved_field(name: str, flag: str, schema: pa.Schema) -> pa.Field:
    """Return the field `name`; raise InputError, which names `flag`, if there is none."""
    try:
        return schema.field(find_column(name, schema.names))
    except InputError as error:
        raise InputError(f"{error} It is named in {flag}.") from None


def require_not_feature(column: str, flag: str, content: str, columns: ColumnSettings) -> None:
    """Raise InputError if a feature setting names the `column` of `flag`, which holds `content`."""
    for setting in _FEATURE_SETTINGS:
        if any(is_same_column(name, column) for name in getattr(columns, setting)):
            raise InputError(
                f"Column {column!r} is both in {flag} and in --{setting.replace('_', '-')}; "
                f"{content} are never a feature."
            )


def inherit_reserved_column(
    setting: str,
    inherited: Mapping[str, Any],
    given: Mapping[str, Any],
    previous_column: str | None,
) -> dict[str, Any]:
    """Add the previous run's column for `setting` to a refit's `inherited` settings, if unset.

    A column that was a feature and is now reserved is no longer an inherited feature.
    """
    settings = {setting: previous_column, **inherited}
    if column := settings[setting]:
        for other in set(_FEATURE_SETTINGS).intersection(settings).difference(given):
            settings[other] = remove_column_names(settings[other], [column])
    return settings


def remove_column_names(value: Any, columns: Iterable[str]) -> Any:
    """Return a setting's list of column names, or dict by column name, without `columns`."""
    names = reduce(remove_column_name, columns, tuple(value))
    return {name: value[name] for name in names} if isinstance(value, dict) else names


def remove_column_name(names: Iterable[str], column: str) -> tuple[str, ...]:
    return tuple(name for name in names if not is_same_column(name, column))


def is_same_column(name: str, column: str) -> bool:
    return name.strip().casefold() == column.strip().casefold()
