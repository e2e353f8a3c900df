"""A model directory: the two model files, either plain or packed into Parquet by pyspark.ml.

Under Spark Connect a client can only write DataFrames, and cannot name a file.
"""

from collections import defaultdict
from collections.abc import Mapping

import pyarrow as pa

from ensemble_lib.core.errors import InputError
from ensemble_lib.engines.store import Location
from ensemble_lib.io.model_files import (
    FILE_NAMES,
    MODEL_DIRECTORY,
    deserialize_feature_model,
    serialize_model,
)
from ensemble_lib.model.grouped_model import FeatureModel
from ensemble_lib.model.label_model import AnyModel

CHUNK_BYTES = 1 << 20
CHUNK_SCHEMA = "file string, start long, content binary"


def serialize_to_chunks(model: FeatureModel) -> list[tuple[str, int, bytes]]:
    """Return the model's files as rows of `CHUNK_SCHEMA`."""
    return [
        (name, start, content[start : start + CHUNK_BYTES])
        for name, content in serialize_model(model).items()
        for start in range(0, len(content), CHUNK_BYTES)
    ]


def is_model_file(name: str) -> bool:
    """Return True for a plain model file, or a Parquet part file that may hold packed ones."""
    return name in FILE_NAMES or (name.startswith("part-") and name.endswith(".parquet"))


def deserialize_model_directory(files: Mapping[str, bytes], source: str) -> FeatureModel:
    """Load the model from a directory's files for which `is_model_file` holds, plain or packed."""
    return deserialize_feature_model(unpack_model_files(files, source), source)


def unpack_model_files(files: Mapping[str, bytes], source: str) -> dict[str, bytes]:
    """Return the two model files by name, or {} (a damaged model) if the Parquet is unreadable.

    Raises InputError if `files` is empty.
    """
    if not files:
        raise build_no_model_error(source)
    chunks: dict[str, dict[int, bytes]] = defaultdict(dict)
    for name, content in files.items():
        if name in FILE_NAMES:
            chunks[name][0] = content
            continue
        import pyarrow.parquet as pq  # slow to import, and plain files do not need it

        try:
            for row in pq.ParquetFile(pa.BufferReader(content)).read().to_pylist():
                chunks[row["file"]][row["start"]] = row["content"]
        except (pa.ArrowException, OSError, KeyError):
            return {}
    return {
        name: b"".join(by_offset[start] for start in sorted(by_offset))
        for name, by_offset in chunks.items()
    }


def build_no_model_error(source: str) -> InputError:
    return InputError(f"{source} holds no model; specify the directory that a fit or a save wrote.")


def read_model_files(location: Location) -> dict[str, bytes]:
    """Read the model files in an OUTPUT, a saved estimator or pipeline, or a `model` directory.

    Raises InputError unless `location` holds exactly one model.
    """
    stages = location / "stages"
    directories = [
        location / MODEL_DIRECTORY,
        *(stages / name / MODEL_DIRECTORY for name in stages.list_names()),
    ]
    directories = [directory for directory in directories if directory.list_names()]
    if not directories and location.name == MODEL_DIRECTORY:
        directories = [location]
    if len(directories) != 1:
        raise build_no_model_error(str(location))
    names = filter(is_model_file, directories[0].list_names())
    return unpack_model_files(
        {name: (directories[0] / name).read_bytes() for name in names}, str(location)
    )


def save_model(model: AnyModel, output: Location) -> None:
    """Write the model files to the `model` directory of `output`."""
    for name, content in serialize_model(model).items():
        (output / MODEL_DIRECTORY / name).write_bytes(content)
