"""A group's key as a SQL condition, for the same dialects as the rules."""

import math
from collections.abc import Sequence

from ensemble_lib.core.quoting import quote_identifier
from ensemble_lib.model.group_keys import GroupKey, KeyType, parse_key_value
from ensemble_lib.reporting.explanation.sql_literals import format_literal


def format_group_condition(
    columns: Sequence[str], key_types: Sequence[KeyType], key: GroupKey
) -> str:
    """Return the predicate that selects the rows of the group `key`."""
    return " AND ".join(map(_format_key_test, map(quote_identifier, columns), key_types, key))


def _format_key_test(column: str, key_type: KeyType, text: str | None) -> str:
    is_float = key_type in ("float", "float32")
    if text is None:
        null_test = f"{column} IS NULL"
        return f"({null_test} OR {column} = {format_literal(math.nan)})" if is_float else null_test
    literal = format_literal(parse_key_value(text, key_type))
    if key_type in ("date", "timestamp"):
        literal = f"{key_type.upper()} {literal}"
    elif key_type == "float32":
        literal = f"CAST({literal} AS REAL)"
    return f"{column} = {literal}"
