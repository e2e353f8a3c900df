"""`load_model`, and the sources that it accepts."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ensemble_lib.commands.previous_run import IN_MEMORY, PreviousRun
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.redaction import redact_text
from ensemble_lib.core.settings.parameter_names import translate_flags_in_errors
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.engines.store import URI, Location
from ensemble_lib.io.output import find_output
from ensemble_lib.io.saved_estimator import load_estimator
from ensemble_lib.serving.loaded_model import LoadedModel


def load_model(source: Any) -> LoadedModel:
    """Load a model for `predict_one` and `predict`.

    `source` is an OUTPUT, a result of `cluster`, a fitted scikit-learn estimator, or the directory
    of a saved estimator. Only a path on a remote store starts Spark.

    Raises `InputError` if `source` holds no model, or a damaged one.
    """
    fitted = read_fitted_run(source)
    return LoadedModel(fitted.model, fitted.record)


def read_fitted_run(source: Any) -> PreviousRun:
    """Return the model and the record of a `source` of `load_model`."""
    if isinstance(source, str | os.PathLike):
        with open_output(source) as output:
            fitted = PreviousRun.load(output)
            if fitted.record or not isinstance(output, LocalLocation):
                return fitted
            return replace(fitted, record=load_estimator(output.path)[1].get("summary_", {}))
    if _is_instance(source, "api.run", "Run"):
        return source._to_previous_run()
    if _is_instance(source, "estimator", "EnsembleClustering"):
        if not hasattr(source, "model_"):
            raise InputError("The estimator is not fitted; call `fit` first.")
        return PreviousRun(IN_MEMORY, source.model_, "", getattr(source, "summary_", {}))
    raise InputError(
        "The model must be the path of an OUTPUT, a result of `cluster` or a fitted "
        f"EnsembleClustering, got {type(source).__name__}."
    )


@contextmanager
def open_output(path: str | os.PathLike[str]) -> Iterator[Location]:
    """Yield the location of the OUTPUT at `path`; raise InputError if it cannot be read."""
    path = os.path.expanduser(path)
    try:
        with translate_flags_in_errors({}):
            if not URI.match(path) or path.startswith("file:"):
                yield find_output(LocalLocation.from_path(path))
                return
            from ensemble_lib.commands.engine_choice import open_engine
            from ensemble_lib.core.progress import Progress

            with open_engine({}, None, [path], Progress(), stop=False) as engine:
                yield find_output(engine.resolve_location(path))
    except OSError as error:
        cause = error.strerror or redact_text(str(error)).partition("\n")[0]
        raise InputError(f"Cannot read {redact_text(path)}: {cause.rstrip('.')}.") from error


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """Test for a class of this package without importing its module."""
    module = sys.modules.get(f"ensemble_lib.{module_name}")
    return module is not None and isinstance(value, getattr(module, class_name))
