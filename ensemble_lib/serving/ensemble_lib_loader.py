"""MLflow's loader module. It is logged with the model, beside a zip of ensemble-lib."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def _load_pyfunc(path: str) -> Any:
    """Load the model in `path` with the installed ensemble-lib, or else with the logged one."""
    if find_spec("ensemble_lib") is None:
        sys.path.append(str(Path(__file__).with_name("ensemble_lib.zip")))
    from ensemble_lib.serving.pyfunc_model import load_pyfunc_model

    return load_pyfunc_model(path)
