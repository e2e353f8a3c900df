"""The columns that later jobs must read from a text file as text, as the fit did."""

from collections.abc import Sequence

import pyarrow as pa

from ensemble_lib.core.arrow_values import get_content_kind
from ensemble_lib.core.json_types import Record


def record_text_columns(record: Record, schema: pa.Schema, keys: Sequence[str] = ()) -> Record:
    """Return `record` with `read.categorical`: the features and `keys` to read as text."""
    if "categorical" not in record.get("read", ()):
        return record
    text_columns = {field.name for field in schema if get_content_kind(field.type) == "text"}
    features = record["features"]
    names = [name for key in ("categories", "tags", "text") for name in features.get(key, ())]
    categorical = [name for name in (*names, *keys) if name in text_columns]
    return record | {"read": record["read"] | {"categorical": categorical}}
