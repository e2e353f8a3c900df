"""`Run`: the result of `cluster` and `predict`."""

import html
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.api.table_conversion import InputData, collect_table
from ensemble_lib.commands.assignment_pass import RESULT_COLUMNS
from ensemble_lib.commands.engine_choice import open_engine
from ensemble_lib.commands.execution import Outcome
from ensemble_lib.commands.previous_assignments import RunWithAssignments, read_assignments
from ensemble_lib.commands.previous_run import IN_MEMORY, PreviousRun
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.redaction import redact_text
from ensemble_lib.engines.base import Engine
from ensemble_lib.engines.rows import Rows
from ensemble_lib.engines.store import URI, Location
from ensemble_lib.io.model_files import deserialize_model, read_checksum, serialize_model
from ensemble_lib.io.output import REPORT_FILE, read_record
from ensemble_lib.model.assignment.row_assignments import RESULT_SCHEMA
from ensemble_lib.reporting.explanation.records import build_case_expression, get_display_names
from ensemble_lib.reporting.shares import compute_total_share


class Run:
    """A finished job. A notebook shows it as its report."""

    def __init__(self, outcome: Outcome, engine: Engine, data: InputData) -> None:
        self._engine, self._data = engine, data
        self._model, self._render_report = outcome.model, outcome.render_report
        self._assigned_rows, self._location = outcome.assignments, outcome.output
        self.record: dict[str, Any] = outcome.record
        """run.json as a dict."""
        self.output = None if outcome.output is None else str(outcome.output)
        """The output directory, if any."""

    @cached_property
    def assignments(self) -> Any:
        """Each row with its cluster, belief, core and fringe, in the input's table type.

        For a path it is a pandas frame, which is loaded on first use.
        """
        convert = self._data.with_results if self._model else self._data.convert_published
        return convert(self._get_assigned_rows(), self._engine, self.record)

    @property
    def names(self) -> dict[int, str]:
        """Each cluster's name by its number, as `assignments["cluster"].map` takes it."""
        return get_display_names(self.record)

    def rules_sql(self, standard_quotes: bool = False) -> str | None:
        """Return one CASE expression that gives the cluster, or None if no short rule fits.

        It suits Spark SQL or, with `standard_quotes`, DuckDB and PostgreSQL.
        """
        return build_case_expression(self.record, standard_quotes)

    def save_report(self, path: str | PathLike[str]) -> None:
        """Write the report, one self-contained HTML file."""
        Path(path).write_text(self._report, encoding="utf-8")

    def __getstate__(self) -> dict[str, Any]:
        """Return plain values and the model's stored format, which later versions can load too."""
        kind = self._data.kind
        state = {
            "record": self.record,
            "output": self.output,
            "kind": kind,
            "model_files": serialize_model(self._model) if self._model else None,
            "report": self._report,
        }
        if self._data.is_in_memory:
            state["assignments"] = self.assignments
        if self.output is None and kind != "Spark":
            state["rows"] = collect_table(self._get_assigned_rows())
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.record, self.output, self._report = state["record"], state["output"], state["report"]
        self._data, self._assigned_rows = InputData(state["kind"], None), None
        files = state["model_files"]
        self._model = deserialize_model(files, "the pickle") if files else None
        if "assignments" in state:
            self.assignments = state["assignments"]
        if "rows" in state:
            self._assigned_rows = self._engine.from_arrow(state["rows"])

    def __repr__(self) -> str:
        rows, core = self.record["rows"], compute_total_share(self.record, "core")
        return f"<Run: {rows['total']:,} rows in {self.record['k']:,} clusters, {core:.0%} core>"

    def _repr_html_(self) -> str:
        """Return the report in an iframe, which isolates its styles from the notebook."""
        style, page = "width:100%;height:800px;border:0", html.escape(self._report)
        return f'<iframe sandbox title="Report" style="{style}" srcdoc="{page}"></iframe>'

    @cached_property
    def _report(self) -> str:
        """The report's HTML, rendered by the job or else read from OUTPUT."""
        render = self._render_report
        return (
            render() if render else (self._require_own_output() / REPORT_FILE).read_bytes().decode()
        )

    @cached_property
    def _engine(self) -> Engine:
        """The job's engine; after unpickling, one is opened on first use."""
        needs_spark = self._data.kind == "Spark" or URI.match(self.output or "")
        given = {"engine": "spark" if needs_spark else "local"}
        with open_engine(given, None, [], Progress(), stop=False) as engine:
            return engine

    @cached_property
    def _location(self) -> Location | None:
        """OUTPUT's location, resolved on first use after unpickling; None without an OUTPUT."""
        if self.output is None:
            return None
        # Spark would resolve a path without a scheme on its default file system.
        return self._engine.resolve_location(
            self.output if URI.match(self.output) else f"file:{self.output}"
        )

    def _get_assigned_rows(self) -> Rows:
        """Return the assignments from the job's own table, or else read them from OUTPUT.

        Raises InputError if a pickle dropped them, or another run has replaced OUTPUT.
        """
        rows = self._assigned_rows
        is_parquet = self.record["settings"]["output_format"] == "parquet"
        if self.output is None:
            if rows is None:
                raise InputError(
                    "A pickle does not store the rows of a Spark table; run the job with an "
                    "`output`, or call `predict` with this run."
                )
            return rows
        # Recomputing keeps the types of the caller's table, but an input file may have changed.
        # Spark reads Parquet files in no fixed order, which would misalign an in-memory table.
        needs_order = self._data.is_in_memory and self._engine.name == "spark"
        if rows is not None and (needs_order or not (is_parquet or self._data.kind == "path")):
            return rows
        rows = read_assignments(self._engine, self._require_own_output(), self.record)
        return rows if is_parquet else _restore_result_types(rows)

    def _to_previous_run(self) -> PreviousRun:
        """Return this run's model and record for a later job; a prediction names its fit."""
        if (model := self._model) is None:
            return PreviousRun.load(self._require_own_output())
        if "fitted" in self.record:
            name, checksum = self.record["fitted"], self.record["model_sha256"]
        else:
            name = redact_text(self.output or IN_MEMORY)
            checksum = read_checksum(serialize_model(model))
        return RunWithAssignments(name, model, checksum, self.record, self._get_rows_on_engine)

    def _get_rows_on_engine(self, engine: Engine) -> Rows:
        """Return the assignments as rows of `engine`, which may differ from this run's."""
        rows = self._get_assigned_rows()
        return rows if engine.name == self._engine.name else engine.from_arrow(collect_table(rows))

    def _require_own_output(self) -> Location:
        """Return OUTPUT's location; raise InputError if it no longer holds this run."""
        output = self._location
        if output is None or read_record(output) != self.record:
            raise InputError(f"{output} no longer holds this run; a later one has replaced it.")
        return output


def _restore_result_types(rows: Rows) -> Rows:
    """Cast the result columns back to `RESULT_SCHEMA`: CSV and XLSX store `fringe` as text."""

    def cast_results(batch: pa.RecordBatch) -> pa.RecordBatch:
        items = pc.utf8_trim(batch["fringe"], "[]")
        non_empty = pc.if_else(pc.equal(items, ""), None, items)
        fringe = pc.split_pattern(non_empty, ",").fill_null([])
        parsed = batch.set_column(RESULT_COLUMNS.index("fringe"), "fringe", fringe)
        return parsed.cast(RESULT_SCHEMA, safe=False)

    names = rows.schema.names
    extended = rows.extend(
        RESULT_COLUMNS,
        cast_results,
        RESULT_SCHEMA,
        {n: n for n in names if n not in RESULT_COLUMNS},
    )
    return extended.select({name: name for name in names})
