"""Saving and loading in Spark ML's layout, through DataFrames only, so that Connect works too."""

import json
import time
from typing import Any, ClassVar

from pyspark.errors import AnalysisException
from pyspark.ml.util import DefaultParamsReader, MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

from ensemble_lib.core.errors import InputError
from ensemble_lib.io.model_directories import (
    CHUNK_SCHEMA,
    deserialize_model_directory,
    serialize_to_chunks,
)
from ensemble_lib.io.model_files import FILE_NAMES, MODEL_DIRECTORY
from ensemble_lib.ml.params import EnsembleParams
from ensemble_lib.model.grouped_model import FeatureModel

METADATA_DIRECTORY = "metadata"


class Persistable(EnsembleParams, MLReadable, MLWritable):
    """Saves and loads the Params and, if `HAS_MODEL`, the fitted model in `_model`."""

    HAS_MODEL: ClassVar[bool] = False

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        return _Reader(cls)


class _Writer(MLWriter):
    def __init__(self, instance: Any) -> None:
        super().__init__()
        self.instance = instance

    def save(self, path: str) -> None:
        """Write the metadata and any model to `path`, which must be new unless overwriting."""
        spark, instance = self.sparkSession, self.instance
        # Serialise first, so that a failure deletes nothing.
        metadata = spark.createDataFrame([(_serialize_metadata(instance, spark),)], "value string")
        chunks = serialize_to_chunks(instance._model) if instance.HAS_MODEL else []
        self._create_empty_directory(str(path))
        if chunks:
            spark.createDataFrame(chunks, CHUNK_SCHEMA).write.parquet(f"{path}/{MODEL_DIRECTORY}")
        metadata.coalesce(1).write.text(f"{path}/{METADATA_DIRECTORY}")

    def _create_empty_directory(self, path: str) -> None:
        """Create or empty `path` by a partitioned write of no rows, which leaves no data file.

        Raises InputError if `path` exists and overwriting is off.
        """
        empty = self.sparkSession.range(0).withColumn("part", sql.col("id"))
        writer = empty.write.partitionBy("part").option("partitionOverwriteMode", "static")
        try:
            writer.mode("overwrite" if self.shouldOverwrite else "error").parquet(path)
        except AnalysisException as error:
            if "PATH_ALREADY_EXISTS" not in str(error):
                raise
            raise InputError(f"{path} exists; use write().overwrite() to replace it.") from None


class _Reader(MLReader):
    def __init__(self, cls: Any) -> None:
        super().__init__()
        self.cls = cls

    def load(self, path: str) -> Any:
        """Load an instance; a model class also accepts a save of the command or scikit-learn.

        Raises InputError if `path` holds another class or nothing to load.
        """
        metadata = self._read_metadata(str(path))
        if metadata and metadata["class"] != _get_class_path(self.cls):
            raise InputError(f"{path} holds a {metadata['class']}; load it with that class.")
        if not self.cls.HAS_MODEL:
            if metadata is None:
                raise InputError(f"{path} holds no saved {self.cls.__name__}; check the path.")
            instance = self.cls()
        elif metadata is None:
            return self.cls._from_external_model(self._read_model(str(path)))
        else:
            instance = self.cls(self._read_model(str(path)))
        DefaultParamsReader.getAndSetParams(instance._resetUid(metadata["uid"]), metadata)
        return instance

    def _read_metadata(self, path: str) -> dict[str, Any] | None:
        """Return Spark ML's metadata; None for a save of the command or of scikit-learn."""
        # A Connect server logs a stack trace for a missing path. This glob matches either layout.
        files = _list_files(self.sparkSession, f"{path}/{{{METADATA_DIRECTORY},{MODEL_DIRECTORY}}}")
        if not any(file.split("/")[-2] == METADATA_DIRECTORY for file in files):
            return None
        contents = _read_files(self.sparkSession, f"{path}/{METADATA_DIRECTORY}", "part-*")
        return next((json.loads(text) for text in contents.values() if text), None)

    def _read_model(self, path: str) -> FeatureModel:
        """Load the model in `path/model`, or in `path` if that is the model directory itself."""
        spark, pattern = self.sparkSession, "{" + ",".join([*FILE_NAMES, "part-*.parquet"]) + "}"
        files = _read_files_if_present(spark, f"{path}/{MODEL_DIRECTORY}", pattern)
        if not files and path.rstrip("/").endswith(f"/{MODEL_DIRECTORY}"):
            files = _read_files_if_present(spark, path, pattern)
        return deserialize_model_directory(files, path)


def _list_files(spark: SparkSession, path: str) -> list[str]:
    """Return the URIs of the files under `path`, which may be a glob; none if it is missing."""
    try:
        # Given a single path, Spark looks for a stream's log, and logs a stack trace without one.
        return spark.read.load([path, path], "binaryFile").inputFiles()
    except AnalysisException as error:
        if "PATH_NOT_FOUND" not in str(error):
            raise
        return []


def _read_files_if_present(spark: SparkSession, directory: str, pattern: str) -> dict[str, bytes]:
    return _read_files(spark, directory, pattern) if _list_files(spark, directory) else {}


def _read_files(spark: SparkSession, directory: str, pattern: str) -> dict[str, bytes]:
    """Return the content of each file that matches the glob `pattern`, by file name."""
    files = spark.read.load(directory, "binaryFile", pathGlobFilter=pattern)
    rows = files.select("path", "content").collect()
    return {path.rpartition("/")[2]: bytes(content) for path, content in rows}


def _get_class_path(cls: type) -> str:
    """Return the import path to save; for this package's classes, the stable public one."""
    module = __package__ if cls.__module__.startswith(f"{__package__}.") else cls.__module__
    return f"{module}.{cls.__name__}"


def _serialize_metadata(instance: Any, spark: SparkSession) -> str:
    """Return Spark ML's metadata JSON. A `Recipe` is omitted from a model's Params.

    Raises InputError for an estimator with a `Recipe`.
    """
    params = {param.name: value for param, value in instance._paramMap.items()}
    if callable(params.get("method")):
        if not instance.HAS_MODEL:
            raise InputError("An estimator with a Recipe cannot be saved; save its model.")
        del params["method"]
    defaults = {param.name: value for param, value in instance._defaultParamMap.items()}
    return json.dumps(
        {
            "class": _get_class_path(type(instance)),
            "timestamp": round(time.time() * 1000),
            "sparkVersion": spark.version,
            "uid": instance.uid,
            "paramMap": params,
            "defaultParamMap": defaults,
        }
    )
