"""A model as one compressed byte array, so that thousands are stored and sent without decoding.

The content is a line of JSON, with the model's structure and the layout of its arrays, followed
by the arrays' bytes. Like a model's files, it holds no code.
"""

import json
import math
import zlib
from typing import Any

import numpy as np

from ensemble_lib.core.arrays import Ints
from ensemble_lib.core.serialization import deserialize_value, serialize_value
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.migrations import migrate_model


def pack_model(model: Model) -> Ints:
    """Return `model` as an array of bytes."""
    arrays: dict[str, Any] = {}
    form = serialize_value(model, arrays)
    orders = {name: "F" if array.flags.fnc else "C" for name, array in arrays.items()}
    layout = {name: (array.dtype.str, array.shape, orders[name]) for name, array in arrays.items()}
    header = json.dumps({"model": form, "arrays": layout}).encode()
    content = b"".join([header, b"\n", *(arrays[name].tobytes(orders[name]) for name in arrays)])
    return np.frombuffer(zlib.compress(content, 1), np.uint8)


def unpack_model(packed: Ints) -> Model:
    """Invert `pack_model`, and migrate the model to the current format."""
    header, _, content = zlib.decompress(packed.data).partition(b"\n")
    saved, arrays, offset = json.loads(header), {}, 0
    for name, (dtype, shape, order) in saved["arrays"].items():
        values = np.frombuffer(content, dtype, math.prod(shape), offset).copy()  # aligned
        arrays[name] = values.reshape(shape, order=order)
        offset += values.nbytes
    migrate_model(saved["model"], arrays)
    model: Model = deserialize_value(saved["model"], arrays)
    return model
