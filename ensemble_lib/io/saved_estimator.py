"""The directory that the scikit-learn estimator saves, and the settings of a loaded model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_lib.core.errors import InputError
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.io.model_directories import read_model_files
from ensemble_lib.io.model_files import (
    MODEL_DIRECTORY,
    deserialize_feature_model,
    read_checksum,
    serialize_model,
)
from ensemble_lib.io.output import normalise_json
from ensemble_lib.model.feature_model import RECIPE
from ensemble_lib.model.grouped_model import FeatureModel, GroupedModel

ATTRIBUTES_FILE = "estimator.json"
SAVED_ATTRIBUTES = ("cluster_names_", "cluster_centers_", "rules_sql_", "summary_")
"""The estimator's fitted attributes that `ATTRIBUTES_FILE` holds; none has an entry per row."""


def save_estimator(
    model: FeatureModel, attributes: Mapping[str, Any], path: Path, overwrite: bool
) -> None:
    """Write the model and the `SAVED_ATTRIBUTES` among `attributes` to `path/model`.

    `overwrite` replaces only a directory that holds a previous save and nothing else. Raises
    InputError if `path` holds anything that may not be replaced.
    """
    files, directory = serialize_model(model), path / MODEL_DIRECTORY
    saved = {name: attributes[name] for name in SAVED_ATTRIBUTES if name in attributes}
    content = normalise_json({"model_sha256": read_checksum(files), "attributes": saved})
    files[ATTRIBUTES_FILE] = json.dumps(content).encode()

    existing = set(path.rglob("*"))
    own = {directory / f"{name}{suffix}" for name in files for suffix in ("", ".new")}
    if path.is_file() or existing - own - {directory}:
        raise InputError(
            f"{path} exists and holds more than a saved model; choose another directory."
        )
    if existing and not overwrite:
        raise InputError(f"{path} exists; pass overwrite=True to replace it.")
    directory.mkdir(parents=True, exist_ok=True)
    for name, file_content in files.items():
        (directory / f"{name}.new").write_bytes(file_content)
    for name in files:
        (directory / f"{name}.new").replace(directory / name)


def load_estimator(path: Path) -> tuple[FeatureModel, dict[str, Any]]:
    """Return the model in a save or an OUTPUT, and the fitted attributes saved with it, if any."""
    files = read_model_files(LocalLocation.from_path(str(path)))
    model = deserialize_feature_model(files, str(path))
    for directory in (path / MODEL_DIRECTORY, path):
        if (directory / ATTRIBUTES_FILE).is_file():
            return model, _read_attributes(directory / ATTRIBUTES_FILE, read_checksum(files))
    return model, {}


def _read_attributes(file: Path, model_checksum: str) -> dict[str, Any]:
    """Return the attributes in `file`; {} if an interrupted save left another model's.

    Raises InputError if the file is damaged.
    """
    try:
        content = json.loads(file.read_bytes())
        if content["model_sha256"] != model_checksum:
            return {}
        saved = content["attributes"]
        attributes = {name: saved[name] for name in SAVED_ATTRIBUTES if name in saved}
        if "cluster_centers_" in attributes:
            attributes["cluster_centers_"] = np.array(attributes["cluster_centers_"], float)
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{file} is damaged; restore it, or delete it to load the model alone."
        ) from None
    return attributes


def get_reusable_settings(model: FeatureModel) -> dict[str, Any]:
    """Return the fit's settings that can be passed to a new fit, by their declared names."""
    if isinstance(model, GroupedModel):  # it stores the column settings too
        return {name: v for name, v in model.settings.items() if (name, v) != ("method", RECIPE)}
    encoder = model.encoder
    # A weight of 0 may mark a duplicate column, which a new fit detects by itself.
    weights = {coder.name: coder.weight for coder in encoder.coders if coder.weight not in (0, 1)}
    declarations = {name: value for name, value in encoder.declarations.items() if value}
    settings: dict[str, Any] = {"missing": encoder.missing, "feature_weight": weights or None}
    settings |= declarations | encoder.text_model_setting | model.settings
    if settings.get("method") == RECIPE:  # a model does not store its recipe
        del settings["method"]
    return settings
