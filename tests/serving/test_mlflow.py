"""A model logged to a local MLflow store."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from customers import BASIC_FEATURES, RESULT_NAMES, cluster_quickly, make_customers

import ensemble_lib as el
from ensemble_lib.core.errors import EnsembleError

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore:codecs.open"),
]

CUSTOMERS = make_customers().select(BASIC_FEATURES)
LOAD_WITH_ALLOWED_MODULES = """
import sys

class ImportGuard:
    def find_spec(self, name, path, target=None):
        is_own = name.startswith(("_", "ensemble_lib")) or name in sys.stdlib_module_names
        if not (path or is_own or name in {allowed}):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, ImportGuard())
import ensemble_lib_loader, pandas

model = ensemble_lib_loader._load_pyfunc("data/output")
model.get_raw_model().predict({rows}, extra_columns="reasons")
print(model.predict(pandas.DataFrame({rows})).cluster.tolist())
"""


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    """MLflow on a file store, which needs no schema migration; the guide uses SQLite."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        patch.setattr(sys, "path", list(sys.path))  # loading a model prepends its code
        import mlflow

        mlflow.set_tracking_uri((tmp_path_factory.mktemp("mlflow") / "store").as_uri())
        yield mlflow
        mlflow.set_tracking_uri(None)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return cluster_quickly(CUSTOMERS, tmp_path_factory.mktemp("logged") / "segments")


@pytest.fixture(scope="module")
def info(mlflow, run):
    return el.mlflow.log_model(run.output, name="segments")


def list_expected_rows(run):
    rows = run.assignments.select(RESULT_NAMES).to_pylist()
    assert rows[-1]["cluster"] is None
    return [row | {"cluster": -1 if row["cluster"] is None else row["cluster"]} for row in rows]


def test_the_pyfunc_model_gives_the_job_results(mlflow, run, info):
    loaded, frame = mlflow.pyfunc.load_model(info.model_uri), CUSTOMERS.to_pandas()
    result = loaded.predict(frame[::-1]).sort_index()
    assert result.assign(fringe=result.fringe.map(list)).to_dict("records") == (
        list_expected_rows(run)
    )
    first = CUSTOMERS.to_pylist()[0]  # with an integer age, where the frame has floats
    assert loaded.predict([first]).belief[0] == result.belief[0]
    assert info.signature.inputs.input_names() == BASIC_FEATURES
    assert info.signature.outputs.input_names() == RESULT_NAMES


def test_the_run_has_the_settings_figures_and_report(mlflow, run, info):
    assert mlflow.active_run() is None
    logged = mlflow.get_run(info.run_id).data
    assert logged.params["k"] == "3"
    assert logged.metrics["rows.total"] == len(CUSTOMERS)
    assert logged.metrics["belief.mean"] == run.record["belief"]["mean"]
    report = mlflow.artifacts.load_text(f"runs:/{info.run_id}/reports/segments/report.html")
    assert report == Path(run.output, "report.html").read_text(encoding="utf-8")


def test_the_logged_files_hold_no_pickle_and_load_with_the_logged_code(mlflow, run, info, tmp_path):
    directory = Path(mlflow.artifacts.download_artifacts(info.model_uri, dst_path=str(tmp_path)))
    files = {path.name for path in (directory / "data").rglob("*") if path.is_file()}
    assert files == {"model.json", "arrays.npz", "run.json"}
    assert el.load_model(directory / "data" / "output").names == run.names
    # Without `site`, the libraries are on the path but the editable install of the package is not.
    requirements = (directory / "requirements.txt").read_text().split()
    allowed = [line.partition("==")[0] for line in requirements] + ["dateutil", "six", "pytz"]
    script = LOAD_WITH_ALLOWED_MODULES.format(allowed=allowed, rows=CUSTOMERS[:3].to_pylist())
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(["code", sysconfig.get_path("purelib")])
    }
    command = [sys.executable, "-S", "-c", script]
    printed = subprocess.check_output(command, cwd=directory, env=environment, text=True)
    assert printed.strip() == str(run.assignments["cluster"][:3].to_pylist())


def test_an_active_run_takes_a_model_with_other_settings(mlflow, run):
    with mlflow.start_run() as active:
        mlflow.log_param("k", "mine")
        info = el.mlflow.log_model(run, extra_columns=["cluster_name"])
        assert mlflow.active_run().info.run_id == info.run_id == active.info.run_id
    parameters = mlflow.get_run(info.run_id).data.params
    assert (parameters["k"], parameters["model.k"]) == ("mine", "3")
    result = mlflow.pyfunc.load_model(info.model_uri).predict(CUSTOMERS[:5].to_pandas())
    assert result.cluster_name.tolist() == [run.names[cluster] for cluster in result.cluster]


def test_a_spark_udf_gives_the_job_results(spark, mlflow, run, info):
    frame = spark.createDataFrame(CUSTOMERS.to_pylist()).coalesce(1)
    udf = mlflow.pyfunc.spark_udf(spark, info.model_uri)
    rows = frame.select(udf(*BASIC_FEATURES).alias("result")).select("result.*").collect()
    assert [row.asDict() for row in rows] == list_expected_rows(run)


def test_an_invalid_argument_logs_nothing(mlflow, run, info, tmp_path):
    run_count = len(mlflow.search_runs(output_format="list"))
    with pytest.raises(el.InputError, match="holds no model"):
        el.mlflow.log_model(tmp_path)
    with pytest.raises(el.InputError, match="`name` must be"):
        el.mlflow.log_model(run, name="a/b")
    with pytest.raises(el.InputError, match="extra column"):
        el.mlflow.log_model(run, extra_columns=["colour"])
    assert len(mlflow.search_runs(output_format="list")) == run_count > 0


def test_a_missing_extra_gets_one_sentence(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(EnsembleError, match=r'needs MLflow; run: pip install ".*\[mlflow\]"\.$'):
        el.mlflow.log_model(run)
