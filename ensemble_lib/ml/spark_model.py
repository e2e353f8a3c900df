"""The fitted pyspark.ml model and its training summary."""

from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyspark import ml
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.parameter_names import SPARK_ML_NAMES, translate_flags_in_errors
from ensemble_lib.engines.spark.spark_table import SparkTable, get_column, select_columns
from ensemble_lib.io.matrices import (
    PositionalModel,
    convert_matrix,
    get_vector_size,
    infer_matrix_column_names,
)
from ensemble_lib.io.saved_estimator import get_reusable_settings
from ensemble_lib.ml.batch_udf import append_struct_column
from ensemble_lib.ml.params import OUTPUT_PARAMS, SETTING_PARAMS, resolve_column_names
from ensemble_lib.ml.persistence import Persistable
from ensemble_lib.model.assignment.row_assignments import RESULT_SCHEMA
from ensemble_lib.model.grouped_model import FeatureModel, GroupedModel
from ensemble_lib.model.level_mapping import append_level_fields, list_level_names
from ensemble_lib.preprocessing.features.candidate_columns import find_column
from ensemble_lib.reporting.explanation.records import build_case_expression

_RESULT_COLUMN = "__ensemble_result"


class EnsembleClusteringModel(ml.Model, Persistable):
    """Appends prediction, belief, core, fringe and any levels, from each row's own values alone.

    `transform` is lazy, does not shuffle, and accepts streams.
    """

    HAS_MODEL = True

    def __init__(self, model: FeatureModel) -> None:
        super().__init__()
        self._model = model
        self._centres: Floats | None = None
        self._summary: EnsembleClusteringSummary | None = None

    @classmethod
    def _from_external_model(cls, model: FeatureModel) -> Self:
        """Wrap a model that the command or scikit-learn saved, with Params from its settings."""
        instance, features = cls(model), model.encoder.features
        settings = get_reusable_settings(model)
        values = {name: settings.get(setting.name) for name, setting in SETTING_PARAMS.items()}
        instance._set(
            **{name: value for name, value in values.items() if value not in (None, (), {})}
        )
        if get_vector_size(model):
            instance._setDefault(featuresCol=features[0])
        elif not infer_matrix_column_names(model):
            instance._setDefault(featuresCols=features)
        return instance

    @property
    def numClusters(self) -> int:
        """The number of clusters found; `getK()` returns the number requested."""
        return self._model.cluster_count

    @property
    def hasSummary(self) -> bool:
        return self._summary is not None

    @property
    def summary(self) -> "EnsembleClusteringSummary":
        """The training summary; raises RuntimeError for a loaded model."""
        if self._summary is None:
            raise RuntimeError("A loaded model has no training summary.")
        return self._summary

    def clusterCenters(self) -> list[Floats]:
        """Return each cluster's mean in the fit's sample. Assignment does not use them.

        Raises RuntimeError for a loaded model.
        """
        if self._centres is None:
            raise RuntimeError("A loaded model has no centres; average its predictions instead.")
        return list(self._centres)

    def predict(self, value: Any) -> int | None:
        """Return the cluster of one vector, on the driver; None if it has no usable value."""
        if isinstance(self._model, GroupedModel):
            raise InputError("A vector has no `groupBy` key; call transform on a DataFrame.")
        row = np.array(value.toArray() if hasattr(value, "toArray") else value, float, ndmin=2)
        batch = convert_matrix(row).to_batches()[0]
        return self._create_positional_adapter().assign(batch)["cluster"][0].as_py()

    def _transform(self, dataset: DataFrame) -> DataFrame:
        """Append the output columns; features match by name if all are present, else by order.

        Raises InputError if an output column exists, or the features do not fit the model.
        """
        levels, inputs = self._model.levels, self._resolve_input_columns(dataset)
        outputs = self._resolve_output_columns(dataset, list_level_names(len(levels)))
        used = self._model.encoder.columns
        is_grouped = isinstance(self._model, GroupedModel)
        if is_grouped or {name.lower() for name in used} <= {name.lower() for name in inputs}:
            adapter = PositionalModel(self._model, used)
            inputs = resolve_column_names(used, dataset)
        else:
            adapter = self._create_positional_adapter()
        adapter.check_schema(SparkTable(select_columns(dataset, inputs)).schema)
        schema = append_level_fields(RESULT_SCHEMA, levels)
        assign = partial(_assign_batch, adapter)
        extended = append_struct_column(dataset, _RESULT_COLUMN, inputs, assign, schema)
        added = (get_column(_RESULT_COLUMN)[field].alias(name) for field, name in outputs.items())
        return extended.select("*", *added).drop(_RESULT_COLUMN)

    def _create_positional_adapter(self) -> PositionalModel:
        """Return the model adapted to inputs in the order of the fit's columns."""
        return PositionalModel(
            self._model, infer_matrix_column_names(self._model) or self._model.encoder.columns
        )


class EnsembleClusteringSummary:
    """The training summary. Its counts cost one pass over the rows, on first access."""

    def __init__(
        self, model: EnsembleClusteringModel, dataset: DataFrame, facts: dict[str, Any]
    ) -> None:
        self._model, self._dataset = model, dataset
        self.facts = facts
        """The fit's record, as in run.json."""
        self.k: int = model.numClusters
        self.clusterNames: list[str] = [cluster["name"] for cluster in facts["clusters"]]
        self.rulesSql = build_case_expression(facts)
        """One CASE expression that gives the cluster; None if no short rule fits."""
        self.featuresCol: str = model._get_value("featuresCol")
        self.predictionCol: str = model._get_value("predictionCol")

    @cached_property
    def predictions(self) -> DataFrame:
        return self._model.transform(self._dataset)

    @property
    def cluster(self) -> DataFrame:
        """The prediction column of the training rows, as a one-column DataFrame."""
        return self.predictions.select(get_column(self.predictionCol))

    @property
    def clusterSizes(self) -> list[int]:
        return self._cluster_totals["rows"]

    @property
    def clusterWeights(self) -> list[float]:
        """Each cluster's sum of `weightCol`; its size if there is none."""
        return list(map(float, self._cluster_totals["weight"]))

    @property
    def coreSizes(self) -> list[int]:
        return self._cluster_totals["core"]

    @property
    def meanBelief(self) -> float:
        return sum(self._cluster_totals["belief"]) / (sum(self.clusterWeights) or 1)

    @cached_property
    def _cluster_totals(self) -> dict[str, list[Any]]:
        """The row count, core row count, weight and weighted belief sum, as lists by cluster."""
        output_names = {param: f"__{field}" for param, field in OUTPUT_PARAMS.items()}
        model = self._model.copy().setParams(**output_names)
        inputs, weight = model._resolve_input_columns(self._dataset), sql.lit(1)
        if weight_name := model._get_value("weightCol"):
            inputs = resolve_column_names([*inputs, weight_name], self._dataset)
            weight = get_column(find_column(weight_name, inputs)).cast("double")
        features = select_columns(self._dataset, inputs)
        aggregates = {
            "rows": sql.count("*"),
            "core": sql.sum(get_column("__core").cast("long")),
            "weight": sql.sum(weight),
            "belief": sql.sum(get_column("__belief") * weight),
        }
        grouped = model.transform(features).groupBy("__cluster")
        rows = grouped.agg(*(value.alias(name) for name, value in aggregates.items())).collect()
        totals = {row[0]: row for row in rows}
        clusters = range(model._model.k)
        return {
            name: [totals[cluster][name] if cluster in totals else 0 for cluster in clusters]
            for name in aggregates
        }


def _assign_batch(adapter: PositionalModel, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Assign the rows of `batch`; error messages name Params instead of command-line flags."""
    with translate_flags_in_errors(SPARK_ML_NAMES):
        return adapter.assign(batch)
