"""Ships this package to the executors, and checks early that they can run it."""

import re
import site
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

from ensemble_lib.core.dependencies import (
    DISTUTILS,
    MIN_VERSIONS,
    NUMERIC_MODULES,
    get_distribution_name,
    is_supported_version,
    needs_distutils,
)
from ensemble_lib.core.errors import EnsembleError
from ensemble_lib.core.package_zip import PACKAGE, write_package_zip
from ensemble_lib.engines.spark.context import is_classic, use_job_description

_ZIP_NAME = f"{PACKAGE}-from-driver.zip"
_IGNORED_VERSIONS = ("threadpoolctl", DISTUTILS)
MAX_PROBE_TASKS = 256
"""Bounds the tasks of the job that collects the executors' library versions."""
REMEDY = (
    "build an environment with scripts/package and pass it with --archives, "
    "or set PYSPARK_PYTHON to a Python that matches the driver's"
)

Versions = Mapping[str, str | None]


def get_worker_path_conf() -> dict[str, str]:
    """Return the Spark setting that lets local workers import this package if not installed."""
    root = str(Path(__file__).parents[3])
    return {} if root in site.getsitepackages() else {"spark.executorEnv.PYTHONPATH": root}


def check_executors(spark: SparkSession) -> list[str]:
    """Check the executors' libraries in one small job, and return warnings.

    Sends this package if it is missing, and raises if any other dependency is.
    """
    probe = _build_version_probe()
    try:
        with use_job_description(spark, "check executors"):
            executor_versions = _run_probe(spark, probe)
    except (Py4JJavaError, PySparkException) as error:
        if re.search("PYTHON_VERSION_MISMATCH|Cannot run program", str(error)):
            raise EnsembleError(f"The executors lack the driver's Python; {REMEDY}.") from None
        raise
    if needs_distutils() and not all(versions[DISTUTILS] for versions in executor_versions):
        raise EnsembleError(f"The executors lack setuptools, which pyspark 3.5 needs; {REMEDY}.")
    warnings = compare_versions(probe(0), executor_versions)
    if any(versions[PACKAGE] is None for versions in executor_versions):
        _send_package(spark)
    return warnings


def compare_versions(driver: Versions, executors: Iterable[Versions]) -> list[str]:
    """Return warnings for differences that may change rounding; raise if one breaks a job."""
    warnings = set()
    for versions in executors:
        if missing := [name for name in NUMERIC_MODULES if versions[name] is None]:
            raise EnsembleError(f"The executors lack {', '.join(missing)}; {REMEDY}.")
        for name in NUMERIC_MODULES:
            if not is_supported_version(name, versions[name]):
                raise EnsembleError(
                    f"The executors have {get_distribution_name(name)} {versions[name]}, "
                    f"and we need {MIN_VERSIONS[name]} or newer; {REMEDY}."
                )
        for name, version in versions.items():
            driver_version = driver[name]
            if (
                version is None
                or driver_version is None
                or version == driver_version
                or name in _IGNORED_VERSIONS
            ):
                continue
            difference = f"The executors have {name} {version} and the driver has {driver_version}"
            if name == PACKAGE:
                raise EnsembleError(
                    f"{difference}; pass the driver's version with --py-files "
                    "(scripts/package builds the zip), or install it on both."
                )
            # Arrays are pickled between them, and that format follows NumPy's major version.
            if name == "numpy" and version.split(".")[0] != driver_version.split(".")[0]:
                raise EnsembleError(f"{difference}; {REMEDY}.")
            warnings.add(f"{difference}, so results may differ from those of other runs.")
    return sorted(warnings)


def _run_probe(spark: SparkSession, probe: Callable[[int], Versions]) -> list[Versions]:
    """Return the results of `probe` on the executors, without Arrow, which they may lack."""
    if is_classic(spark):
        task_count = min(spark.sparkContext.defaultParallelism, MAX_PROBE_TASKS)
        return spark.sparkContext.parallelize(range(task_count), task_count).map(probe).collect()
    # A Connect server's executors share one environment.
    function = sql.udf(probe, "map<string, string>", useArrow=False)
    return [row[0] for row in spark.range(1).select(function("id")).collect()]


def _build_version_probe() -> Callable[[int], Versions]:
    """Return a closure that reports library versions.

    A nested function is pickled by value, so it runs where this package is missing.
    """
    names = [PACKAGE, *NUMERIC_MODULES]
    if needs_distutils():
        names.append(DISTUTILS)

    def get_versions(_: int) -> Versions:
        from importlib import import_module

        versions: dict[str, str | None] = {}
        for name in names:
            try:
                versions[name] = import_module(name).__version__
            except ImportError:
                versions[name] = None
        return versions

    return get_versions


def _send_package(spark: SparkSession) -> None:
    """Zip this package and add it to the executors' Python path for the rest of the session."""
    if is_classic(spark):
        # Executors fetch the file from the driver for as long as the session lasts.
        directory = tempfile.mkdtemp(dir=spark.sparkContext._temp_dir)
        spark.sparkContext.addPyFile(write_package_zip(Path(directory, _ZIP_NAME)))
        return
    with tempfile.TemporaryDirectory() as directory:
        spark.addArtifacts(write_package_zip(Path(directory, _ZIP_NAME)), pyfile=True)
