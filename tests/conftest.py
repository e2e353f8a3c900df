import os
from typing import NamedTuple

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, settings

from ensemble_lib.cli.main import main
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.engines.local.local_engine import LocalEngine
from ensemble_lib.io.reading.input_reader import read_source
from ensemble_lib.io.reading.source import ReadHints

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


# For subprocesses: the workers already use all cores, and idle BLAS threads spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip Spark and the tests marked slow")


def uses_spark(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "spark" in item.fixturenames or parameters.get("engine") == "spark"


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        items[:] = [i for i in items if not (uses_spark(i) or i.get_closest_marker("slow"))]
    # One worker runs them all, so that only one JVM has to start and warm up.
    for item in filter(uses_spark, items):
        item.add_marker(pytest.mark.xdist_group("spark"))


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(scope="session")
def spark(pytestconfig):
    if pytestconfig.getoption("--quick"):  # requested by a test while it runs
        pytest.skip("needs Spark")
    from ensemble_lib.engines.spark.session import start_spark

    session = start_spark("local[2]", small=True)
    yield session
    session.stop()


@pytest.fixture(scope="session", params=["local", "spark"])
def engine(request):
    if request.param == "local":
        return LocalEngine(2)
    from ensemble_lib.engines.spark.spark_engine import SparkEngine

    return SparkEngine(request.getfixturevalue("spark"))


@pytest.fixture
def run_command(engine, request, capsys):
    """Run the ensemble command in this process, once on each engine."""

    def invoke_main(*arguments):
        argv = [str(argument) for argument in arguments]
        if engine.name == "spark":
            argv += ["--engine", "spark"]
        elif any(argument.startswith(("--where", "--read-option", "table:")) for argument in argv):
            request.getfixturevalue("spark")  # or the command would start and stop its own
        capsys.readouterr()
        return CommandResult(main(argv), *capsys.readouterr())

    return invoke_main


@pytest.fixture
def read_rows(engine):
    """Read a path on each engine, as an Arrow table in the input's order."""

    def read_table(path, **settings):
        source = read_source(engine, str(path), ReadSettings(**settings), ReadHints(ordered=True))
        return pa.Table.from_batches(list(source.rows.to_engine_rows().iter_batches()))

    return read_table
