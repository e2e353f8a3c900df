"""Cluster ensembles, in this process or on Spark."""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# Loaded on first use, so that an executor that only assigns rows never imports scikit-learn.
_EXPORT_MODULES = {
    "EnsembleClustering": "estimator",
    "GateError": "core.errors",
    "InputError": "core.errors",
    "LoadedModel": "serving.loaded_model",
    "Members": "clustering.members.generation",
    "Recipe": "clustering.methods.recipe",
    "Run": "api.run",
    "cluster": "api.jobs",
    "evaluate": "api.jobs",
    "load_model": "serving.loading",
    "predict": "api.jobs",
    "consensus": "api.consensus_function",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name == "mlflow":
        return import_module(f"{__name__}.mlflow")
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if (module := _EXPORT_MODULES[name]) != "core.errors":
        from ensemble_lib.core.dependencies import NUMERIC_MODULES, require_modules

        if module.startswith("serving."):
            require_modules("numpy", "pyarrow")
        else:
            require_modules(*NUMERIC_MODULES, *(["jinja2"] if module == "api.jobs" else []))
    return getattr(import_module(f"{__name__}.{module}"), name)
