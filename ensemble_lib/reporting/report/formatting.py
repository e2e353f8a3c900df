"""Formatting of numbers, names and lists for the report and the terminal summary."""

import math
from collections.abc import Callable, Sequence

from ensemble_lib.core.quoting import format_truncated_list


def format_count(number: float, noun: str = "") -> str:
    """Return "1,234", or with a `noun` "1 row" and "1,234 rows"."""
    if not noun:
        return f"{number:,.0f}"
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def format_weight(weight: float) -> str:
    """Format a sum of row weights: as a count from 100, and else to three significant digits."""
    return format_count(weight) if 100 <= weight < 1e15 else f"{weight:.3g}"


def format_percent(share: float) -> str:
    """Format `share` as a percentage that is never rounded to 0% or 100%."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"


def format_number(value: float, spread: float) -> str:
    """Format `value` to about a hundredth of its column's `spread`, or of itself if that is 0."""
    scale = spread or abs(value) or 1
    digits = 2 - math.floor(math.log10(scale)) if math.isfinite(scale) else 0
    if digits > 6 or abs(value) >= 1e12:
        return f"{value:.4g}"
    text = f"{round(value, digits) + 0.0:,.{max(digits, 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def truncate_middle(value: object, max_length: int = 60) -> str:
    """Replace the middle of a long `value` with an ellipsis, as long names differ at their ends."""
    text, half = str(value), max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}…{text[1 - half :]}"


def format_list(
    items: Sequence[object],
    max_items: int = 30,
    format_item: Callable[[object], str] = truncate_middle,
) -> str:
    """Join the first `max_items` items, and append the count of the rest."""
    return format_truncated_list(list(items), max_items, format_item)
