"""`ensemble predict`: assign rows with a saved model."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa

from ensemble_lib.commands.assignment_pass import (
    check_output,
    resolve_weight_column,
    write_assignments,
)
from ensemble_lib.commands.groups.group_records import (
    inherit_group_explanations,
    merge_group_totals,
    report_group_warnings,
    summarise_drift,
    summarise_verdicts,
)
from ensemble_lib.commands.job import CommandResult, Job
from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.column_settings import WeightSettings
from ensemble_lib.engines.rows import Batches
from ensemble_lib.fitting.refit.drift import measure_drift, warn_of_drift
from ensemble_lib.io.output import find_output, load_record
from ensemble_lib.io.reading.consistency import require_unchanged
from ensemble_lib.io.reading.source import Source
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.model.drift_counter import (
    ColumnChanges,
    DriftCounter,
)
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.group_drift_counter import GroupDriftCounter
from ensemble_lib.model.grouped_model import GroupedModel
from ensemble_lib.model.label_model import LabelModel
from ensemble_lib.model.monitoring.verdict import build_verdict
from ensemble_lib.preprocessing.features.candidate_columns import find_column
from ensemble_lib.reporting.explanation.records import (
    extract_inherited_explanations,
    get_cluster_names,
)
from ensemble_lib.reporting.group_runs import list_group_runs
from ensemble_lib.reporting.shares import get_cluster_weight, get_totals


def run_predict(job: Job) -> CommandResult:
    """Assign INPUT with the fitted model, and measure its drift from the model's baseline."""
    fitted, previous = job.request.fitted, job.request.previous
    if not isinstance(fitted, PreviousRun):
        fitted = PreviousRun.load(find_output(job.engine.resolve_location(str(fitted))))
    if isinstance(previous, PreviousRun):
        job.previous_record = previous.record
    elif previous is not None and (output := job.locate_previous_output(previous)):
        job.previous_record, job.continues_output = load_record(output), False
    job.previous_record = job.previous_record or fitted.record
    job.given, model = fitted.read_settings | dict(job.given), fitted.model

    text_columns = tuple(fitted.record.get("read", {}).get("categorical", ()))
    source = job.read_input(text_columns, fitted.decimal_mark)
    features = model.encoder.resolve_columns(source.rows.schema)
    _inherit_weight_column(job, source, fitted)
    with require_unchanged(source.check_unchanged):
        check_output(job, source, bool(model.levels))
        job.inherited_names = get_cluster_names(fitted.record)
        if isinstance(model, GroupedModel):
            record = _predict_groups(job, source, model, fitted.record)
            features = features[len(model.encoder.key_columns) :]
        else:
            record = _predict_rows(job, source, model, fitted.record)
    record |= {
        "fitted": fitted.name,
        "model_sha256": fitted.checksum,
        "features": {"used": features, "left_out": {}}
        | _select_keys(fitted.record.get("features", {}), "uninformative", "weights"),
    }
    return CommandResult(record, model)


def _predict_rows(job: Job, source: Source, model: Model | LabelModel, fitted: Record) -> Record:
    """Assign the rows with the model of the run `fitted`; return the record with the drift."""
    counter = DriftCounter.from_model(model) if isinstance(model, Model) else None
    explanations = partial(extract_inherited_explanations, fitted)
    record, counts = _assign_and_count(job, source, model, counter, explanations)
    changes = counter.compare_counts(counts, _get_row_count_factor(record)) if counter else None
    return record | _compare_with_baseline(record, model, changes, fitted, job.progress)


def _predict_groups(job: Job, source: Source, model: GroupedModel, fitted: Record) -> Record:
    """As `_predict_rows`, with the drift and the verdict of each group that has rows."""
    counter, explanations = GroupDriftCounter(model), inherit_group_explanations(model, fitted)
    record, counts = _assign_and_count(job, source, model, counter, lambda: explanations)
    record = merge_group_totals(record, job.progress)
    groups = record["groups"]
    for index, run in enumerate(list_group_runs(record)):
        if get_totals(run)["total"] and (group_model := model.get_group_model(index)):
            progress = Progress()
            changes = counter.compare_group(index, counts, _get_row_count_factor(run))
            groups[index] |= _compare_with_baseline(run, group_model, changes, run, progress)
            groups[index]["warnings"] = progress.warnings
    report_group_warnings(groups, job.progress)
    return record | summarise_drift(groups) | {"verdict": summarise_verdicts(groups)}


def _compare_with_baseline(
    record: Record,
    model: Model | LabelModel,
    changes: ColumnChanges | None,
    fitted: Record,
    progress: Progress,
) -> Record:
    """Return the `drift` and `verdict` of the rows that `record` counts; warn of drift."""
    totals = get_totals(record)
    size_by_number = {entry["cluster"]: get_cluster_weight(entry) for entry in record["clusters"]}
    sizes = np.array([size_by_number[number] for number in model.numbers.tolist()], float)
    assigned_weight = sizes.sum()
    outlier_share = min(totals["far"] / (assigned_weight + totals["noise"] or 1), 1)
    row_count = record["weights"]["observations"] if "weights" in record else totals["total"]
    drift = measure_drift(model, sizes, record["belief"]["mean"], outlier_share, changes, row_count)
    warn_of_drift(drift, progress)
    core_share = totals["core"] / (assigned_weight or 1)
    baseline = model.baseline
    is_k_guessed = baseline.is_k_guessed or not fitted.get("k_choice", {}).get("clear", True)
    has_members = not isinstance(getattr(model, "assigner", None), CentroidAssigner)
    verdict = build_verdict(
        baseline.cluster_count, core_share, baseline.contrast, is_k_guessed, has_members
    )
    return {"drift": drift, "verdict": verdict}


def _get_row_count_factor(record: Record) -> float:
    """Return the number of observations for each unit of the row weights in `record`."""
    weights = record.get("weights")
    return weights["observations"] / weights["total"] if weights else 1


def _select_keys(record: Record, *keys: str) -> Record:
    return {key: record[key] for key in keys if key in record}


def _inherit_weight_column(job: Job, source: Source, fitted: PreviousRun) -> None:
    """Use the fit's weight column unless the job names one; warn if INPUT does not have it."""
    if "row_weight" not in job.given and (name := fitted.weight_column):
        try:
            job.given = {"row_weight": find_column(name, source.rows.schema.names), **job.given}
        except InputError:
            job.progress.warn(
                f"The fit was weighted by {name!r}, which the input lacks, so shares and drift "
                "count each row once; --row-weight names another column."
            )
    job.resolve_settings(WeightSettings)  # recorded in run.json


def _assign_and_count(
    job: Job, source: Source, model: Any, counter: Any, get_explanations: Callable[[], Record]
) -> tuple[Record, Any]:
    """Run the assignment pass; return its record, and the counts of the model's drift `counter`."""
    run_pass = partial(write_assignments, job, source, model, get_explanations=get_explanations)
    if counter is None:
        return run_pass(), None
    weight_column, empty = resolve_weight_column(job, source), counter.create_empty()
    merge = counter.merge_counts

    def read_weights(batch: pa.RecordBatch) -> Floats | None:
        return weight_column.read(batch) if weight_column else None

    def count_batches(batches: Batches) -> Any:
        return reduce(merge, (counter.count_batch(b, read_weights(b)) for b in batches), empty)

    if job.directories and (total := job.engine.create_accumulator(empty, merge)):
        record = run_pass(
            assign=lambda batch: model.assign(
                batch, counter.create_observer(batch, read_weights(batch), total.add)
            )
        )
        return record, total.value
    record = run_pass()  # without an accumulator, the distributions take a second pass
    columns = model.encoder.resolve_columns(source.rows.schema)
    if weight_column and weight_column.name not in columns:
        columns = [*columns, weight_column.name]
    return record, source.rows.summarise(columns, count_batches, merge) or empty
