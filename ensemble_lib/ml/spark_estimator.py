"""The pyspark.ml estimator."""

import warnings
from typing import Any

from pyspark.ml import Estimator
from pyspark.sql import DataFrame

from ensemble_lib.commands.groups.grouped_fit import create_fit_job
from ensemble_lib.core.arrow_values import get_content_kind
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.parameter_names import SPARK_ML_NAMES, translate_flags_in_errors
from ensemble_lib.engines.spark.spark_engine import SparkEngine
from ensemble_lib.engines.spark.spark_table import SparkTable, get_column
from ensemble_lib.io.arrow_frames import make_unique_name
from ensemble_lib.ml.params import SETTING_PARAMS, resolve_column_names
from ensemble_lib.ml.persistence import Persistable
from ensemble_lib.ml.spark_model import EnsembleClusteringModel, EnsembleClusteringSummary
from ensemble_lib.reporting.explanation.profiles import resolve_described_columns


class EnsembleClustering(Estimator[EnsembleClusteringModel], Persistable):
    """A cluster ensemble with the conventions of `pyspark.ml.clustering.KMeans`.

    A fit reads the rows once, or twice if some are very frequent, and caches nothing; with
    `groupBy` it caches the features on disk while it runs. An open or a large k adds passes.
    `explainParams()` lists the parameters.
    """

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self.setParams(**params)

    def _fit(self, dataset: DataFrame) -> EnsembleClusteringModel:
        """Fit a model with this estimator's Params, centres and a summary; emit its warnings."""
        with translate_flags_in_errors(SPARK_ML_NAMES):
            job = self._create_job(dataset)
            fit = job.fit_model()
            centres, record = job.build_summary(fit, SPARK_ML_NAMES)
        model = EnsembleClusteringModel(fit.model)._resetUid(self.uid)
        self._copyValues(model)
        model._centres = centres
        model._summary = EnsembleClusteringSummary(model.copy(), dataset, record)
        for warning in record["warnings"]:
            warnings.warn(warning, stacklevel=3)
        return model

    def _create_job(self, dataset: DataFrame) -> Any:
        """Validate the Params against `dataset`; return the job on the columns that they name.

        This also prepares the executors. Raises InputError for a stream or for invalid columns.
        """
        if dataset.isStreaming:
            raise InputError("A stream cannot be fitted; fit a batch, then transform the stream.")
        self._resolve_output_columns(dataset)  # fails before the fit if a name is taken
        values = {setting.name: self._get_value(name) for name, setting in SETTING_PARAMS.items()}
        values["features"] = self._get_feature_names(dataset)
        values["categorical"] = self._get_value("categoricalCols")
        values = {name: value for name, value in values.items() if value is not None}

        features = self._resolve_input_columns(dataset)
        described = resolve_described_columns(
            tuple(values.get("describe", ())), SparkTable(dataset).schema
        )
        inputs = [*features, *(source.column for source in described)]
        inputs += resolve_column_names(list(filter(None, [values.get("hints")])), dataset)
        selected = {name: get_column(name) for name in inputs}
        alias = None
        if self._get_value("weightCol"):
            name = values["row_weight"] = self._resolve_weight_column(dataset)
            selected[name] = get_column(name)
            if name in features:  # as in Spark's KMeans; a copy then holds the weights
                alias = make_unique_name(name, selected, "weight_")
                selected[alias] = get_column(name).alias(alias)

        progress, engine = Progress(), SparkEngine(dataset.sparkSession)
        for warning in engine.prepare_workers():
            progress.warn(warning)
        table = SparkTable(dataset.select(*selected.values()))
        return create_fit_job(table, values, engine.runner, progress, alias)

    def _resolve_weight_column(self, dataset: DataFrame) -> str:
        """Return the name of `weightCol` in `dataset`; raise `InputError` if it is not numeric."""
        [name] = resolve_column_names([self._get_value("weightCol")], dataset)
        field = SparkTable(dataset.select(get_column(name))).schema[0]
        if get_content_kind(field.type) != "number":
            raise InputError(f"weightCol {field.name!r} is of type {field.type}; make it a number.")
        return name
