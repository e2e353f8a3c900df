"""The Params of the estimator and its model, derived from the settings' declarations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.sql import DataFrame

from ensemble_lib.core.errors import InputError, build_unknown_name_error
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.declaration import Declaration
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.core.settings.parameter_names import SPARK_ML_NAMES, get_parameter_declarations
from ensemble_lib.engines.spark.spark_table import SparkTable
from ensemble_lib.preprocessing.features.candidate_columns import (
    find_column,
    list_column_sources,
    match_column_names,
)

_DECLARATIONS = get_parameter_declarations(SPARK_ML_NAMES, FitSettings, ColumnSettings)
SETTING_PARAMS = {
    name: declaration
    for name, declaration in _DECLARATIONS.items()
    if declaration.name not in ("features", "exclude", "categorical")
}
"""The Params that map directly to a setting; those that select features follow Spark's rules."""
OUTPUT_PARAMS = {
    "predictionCol": "cluster",
    "beliefCol": "belief",
    "coreCol": "core",
    "fringeCol": "fringe",
}
"""The Params that name an output column, with the assignment field that each one holds."""


class EnsembleParams(Params):
    """The shared Params. `_declare_params` adds each one, with Spark's usual getter and setter."""

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(featuresCol="features")
        self._setDefault(**{name: name.removesuffix("Col") for name in OUTPUT_PARAMS})
        for name, declaration in SETTING_PARAMS.items():
            if declaration.default not in (None, (), {}):
                self._setDefault(**{name: declaration.default})

    def setParams(self, **params: Any) -> Self:
        """Set the given Params and return this instance; raise InputError for an unknown name."""
        known = {param.name for param in self.params}
        for name in params.keys() - known:
            raise build_unknown_name_error("parameter", name, sorted(known))
        return self._set(**params)

    def _get_value(self, name: str) -> Any:
        """Return the Param's value or default; None if it has neither."""
        return self.getOrDefault(name) if self.isDefined(name) else None

    def _get_feature_names(self, dataset: DataFrame) -> list[str]:
        """Return the columns or struct fields of `dataset` that the Params select as features.

        Raises InputError if both `featuresCol` and `featuresCols` are set.
        """
        names = self._get_value("featuresCols")
        if names and self.isSet("featuresCol"):
            if self.isSet("featuresCols"):
                raise InputError("Both featuresCol and featuresCols are set; choose one.")
            names = None  # an explicit featuresCol overrides a loaded model's default
        declared = [name for param in ("tags", "text") for name in self._get_value(param) or ()]
        for pattern in self._get_value("ordinal") or ():
            matches = match_column_names(pattern, names or ()) or match_column_names(
                pattern, dataset.columns
            )
            declared += matches or [pattern]
        vector_name = self._get_value("featuresCol")
        is_required = self.isSet("featuresCol") or not declared or vector_name in dataset.columns
        names = names or [vector_name] * is_required
        return list(dict.fromkeys([*names, *(self._get_value("categoricalCols") or ()), *declared]))

    def _resolve_input_columns(self, dataset: DataFrame) -> list[str]:
        """Return the top-level columns that hold the features and the keys of `groupBy`."""
        fields = list_column_sources(SparkTable(dataset).schema)
        available = [field.name for field in fields]
        parents = {field.name: field.column for field in fields}
        names = (find_column(name, available) for name in self._get_feature_names(dataset))
        keys = resolve_column_names(self._get_value("groupBy") or (), dataset)
        return list(dict.fromkeys([*(parents[name] for name in names), *keys]))

    def _resolve_output_columns(
        self, dataset: DataFrame, levels: Sequence[str] = ()
    ) -> dict[str, str]:
        """Map each requested assignment field to its column; raise if `dataset` already has it."""
        existing, outputs = {name.lower() for name in dataset.columns}, {}
        for param, field in OUTPUT_PARAMS.items():
            if not (name := self._get_value(param)):
                continue
            if name.lower() in existing:
                raise InputError(
                    f"Column {name!r} already exists; drop it, or set {param} to another name."
                )
            existing.add(name.lower())
            outputs[field] = name
        for name in existing.intersection(levels):
            raise InputError(f"Column {name!r} already exists, and a level needs it; rename it.")
        return outputs | {name: name for name in levels}


def resolve_column_names(names: Sequence[str], dataset: DataFrame) -> list[str]:
    """Return `names` in the DataFrame's letter case, without duplicates."""
    available = dataset.columns
    return list(dict.fromkeys(find_column(name, available) for name in names))


def _convert_value(declaration: Declaration, value: Any) -> Any:
    """Validate a Param's value; a tuple becomes a list, as it is after saving and loading."""
    if declaration.name == "method" and callable(value):
        return value
    value = declaration.parse_value(value)
    return list(value) if isinstance(value, tuple) else value


def _declare_param(name: str, doc: str, converter: Callable[[Any], Any]) -> None:
    """Add the Param `name` to `EnsembleParams`, with its getter and setter."""
    title = name[0].upper() + name[1:]
    setattr(EnsembleParams, name, Param(Params._dummy(), name, doc, converter))
    setattr(EnsembleParams, f"get{title}", lambda self: self._get_value(name))
    setattr(EnsembleParams, f"set{title}", lambda self, value: self._set(**{name: value}))


def _declare_params() -> None:
    """Add all Params to `EnsembleParams`: the settings, and the input and output columns."""
    for name, declaration in _DECLARATIONS.items():
        if declaration.name in SPARK_ML_NAMES:
            doc = f"{declaration.help} Takes {declaration.accepted_values}."
            _declare_param(name, doc, partial(_convert_value, replace(declaration, name=name)))
    _declare_param("featuresCol", "The column of vectors or arrays.", TypeConverters.toString)
    for name, field in OUTPUT_PARAMS.items():
        doc = f"The column for each row's {field}; '' for none."
        _declare_param(name, doc, TypeConverters.toString)


_declare_params()
