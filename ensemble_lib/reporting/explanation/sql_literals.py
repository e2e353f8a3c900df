"""Literals and null tests that Spark, DuckDB and PostgreSQL read alike."""

import re
from typing import Any

_UNSAFE_CHARACTER = re.compile(r"""(['"`\\\x00-\x1f\x7f]|\$(?=\{))""")


def format_literal(value: Any) -> str:
    """Return `value` as a SQL literal.

    Special characters are written with chr(), as dialects escape differently and Spark
    substitutes ${…}.
    """
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        parts = enumerate(_UNSAFE_CHARACTER.split(value))
        pieces = [f"chr({ord(part)})" if i % 2 else f"'{part}'" for i, part in parts if part]
        if len(pieces) > 1:
            return f"({' || '.join(pieces)})"
        return pieces[0] if pieces else "''"
    if isinstance(value, float):
        # Without the cast, Spark with ANSI mode off compares a whole IN list as text.
        special = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(repr(value))
        return f"CAST('{special}' AS REAL)" if special else repr(value).removesuffix(".0")
    return f"DATE '{value}'" if hasattr(value, "isoformat") else str(value)


def add_null_test(expression: str, comparison: str | None, allows_missing: bool) -> str:
    """Extend `comparison` to null if `allows_missing`; without one, test for null alone."""
    if comparison is None:
        return f"{expression} IS {'' if allows_missing else 'NOT '}NULL"
    return f"({comparison} OR {expression} IS NULL)" if allows_missing else comparison
