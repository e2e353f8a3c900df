"""The model that MLflow loads. Logged models import `load_pyfunc_model` by this path."""

from typing import Any

import pyarrow as pa

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.parameter_names import translate_flags_in_errors
from ensemble_lib.serving.loaded_model import ExtraNames, LoadedModel
from ensemble_lib.serving.loading import read_fitted_run
from ensemble_lib.serving.table_prediction import convert_table

EXTRA_COLUMNS_KEY = "pyfunc_extra_columns"
"""Its entry in the logged run.json."""


class PyfuncModel:
    """The implementation behind `mlflow.pyfunc.load_model`."""

    def __init__(self, model: LoadedModel, extra_columns: ExtraNames) -> None:
        self._model, self._schema = model, model._build_result_schema(extra_columns)

    def get_raw_model(self) -> LoadedModel:
        return self._model

    def predict(self, frame: Any, params: Any = None) -> Any:
        """Return the result columns as a pandas frame with the index of `frame`."""
        with translate_flags_in_errors({}):
            rows = convert_table(frame, self._model.columns).table
            if rows is None:
                raise InputError("A Spark DataFrame needs `mlflow.pyfunc.spark_udf`.")
            results = self._model._assign_table(rows, self._schema)
        # `spark_udf` casts integer columns to NumPy's types, which have no null.
        columns = [
            column.fill_null(-1) if column.type == pa.int32() else column
            for column in results.columns
        ]
        result_frame = pa.table(columns, self._schema.names).to_pandas()
        return result_frame.set_axis(frame.index) if hasattr(frame, "iloc") else result_frame


def load_pyfunc_model(path: str) -> PyfuncModel:
    """Load the directory that `log_model` wrote."""
    fitted = read_fitted_run(path)
    model = LoadedModel(fitted.model, fitted.record)
    return PyfuncModel(model, fitted.record.get(EXTRA_COLUMNS_KEY, ()))
