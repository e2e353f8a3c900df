"""The saved model that every later version must still read. To fit it anew, run this file."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
from fit_helpers import fit_table

from ensemble_lib.io.model_files import serialize_model
from ensemble_lib.model.migrations import FORMAT_VERSION

STORED_MODELS = Path(__file__).parents[1] / "stored_models"


def make_table():
    rng = np.random.default_rng(0)
    group = np.arange(60) % 3
    return pa.table(
        {
            "size": 8 * group + rng.normal(size=60),
            "colour": np.array(["red", "green", "blue"])[group],
            "vector": (5 * np.eye(3)[group] + rng.normal(size=(60, 3))).tolist(),
        }
    )


def write_stored_model():
    rows = make_table()
    # More clusters than groups give a segmentation, whose model has the most fields.
    model = fit_table(rows, columns={"features": rows.column_names}, k=5, scaling="robust").model
    assert model.transformer.rescaling is not None
    probes = rows.to_pylist()[:6] + [
        {"size": 4.0, "colour": "pink", "vector": [2.5, 2.5, 0.0]},
        {"size": None, "colour": "red", "vector": None},
        {"size": 1e3, "colour": "blue", "vector": [50.0, 0.0, 0.0]},
    ]
    results = model.assign(pa.RecordBatch.from_pylist(probes)).to_pydict()
    directory = STORED_MODELS / f"format-{FORMAT_VERSION}"
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in serialize_model(model).items():
        (directory / name).write_bytes(content)
    (directory / "expected.json").write_text(
        json.dumps({"rows": probes, "results": results}) + "\n"
    )


if __name__ == "__main__":
    write_stored_model()
