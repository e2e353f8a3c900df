"""Declaration of settings, and parsing of their values from any interface."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from ensemble_lib.core.errors import InputError, build_unknown_name_error

_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "text",
    tuple: "a list of names",
    dict: "key=value pairs",
}


def declare_setting(
    default: Any, help: str, *, low: float | None = None, high: float | None = None
) -> Any:
    """Declare a field of a `Settings` group.

    Its annotation gives its type: int, float, bool, str, `tuple[str, ...]`, `dict[str, str]`,
    `dict[str, list[str]]`, `list[int]`, `list[list[int]]`, a `Literal` of keywords, or a union of
    one type with keywords or None. `low` and `high` are inclusive bounds.
    """
    return dataclasses.field(
        default_factory=lambda: default, metadata={"help": help, "low": low, "high": high}
    )


@dataclasses.dataclass(frozen=True)
class Declaration:
    """The name, default, type, help text and bounds of one setting."""

    name: str
    default: Any
    value_type: type | None
    """None if only `keywords` are accepted."""
    keywords: tuple[str, ...]
    help: str
    low: float | None
    high: float | None
    has_list_values: bool = False
    """True for a dict whose values are lists, and for a list of lists."""

    @property
    def accepted_values(self) -> str:
        """A description of the accepted values, for error messages and the docs."""
        options = [repr(keyword) for keyword in self.keywords]
        if self.value_type is list:
            return "lists of cluster numbers" if self.has_list_values else "cluster numbers"
        if self.has_list_values:
            return "key=a,b,c pairs"
        if self.value_type:
            bounds = "" if self.low is None else f" from {self.low:,}"
            bounds += "" if self.high is None else f" to {self.high:,}"
            options.insert(0, _TYPE_DESCRIPTIONS[self.value_type] + bounds)
        *leading, last = options
        return f"{', '.join(leading)} or {last}" if leading else last

    def parse_value(self, value: Any) -> Any:
        """Convert `value`, which may be command-line text, to the declared type.

        Raises `InputError` if it has the wrong type or is out of bounds.
        """
        if value is None and self.default is None:
            return None
        if value is None and self.value_type in (dict, list):
            return self.value_type()
        if isinstance(value, str) and value.lower() in self.keywords:
            return value.lower()
        if self.value_type is None:
            raise build_unknown_name_error(self.name, str(value), self.keywords)
        try:
            return self._convert_value(value)
        except (TypeError, ValueError):
            raise InputError(
                f"{self.name} must be {self.accepted_values}, not {value!r}."
            ) from None

    def _convert_value(self, value: Any) -> Any:
        """Convert `value` to `value_type` and check its bounds; raise TypeError or ValueError.

        Text is split at commas for a tuple or dict, and a nested mapping gets dotted keys.
        """
        if self.value_type is tuple:
            return tuple(_parse_names(value))
        if self.value_type is list:
            return self._convert_integer_lists(value)
        if self.value_type is dict:
            if isinstance(value, str):
                value = [value] if self.has_list_values else value.split(",")
            pairs = (
                _flatten_mapping(value)
                if isinstance(value, Mapping)
                else (pair.split("=", 1) for pair in value)
            )
            parse = _parse_names if self.has_list_values else str
            return {str(key): parse("" if item is None else item) for key, item in pairs}
        if self.value_type in (bool, str):
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            if not isinstance(value, self.value_type):
                raise TypeError
            return value
        number_type = Integral if self.value_type is int else Real
        if isinstance(value, bool) or not isinstance(value, (number_type, str)):
            raise TypeError
        number = (self.value_type or float)(value)
        low = -math.inf if self.low is None else self.low
        if not low <= number <= (math.inf if self.high is None else self.high):
            raise ValueError
        return number

    def _convert_integer_lists(self, value: Any) -> list[int] | list[list[int]]:
        """Convert items such as 3, "0,1" or [0, 1]; bare integers together are one list."""
        items = [value] if isinstance(value, str | Real) else list(value)
        if items and all(isinstance(item, Real) for item in items):
            items = [items]
        integer = dataclasses.replace(self, value_type=int)
        lists = [list(map(integer._convert_value, _parse_names(item))) for item in items]
        return lists if self.has_list_values else [number for each in lists for number in each]


def _parse_names(value: Any) -> list[str]:
    """Return the non-empty items of a sequence, or of text that is split at commas, as strings."""
    names = str(value).split(",") if isinstance(value, str | Real) else value
    return [str(name) for name in names if name != ""]


def _flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) pairs: TOML nests an unquoted key such as spark.driver.memory."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@dataclasses.dataclass(frozen=True)
class Settings:
    """A group of settings, validated on construction. Names are unique within a command."""

    def __post_init__(self) -> None:
        """Replace each field with its parsed value; raise `InputError` if one is invalid."""
        for declaration in get_declarations(type(self)):
            object.__setattr__(
                self, declaration.name, declaration.parse_value(getattr(self, declaration.name))
            )

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Build the group from its keys in `values`; other keys are ignored."""
        names = (declaration.name for declaration in get_declarations(cls))
        return cls(**{name: values[name] for name in names if name in values})


_get_cached_type_hints = cache(get_type_hints)


def get_declarations(group: type) -> tuple[Declaration, ...]:
    """Return the declarations of a `Settings` subclass, in field order."""
    hints = _get_cached_type_hints(group)
    declarations = []
    for field in dataclasses.fields(group):
        hint = hints[field.name]
        parts = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        keywords = tuple(
            word for part in parts if get_origin(part) is Literal for word in get_args(part)
        )
        origins = (get_origin(part) or part for part in parts)
        value_type = next(
            (value_type for value_type in origins if value_type not in (Literal, NoneType)), None
        )
        default = field.default_factory()  # type: ignore[operator]
        has_list_values = hint in (dict[str, list[str]], list[list[int]])
        details = {**field.metadata, "has_list_values": has_list_values}
        declarations.append(Declaration(field.name, default, value_type, keywords, **details))
    return tuple(declarations)
