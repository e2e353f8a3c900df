"""Minimum library versions. pip enforces them, but a managed platform or a zip file does not."""

from __future__ import annotations  # an unsupported Python must reach the version check

import re
import sys
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from types import ModuleType

from ensemble_lib.core.errors import EnsembleError

MIN_PYTHON_VERSION = (3, 11)
MIN_VERSIONS = {
    "chardet": "7.8",
    "clevercsv": "0.8.5",
    "click": "8.1",
    "jinja2": "3.1",
    "numpy": "1.26",
    "pandas": "1.5.3",
    "pyarrow": "17",
    "pyspark": "3.5",
    "python_calamine": "0.12",
    "scipy": "1.12",
    "sklearn": "1.4",
    "threadpoolctl": "3.1",
    "xlsxwriter": "3.1",
}
"""By module name; the versions must match pyproject.toml."""
NUMERIC_MODULES = ("numpy", "scipy", "sklearn", "pyarrow", "pandas", "threadpoolctl")
"""The modules that a fit needs, on the driver and on each executor."""
DISTUTILS = "distutils"
_DISTRIBUTION_NAMES = {"sklearn": "scikit-learn", "python_calamine": "python-calamine"}


def require_modules(*modules: str) -> None:
    """Raise `EnsembleError` if Python is too old, or any of `modules` is missing or too old."""
    if sys.version_info < MIN_PYTHON_VERSION:
        minimum, current = (
            ".".join(map(str, version[:2])) for version in (MIN_PYTHON_VERSION, sys.version_info)
        )
        raise EnsembleError(f"ensemble-lib needs Python {minimum} or newer, and this is {current}.")
    if unsupported := [
        name for name in modules if not is_supported_version(name, get_installed_version(name))
    ]:
        found = ", ".join(
            f"{get_distribution_name(name)} {get_installed_version(name)}"
            if get_installed_version(name)
            else f"no {get_distribution_name(name)}"
            for name in unsupported
        )
        requirements = " ".join(
            f'"{get_distribution_name(name)}>={MIN_VERSIONS[name]}"' for name in unsupported
        )
        raise EnsembleError(f"This Python has {found}; run: pip install {requirements}.")
    if "pyspark" in modules and needs_distutils() and find_spec(DISTUTILS) is None:
        raise EnsembleError(
            "On Python 3.12 and newer pyspark 3.5 needs setuptools; run: pip install setuptools."
        )


def import_text_module(name: str) -> ModuleType:
    """Import a module of the extra `text`; raise `EnsembleError` if it is missing."""
    try:
        return import_module(name)
    except ImportError:
        raise EnsembleError(
            f"A pretrained text model needs {name}, on Spark's executors too; run: pip install "
            '"ensemble-lib[text]", or fit with --text-model tfidf.'
        ) from None


def import_sql_module(name: str, purpose: str) -> ModuleType:
    """Import a module of the extra `sql`; raise `EnsembleError` for `purpose` if it is missing."""
    try:
        return import_module(name)
    except ImportError:
        raise EnsembleError(
            f"{purpose} needs {name.partition('.')[0]}; in a clone of ensemble-lib run "
            'pip install ".[sql]".'
        ) from None


def needs_distutils() -> bool:
    """Return whether this is pyspark 3, which imports distutils, on a Python that lacks it.

    Since Python 3.12 only setuptools provides distutils.
    """
    return sys.version_info >= (3, 12) and (get_installed_version("pyspark") or "").startswith("3.")


def is_supported_version(module: str, version: str | None) -> bool:
    """Return whether `version` is at least the module's `MIN_VERSIONS` entry; False for None."""
    return version is not None and parse_version(version) >= parse_version(MIN_VERSIONS[module])


def get_distribution_name(module: str) -> str:
    """Return the name under which pip installs `module`."""
    return _DISTRIBUTION_NAMES.get(module, module)


def parse_version(version: str) -> tuple[int, ...]:
    """Return the first three integers in `version`: (4, 0, 0) for '4.0.0.dev2'."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


@cache
def get_installed_version(module: str) -> str | None:
    """Return the version of `module`, without importing it if possible; None if it is missing."""
    if find_spec(module) is None:
        return None
    try:
        return vars(sys.modules[module])["__version__"]
    except KeyError:
        pass
    try:
        return metadata.version(get_distribution_name(module))
    except metadata.PackageNotFoundError:  # it is in a zip file or in Spark's directory
        return import_module(module).__version__
