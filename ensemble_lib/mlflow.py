"""Logging of a fitted model to MLflow, as a pyfunc model in this library's open format."""

import os
import re
import tempfile
import warnings
from contextlib import nullcontext
from importlib import resources
from pathlib import Path
from types import ModuleType
from typing import Any

import pyarrow as pa

from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.core.dependencies import get_installed_version
from ensemble_lib.core.errors import EnsembleError, InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.package_zip import PACKAGE, write_package_zip
from ensemble_lib.core.settings.column_settings import TFIDF
from ensemble_lib.core.settings.output_settings import SIGNATURE as WRITER_NAME
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.io.model_directories import save_model
from ensemble_lib.io.output import RECORD_FILE, REPORT_FILE, normalise_json, write_json
from ensemble_lib.reporting.explanation.records import build_case_expression
from ensemble_lib.serving.loaded_model import ExtraNames, LoadedModel
from ensemble_lib.serving.loading import open_output, read_fitted_run
from ensemble_lib.serving.pyfunc_model import EXTRA_COLUMNS_KEY

__all__ = ["log_model"]

_RUNTIME_MODULES = ("numpy", "pandas", "pyarrow", "scipy", "threadpoolctl")
"""What assignment imports. The package's own code is logged with the model."""
_METRIC_SECTIONS = ("k", "rows", "belief", "rules", "verdict", "drift", "migration", "hints")
"""The entries of run.json whose numbers are logged."""
MAX_PARAMETER_LENGTH = 6_000
"""MLflow's limit, in characters."""
_LOADER_MODULE = "ensemble_lib_loader"


def log_model(
    run: Any, name: str = "model", *, extra_columns: ExtraNames = (), **options: Any
) -> Any:
    """Log the model of `run` with its settings, figures and report; return MLflow's `ModelInfo`.

    `run` is anything that `load_model` takes. The active MLflow run is used, or else a new one.
    The pyfunc model returns cluster (-1 for none), belief, core, fringe, any levels and the
    `extra_columns`. `options`, such as `registered_model_name`, go to `mlflow.pyfunc.log_model`.

    Raises `EnsembleError` if MLflow is not installed, and `InputError` for invalid arguments.
    """
    mlflow = _import_mlflow()
    if not (isinstance(name, str) and re.fullmatch(r"""[^/:.%"']+""", name)):
        raise InputError(f"`name` must be a string without / : . % or quotes, got {name!r}.")
    fitted = read_fitted_run(run)
    model, record = LoadedModel(fitted.model, fitted.record), normalise_json(fitted.record)
    schema = model._build_result_schema(extra_columns)
    settings = _format_settings(record.get("settings") or getattr(fitted.model, "settings", {}))
    defaults = {"signature": _build_signature(model.columns, schema)}
    if "conda_env" not in options:
        extra_requirements = options.pop("extra_pip_requirements", None) or ()
        defaults["pip_requirements"] = [*_list_requirements(fitted), *extra_requirements]
    with tempfile.TemporaryDirectory() as temporary, warnings.catch_warnings():
        # An example would put rows into the store, and the signature needs none.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        options["code_paths"] = [*_write_code(Path(temporary)), *(options.get("code_paths") or ())]
        data_directory, report_directory = Path(temporary, "output"), Path(temporary, "report")
        _write_model(fitted, record, extra_columns, data_directory)
        _write_report(run, record, report_directory)
        active_run = mlflow.active_run()
        with nullcontext(active_run) if active_run else mlflow.start_run() as active:
            # A run's parameters are immutable, and take precedence over those of its models.
            logged = mlflow.get_run(active.info.run_id).data.params
            if any(logged.get(key, value) != value for key, value in settings.items()):
                settings = {f"{name}.{key}": value for key, value in settings.items()}
            options["params"] = settings | (options.get("params") or {})
            info = mlflow.pyfunc.log_model(
                name=name,
                loader_module=_LOADER_MODULE,
                data_path=str(data_directory),
                **defaults | options,
            )
            mlflow.log_params({key: settings[key] for key in settings.keys() - logged.keys()})
            mlflow.log_metrics(_collect_metrics(record), model_id=info.model_id)
            mlflow.log_artifacts(str(report_directory), f"reports/{name}")
    return info


def _import_mlflow() -> ModuleType:
    """Import MLflow, with telemetry off unless the environment sets it; raise if it is missing."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    try:
        import mlflow
    except ImportError:
        raise EnsembleError(
            'log_model needs MLflow; run: pip install "ensemble-lib[mlflow]".'
        ) from None
    if int(mlflow.__version__.partition(".")[0]) < 3:
        raise EnsembleError(f"log_model needs MLflow 3 or newer, got {mlflow.__version__}.")
    return mlflow


def _build_signature(columns: list[str], results: pa.Schema) -> Any:
    """Return the signature. Inputs have any type: MLflow rejects an int64 column for a double."""
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema

    scalar_types = {
        pa.int32(): DataType.integer,
        pa.float32(): DataType.float,
        pa.bool_(): DataType.boolean,
        pa.string(): DataType.string,
    }
    outputs: list[Any] = [
        ColSpec(
            scalar_types.get(field.type) or Array(scalar_types[field.type.value_type]), field.name
        )
        for field in results
    ]
    return ModelSignature(Schema([ColSpec(AnyType(), name) for name in columns]), Schema(outputs))


def _list_requirements(fitted: PreviousRun) -> list[str]:
    """Return the pinned libraries that assignment with the model of `fitted` needs."""
    import mlflow

    pins = [f"{name}=={get_installed_version(name)}" for name in _RUNTIME_MODULES]
    if getattr(fitted.model.encoder, "text_model_setting", {}).get("text_model", TFIDF) != TFIDF:
        pins.append("model2vec-rs>=0.6.1")
    return [f"mlflow-skinny=={mlflow.__version__}", *pins]


def _format_settings(settings: Record) -> dict[str, str]:
    """Return the settings that have a value and affect the model, as MLflow parameters."""
    omitted = {"overwrite", "output_format", *(() if settings.get("text") else ["text_model"])}
    return {
        key: str(value)[:MAX_PARAMETER_LENGTH]
        for key, value in settings.items()
        if key not in omitted and value not in (None, [], (), {})
    }


def _collect_metrics(record: Record) -> dict[str, float]:
    """Return the numbers in the `_METRIC_SECTIONS` of `record`, by dotted key."""
    entries: Record = {}
    for section in _METRIC_SECTIONS:
        value = record.get(section)
        if isinstance(value, dict):
            entries |= {f"{section}.{key}": item for key, item in value.items()}
        else:
            entries[section] = value
    entries.pop("rules.else", None)  # a cluster number
    measured = (cluster.get("stability") for cluster in record.get("clusters", ()))
    if stabilities := [value for value in measured if value is not None]:
        entries["stability.min"] = min(stabilities)
        entries["stability.mean"] = sum(stabilities) / len(stabilities)
    return {key: value for key, value in entries.items() if type(value) in (int, float)}


def _write_model(
    fitted: PreviousRun, record: Record, extra_columns: ExtraNames, directory: Path
) -> None:
    """Write the model files and run.json, as in an OUTPUT."""
    output = LocalLocation.from_path(str(directory))
    save_model(fitted.model, output)
    added = {"written_by": WRITER_NAME, EXTRA_COLUMNS_KEY: extra_columns}
    write_json(output / RECORD_FILE, record | added)


def _write_code(directory: Path) -> list[str]:
    """Write the loader module and this package, as one file to upload; return their paths."""
    loader = directory / f"{_LOADER_MODULE}.py"
    loader.write_bytes((resources.files(PACKAGE) / "serving" / loader.name).read_bytes())
    return [str(loader), write_package_zip(directory / f"{PACKAGE}.zip")]


def _write_report(run: Any, record: Record, directory: Path) -> None:
    """Write run.json, and the report and rules if `run` has them."""
    write_json(LocalLocation.from_path(str(directory / RECORD_FILE)), record)
    if "rules" in record and (rules := build_case_expression(record)):
        (directory / "rules.sql").write_text(rules, encoding="utf-8")
    if hasattr(run, "save_report"):
        run.save_report(directory / REPORT_FILE)
    elif isinstance(run, str | os.PathLike):
        with open_output(run) as output:
            if (output / REPORT_FILE).exists():
                (directory / REPORT_FILE).write_bytes((output / REPORT_FILE).read_bytes())
