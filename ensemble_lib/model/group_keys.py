"""Group keys as canonical text, so that a key matches whichever type a file gives its column."""

import json
import math
from collections.abc import Sequence
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Ints
from ensemble_lib.core.arrow_values import factorise_column, get_content_kind

GroupKey = tuple[str | None, ...]
"""The canonical text of each key column's value; None for null and NaN."""
KeyType = Literal["text", "number", "float", "float32", "boolean", "date", "timestamp"]


def get_key_type(data_type: pa.DataType) -> KeyType | None:
    """Classify the type of a key column; None if it cannot hold keys."""
    if pa.types.is_dictionary(data_type):
        return get_key_type(data_type.value_type)
    tests: dict[KeyType, bool] = {
        "boolean": pa.types.is_boolean(data_type),
        "float32": pa.types.is_float32(data_type),
        "float": pa.types.is_floating(data_type),
        "date": pa.types.is_date(data_type),
        "timestamp": pa.types.is_timestamp(data_type),
        "number": get_content_kind(data_type) == "number",
        "text": get_content_kind(data_type) in ("text", "empty"),
    }
    return next((key_type for key_type, is_match in tests.items() if is_match), None)


def format_key_value(value: Any) -> str | None:
    """Return the canonical text of a Python value: "7" for 7, 7.0 and "7"; None for a null."""
    if value is None or isinstance(value, str):
        return value
    if value != value:  # NaN or NaT
        return None
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, datetime):
        if value.tzinfo:
            value = value.astimezone(UTC).replace(tzinfo=None)
        return str(value.date()) if value.time() == time() else value.isoformat(" ")
    if isinstance(value, date) or not math.isfinite(value):
        return str(value)
    text = f"{Decimal(str(value)):f}" if value else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def parse_key_value(text: str | None, key_type: KeyType) -> Any:
    """Return canonical `text` as the JSON value of `key_type`, or unchanged if there is none."""
    if text is None or key_type in ("text", "date", "timestamp"):
        return text
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if isinstance(value, int | float) and format_key_value(value) == text else text


def factorise_keys(columns: Sequence[pa.Array]) -> tuple[list[GroupKey], Ints]:
    """Return the distinct keys in the key `columns`, and each row's index into them."""
    keys: list[GroupKey] = [()]
    indices: Ints = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, value_indices = factorise_column(column)
        texts = list(map(format_key_value, _to_python_values(values)))
        first_indices = {text: index for index, text in enumerate(texts)}  # NaN equals null
        value_indices = np.array([first_indices[text] for text in texts])[value_indices]
        pairs = pa.array(indices.astype(np.int64) * len(texts) + value_indices).dictionary_encode()
        keys = [
            (*keys[pair // len(texts)], texts[pair % len(texts)])
            for pair in pairs.dictionary.to_pylist()
        ]
        indices = pairs.indices.to_numpy()
    return keys, indices


def compute_sort_key(key: GroupKey) -> list[tuple[int, float, str]]:
    """Return a value that sorts numbers numerically, then other text, and null last."""
    values = [parse_key_value(text, "number") for text in key]
    return [
        (2, 0, "") if value is None else (1, 0, value) if isinstance(value, str) else (0, value, "")
        for value in values
    ]


def format_group_label(columns: Sequence[str], key: Sequence[Any]) -> str:
    """Return text such as "country=DE, store=7" for messages and tables."""
    texts = ("(null)" if value is None else format_key_value(value) for value in key)
    return ", ".join(f"{column}={text}" for column, text in zip(columns, texts, strict=True))


def _to_python_values(values: pa.Array) -> list[Any]:
    if pa.types.is_float32(values.type):  # the shortest decimal form, as in a text file
        values = values.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_timestamp(values.type):  # without its zone, a timestamp is in UTC
        values = values.cast(pa.timestamp("us"), safe=False)
    return list(values.to_pylist())
