"""`ensemble consensus`: fit a consensus of label columns, save it, and assign every row."""

from dataclasses import replace

import pyarrow as pa

from ensemble_lib.commands.assignment_pass import check_output, write_assignments
from ensemble_lib.commands.input_guard import (
    get_checked_rows,
    verify_assigned_rows,
    verify_row_count,
)
from ensemble_lib.commands.job import CommandResult, Job
from ensemble_lib.commands.persistent_settings import (
    apply_default_drift_gate,
    inherit_persistent_settings,
)
from ensemble_lib.commands.previous_assignments import hide_id_column
from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.column_settings import DescribeSettings
from ensemble_lib.core.settings.label_settings import ConsensusSettings, MemberSettings
from ensemble_lib.core.settings.output_settings import RefitSettings
from ensemble_lib.core.tables import Table
from ensemble_lib.fitting.labels.consensus_fit import fit_labels
from ensemble_lib.fitting.refit.inheritance import (
    describe_changed_settings,
    inherit_consensus_settings,
)
from ensemble_lib.fitting.refit.refit_record import (
    AFRESH_REASON,
    RELABELLED_REASON,
    compare_consensus,
)
from ensemble_lib.io.model_directories import save_model
from ensemble_lib.io.reading.consistency import ChecksummedRows, require_unchanged
from ensemble_lib.model.label_model import LabelModel
from ensemble_lib.reporting.history import extend_history


def run_consensus(job: Job) -> CommandResult:
    """Read INPUT, fit or refit its consensus, and stage the model with the assignments."""
    chain_record: Record = {}
    if previous := job.load_previous_run():
        inherited = inherit_consensus_settings(previous.label_model, previous.record, job.given)
        job.given, job.previous_record = previous.read_settings | inherited, previous.record
        chain_record = inherit_persistent_settings(job, previous.record)
        chain_record["history"] = extend_history(previous.record)
    settings = job.resolve_settings(ConsensusSettings)
    source = hide_id_column(job, job.read_input())
    members = job.resolve_settings(MemberSettings)
    with require_unchanged(source.check_unchanged):
        table = get_checked_rows(job, source)
        check_output(job, source)
        described = job.resolve_settings(DescribeSettings).describe
        members = replace(members, exclude=(*members.exclude, *described))
        afresh = job.resolve_settings(RefitSettings).afresh
        model, fit_record = fit_consensus(
            table, settings, members, job.progress, previous=previous, afresh=afresh
        )
        # Members that are run anew renumber their labels, and then the drift means nothing.
        if previous and fit_record["refit_reason"] != RELABELLED_REASON:
            apply_default_drift_gate(job)
        fit_record.setdefault("next_cluster", model.k)
        if job.directories:
            save_model(model, job.directories.staged)
        with verify_assigned_rows(job, table, model.assign) as assign:
            record = write_assignments(job, source, model, assign=assign)
        if isinstance(table, ChecksummedRows):
            verify_row_count(table.row_count, record)
    return CommandResult(record | fit_record | chain_record, model)


def fit_consensus(
    table: Table,
    settings: ConsensusSettings,
    members: MemberSettings,
    progress: Progress,
    *,
    previous: PreviousRun | None = None,
    afresh: bool = False,
    head: pa.Table | None = None,
) -> tuple[LabelModel, Record]:
    """Return the consensus model and its run.json entries, for the command and the function.

    Clusters that match those of `previous` keep their numbers, and unless `afresh` its model is
    the warm start. `head` is as in `build_codebook`.
    """
    if previous is None:
        fit = fit_labels(table, settings, members, progress, head)
        return fit.model, fit.record
    changed = describe_changed_settings(previous.label_model, previous.record, settings)
    reason = AFRESH_REASON if afresh else changed
    fit = fit_labels(table, settings, members, progress, head, previous.label_model, not reason)
    numbers, refit_record = compare_consensus(fit, previous.record, previous.name, reason, progress)
    return fit.model.with_numbers(numbers), fit.record | refit_record
