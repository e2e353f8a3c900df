"""Validation of recipe values, which may come from a TOML file."""

from collections.abc import Iterable, Mapping
from typing import Any

from ensemble_lib.core.errors import InputError, build_unknown_name_error
from ensemble_lib.core.settings.declaration import Declaration


def parse_number(name: str, value: Any, value_type: type, low: float, high: float) -> Any:
    """Return `value` as a `value_type` within [low, high], or raise `InputError` about `name`."""
    return Declaration(name, low, value_type, (), "", low, high).parse_value(value)


def parse_number_or_range(name: str, value: Any, value_type: type, low: float, high: float) -> Any:
    """Parse a number, or an ascending pair of numbers, as `parse_number` does.

    Raises `InputError` for any other sequence.
    """
    if not isinstance(value, list | tuple):
        return parse_number(name, value, value_type, low, high)
    bounds = tuple(parse_number(name, bound, value_type, low, high) for bound in value)
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise InputError(f"A range of {name} is [lowest, highest], not {list(value)}.")
    return bounds


def validate_choice(
    kind: str, value: Any, known: Iterable[str], allow_callable: bool = False
) -> None:
    """Raise `InputError` unless `value` is in `known` or, with `allow_callable`, a callable."""
    if not (allow_callable and callable(value)) and not (isinstance(value, str) and value in known):
        raise build_unknown_name_error(kind, str(value), known)


def validate_mapping(kind: str, value: Any, known: Iterable[str] | None = None) -> dict[str, Any]:
    """Return `value` as a new dict; raise `InputError` if it is no mapping or has unknown keys."""
    if not isinstance(value, Mapping):
        raise InputError(f"The {kind} must be a table of keys and values, not {value!r}.")
    if known is not None:
        for key in value:
            validate_choice(f"{kind} key", key, known)
    return dict(value)
