"""A model as two files in open formats: JSON for its structure, NumPy's for its arrays."""

import hashlib
import io
import json
from collections.abc import Mapping
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ensemble_lib import __version__
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.serialization import deserialize_value, serialize_value
from ensemble_lib.model.grouped_model import FeatureModel
from ensemble_lib.model.label_model import AnyModel, LabelModel
from ensemble_lib.model.migrations import FORMAT_VERSION, migrate_model

MODEL_DIRECTORY = "model"
STRUCTURE_FILE, ARRAYS_FILE = FILE_NAMES = ("model.json", "arrays.npz")


def serialize_model(model: AnyModel) -> dict[str, bytes]:
    """Return the content of each model file, by name. The same model gives the same bytes."""
    arrays: dict[str, Any] = {}
    form = serialize_value(model, arrays)
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    content = buffer.getvalue()
    header = {
        "format": FORMAT_VERSION,
        "version": __version__,
        "sha256": _compute_checksum(form, content),
    }
    return {STRUCTURE_FILE: json.dumps({**header, "model": form}).encode(), ARRAYS_FILE: content}


def read_checksum(files: Mapping[str, bytes]) -> str:
    """Return the SHA-256 checksum recorded in model.json, without verifying it."""
    return json.loads(files[STRUCTURE_FILE])["sha256"]


def deserialize_feature_model(
    files: Mapping[str, bytes], source: str = "the saved files"
) -> FeatureModel:
    """Load a model as `deserialize_model` does, but raise `InputError` for a `LabelModel`."""
    model = deserialize_model(files, source)
    if isinstance(model, LabelModel):
        raise InputError(f"{source} holds a consensus of labels, not a model of features.")
    return model


def deserialize_model(files: Mapping[str, bytes], source: str) -> AnyModel:
    """Verify, migrate and load the model in `files`.

    Raises InputError, which names `source`, if the model is damaged or of a newer format.
    """
    damaged_error = InputError(
        f"The model in {source} is damaged; restore it from a copy, or fit again."
    )
    try:
        saved = json.loads(files[STRUCTURE_FILE])
        is_newer = saved["format"] > FORMAT_VERSION
        is_intact = is_newer or saved["sha256"] == _compute_checksum(
            saved["model"], files[ARRAYS_FILE]
        )
    except (KeyError, TypeError, ValueError):
        raise damaged_error from None
    too_new_error = InputError(
        f"The model in {source} has a newer format than ensemble-lib {__version__} reads; "
        "upgrade ensemble-lib."
    )
    if is_newer:
        raise too_new_error
    if not is_intact:
        raise damaged_error
    try:
        with np.load(io.BytesIO(files[ARRAYS_FILE]), allow_pickle=False) as archive:
            arrays = dict(archive)
        migrate_model(saved["model"], arrays)
        model = deserialize_value(saved["model"], arrays)
    except (KeyError, TypeError):  # valid checksum, but an unknown stored kind or key
        raise too_new_error from None
    except (ValueError, BadZipFile):
        raise damaged_error from None
    if not isinstance(model, AnyModel):
        raise damaged_error
    return model


def _compute_checksum(form: Any, arrays: bytes) -> str:
    """Return the hex SHA-256 of `form`, as JSON with sorted keys, followed by `arrays`."""
    return hashlib.sha256(json.dumps(form, sort_keys=True).encode() + arrays).hexdigest()
