"""Serialisation of models as JSON and plain arrays, so that loading one never runs code."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T", bound=type)
_CLASSES: dict[str, type] = {}
_STORED_NAMES: dict[str, dict[str, str]] = {}


def stored(name: str, **stored_names: str) -> Callable[[T], T]:
    """Register a dataclass as part of a saved model, under the stored kind `name`.

    Fields hold JSON scalars, numeric arrays, tuples, lists, dicts and other stored dataclasses.
    `stored_names` maps a field to its stored key where the two differ: keys never follow
    renames. A new field needs an entry in `model.migrations`.
    """

    def register_class(cls: T) -> T:
        _CLASSES[name], _STORED_NAMES[name] = cls, stored_names
        return cls

    return register_class


def serialize_value(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Return the JSON form of `value`; its arrays are added to `arrays` and referenced by key."""
    if isinstance(value, np.ndarray):
        name = f"a{len(arrays)}"
        arrays[name] = value
        return {"array": name}
    if dataclasses.is_dataclass(value):
        kind = next(name for name, cls in _CLASSES.items() if cls is type(value))
        names = _STORED_NAMES[kind]
        fields = {
            names.get(field.name, field.name): serialize_value(getattr(value, field.name), arrays)
            for field in dataclasses.fields(value)
        }
        return {"kind": kind, "fields": fields}
    if isinstance(value, dict):
        return {"dict": {key: serialize_value(item, arrays) for key, item in value.items()}}
    if isinstance(value, tuple):
        return {"tuple": [serialize_value(item, arrays) for item in value]}
    if isinstance(value, list):
        return [serialize_value(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def deserialize_value(form: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Invert `serialize_value`. The modules that define the stored classes must be imported."""
    match form:
        case {"array": name}:
            return arrays[name]
        case {"kind": kind, "fields": fields}:
            names = {key: name for name, key in _STORED_NAMES[kind].items()}
            return _CLASSES[kind](
                **{
                    names.get(key, key): deserialize_value(item, arrays)
                    for key, item in fields.items()
                }
            )
        case {"dict": items}:
            return {key: deserialize_value(item, arrays) for key, item in items.items()}
        case {"tuple": items}:
            return tuple(deserialize_value(item, arrays) for item in items)
        case list():
            return [deserialize_value(item, arrays) for item in form]
    return form
