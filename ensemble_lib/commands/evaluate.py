"""`ensemble evaluate`: score assignments. The tasks return only sums and counts."""

from collections import Counter
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from ensemble_lib.clustering.selection.criteria import compute_davies_bouldin_from_centres
from ensemble_lib.commands.assignment_pass import RESULT_COLUMNS
from ensemble_lib.commands.previous_assignments import read_assignments
from ensemble_lib.commands.previous_run import IN_MEMORY, PreviousRun
from ensemble_lib.commands.row_weights import WeightColumn
from ensemble_lib.core.arrays import Floats, Ints, divide_or_default
from ensemble_lib.core.errors import InputChangedError, InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.numerics.contingency_scores import (
    compute_ari_from_counts,
    compute_nmi_from_counts,
    find_sparse_matching,
)
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.tasks import limit_to_one_thread
from ensemble_lib.engines.base import Engine
from ensemble_lib.engines.rows import Batches, Rows
from ensemble_lib.engines.store import Location
from ensemble_lib.io.csv_output import format_as_text
from ensemble_lib.io.output import find_output, load_record
from ensemble_lib.io.reading.consistency import require_unchanged
from ensemble_lib.io.reading.input_reader import as_spark_engine
from ensemble_lib.model.feature_model import Model
from ensemble_lib.preprocessing.features.candidate_columns import find_column
from ensemble_lib.preprocessing.features.preparation import transform_batch
from ensemble_lib.preprocessing.sampling.weights import WeightSummary

MAX_CLASSES = 10_000
"""Bounds the distinct values of the truth column, unless twice k is more."""
_WEIGHT = "__weight"
Scores = dict[str, Any]


class _Cells(NamedTuple):
    """The row count and the weight of each (cluster, core, label)."""

    rows: Counter[Any]
    weights: Counter[Any]
    summary: WeightSummary


def evaluate_output(
    engine: Engine, progress: Progress, path: str, truth: str | None, where: str | None
) -> Scores:
    """Return `evaluate_rows` for the OUTPUT at `path`; raise if it is republished meanwhile."""
    output = find_output(engine.resolve_location(path))
    record = load_record(output)

    def check_unchanged() -> None:
        if load_record(output) != record:
            raise InputChangedError.from_evidence(f"another run published {output}")

    with require_unchanged(check_unchanged):
        rows = read_assignments(engine, output, record)
        return evaluate_rows(engine, progress, rows, record, output, truth, where)


def evaluate_rows(
    engine: Engine,
    progress: Progress,
    rows: Rows,
    record: Record,
    origin: PreviousRun | Location,
    truth: str | None,
    where: str | None,
) -> Scores:
    """Return the scores of all assigned rows, with those of `core` and `fringe` rows nested.

    `origin` is the run that assigned `rows`, or its OUTPUT; `truth` is the column of classes. Warns
    if `truth` was a feature, or if the model or its features are unavailable, in which case the DBI
    is None. Scores count rows by the run's row weights, if `rows` have them.
    """
    for warning in engine.prepare_workers():
        progress.warn(warning)
    rows = as_spark_engine(engine).filter_rows(rows, where) if where else rows
    numbers = np.array([entry["cluster"] for entry in record["clusters"]])
    input_names = {new: old for old, new in record["renamed_columns"].items()}
    if truth is not None:
        renamed = {old.casefold(): new for new, old in input_names.items()}
        truth = find_column(renamed.get(truth.casefold(), truth), rows.schema.names)
    is_feature = input_names.get(truth, truth) in record["features"]["used"]
    if is_feature:
        progress.warn(
            f"The truth column {truth!r} was a feature of the fit, so these scores are inflated; "
            "fit again with that column in --exclude."
        )
    weight_column = _find_weight_column(rows, record, progress)
    with progress.time_stage("compare"):
        scores = score_labels(rows, numbers, truth, weight_column)
    output_names = {
        input_names.get(name, name): name
        for name in rows.schema.names
        if name not in RESULT_COLUMNS
    }
    try:
        model = _load_feature_model(engine, record, origin)
        input_types = {old: rows.schema.field(new).type for old, new in output_names.items()}
        features = model.encoder.resolve_columns(pa.schema(input_types))
    except InputError as error:
        progress.warn(f"There is no DBI without the model and its features: {error}")
        dbi_values: list[float | None] = [None] * 3
    else:
        columns = {"__cluster": "cluster", "__core": "core"}
        columns |= {name: output_names[name] for name in features}
        columns |= {_WEIGHT: weight_column.name} if weight_column else {}
        with progress.time_stage("measure"), limit_to_one_thread():
            dbi_values = _compute_davies_bouldin(rows.select(columns), model, numbers)
    for subset, dbi in zip((scores, scores["core"], scores["fringe"]), dbi_values, strict=True):
        subset["dbi"] = dbi
    return scores | ({"truth_was_a_feature": True} if is_feature else {})


def _find_weight_column(rows: Rows, record: Record, progress: Progress) -> WeightColumn | None:
    """Return the run's column of row weights in `rows`; warn if the run did not keep it."""
    if not (name := record.get("weights", {}).get("column")):
        return None
    if (output_name := record["renamed_columns"].get(name, name)) in rows.schema.names:
        return WeightColumn(output_name)
    progress.warn(f"Each row counts once, as the row weights, {name!r}, were not in --keep.")
    return None


def score_labels(
    rows: Rows, numbers: Ints, truth: str | None, weight_column: WeightColumn | None = None
) -> Scores:
    """Return row counts, and with `truth` the ARI, NMI and accuracy, for all, core and fringe rows.

    It takes one pass. `numbers` are the cluster numbers, ascending. Raises InputError without rows,
    or if `truth` has no values or too many.
    """
    max_classes = max(MAX_CLASSES, 2 * len(numbers))

    def merge_counts(left: _Cells, right: _Cells) -> _Cells:
        """Add the counts; raise InputError if they have more than `max_classes` labels."""
        merged = left.rows + right.rows
        if len({label for *_, label in merged} - {None}) > max_classes:
            raise InputError(
                f"Column {truth!r} has over {max_classes:,} values; --truth needs the classes."
            )
        return _Cells(merged, left.weights + right.weights, left.summary.merge(right.summary))

    def count_batch(batch: pa.RecordBatch) -> _Cells:
        weights = weight_column.read(batch) if weight_column else np.ones(len(batch))
        label = pa.repeat("", len(batch)) if truth is None else format_as_text(batch[truth])
        keys = {"cluster": batch["cluster"].cast(pa.int32()), "core": batch["core"], "label": label}
        grouped = pa.table(keys | {"weight": weights}).group_by(list(keys), use_threads=False)
        groups = grouped.aggregate([([], "count_all"), ("weight", "sum")]).to_pylist()
        row_counts, totals = (
            Counter({tuple(map(group.get, keys)): group[name] for group in groups})
            for name in ("count_all", "weight_sum")
        )
        return _Cells(row_counts, totals, WeightSummary.from_weights(weights))

    def count_batches(batches: Batches) -> _Cells:
        return reduce(merge_counts, map(count_batch, batches))

    weight_name = weight_column.name if weight_column else "core"
    columns = list(dict.fromkeys(["cluster", "core", truth or "core", weight_name]))
    cells = rows.summarise(columns, count_batches, merge_counts)
    if not (cells and cells.rows):
        raise InputError("No row meets --where.")
    cells.summary.require_positive_total(weight_name)
    labels = sorted({label for *_, label in cells.rows} - {None})
    if not labels:
        raise InputError(f"Column {truth!r} has no values; --truth needs the classes.")
    class_indices = {label: index for index, label in enumerate(labels)}
    cluster_indices = {number: index for index, number in enumerate(numbers.tolist())}
    counts = [sparse.dok_array((len(numbers), len(labels))) for _ in range(2)]
    row_counts = [0, 0]
    for (cluster, core, label), size in cells.rows.items():
        if cluster is not None and label is not None:
            subset, index = 0 if core else 1, (cluster_indices[cluster], class_indices[label])
            # The ARI counts pairs, so relative weights must be in the unit of one observation.
            counts[subset][index] = cells.weights[cluster, core, label] / cells.summary.unit
            row_counts[subset] += size
    core_counts, fringe_counts = map(sparse.csr_array, counts)
    all_counts = core_counts + fringe_counts
    for table in (core_counts, fringe_counts, all_counts):
        table.sort_indices()  # the order of the cells must not depend on the partitioning
    matching = find_sparse_matching(all_counts)

    def score_contingency(table: sparse.csr_array, row_count: int) -> Scores:
        """Return the row count and, with `truth`, the scores of a clusters × classes table."""
        if truth is None:
            return {"rows": row_count}
        if not table.sum():
            return {"rows": row_count, "ari": None, "nmi": None, "accuracy": None}
        return {
            "rows": row_count,
            "ari": compute_ari_from_counts(table),
            "nmi": compute_nmi_from_counts(table),
            "accuracy": float(table[matching].sum() / table.sum()),
        }

    core_weight = sum(weight for (_, core, _), weight in cells.weights.items() if core)
    return score_contingency(all_counts, sum(row_counts)) | {
        "core_share": core_weight / cells.summary.total,
        "core": score_contingency(core_counts, row_counts[0]),
        "fringe": score_contingency(fringe_counts, row_counts[1]),
    }


def _load_feature_model(engine: Engine, record: Record, origin: PreviousRun | Location) -> Model:
    """Return the model that made the assignments; raise InputError if it is unavailable."""
    if isinstance(origin, PreviousRun):
        return origin.feature_model
    if "fitted" not in record:
        return PreviousRun.load(origin).feature_model
    if record["fitted"] == IN_MEMORY:
        raise InputError("The model of this prediction was not saved.")
    fitted = PreviousRun.load(engine.resolve_location(record["fitted"]))
    if fitted.checksum != record["model_sha256"]:
        raise InputError(f"{record['fitted']} has been fitted again since this prediction.")
    return fitted.feature_model


def _compute_davies_bouldin(rows: Rows, model: Model, numbers: Ints) -> list[float | None]:
    """Return the DBI of all, core and fringe rows; None where under two clusters have rows.

    The columns of `rows` are the cluster, the core flag, the features and any weights. One pass
    finds the centres, and a second the distances to them.
    """
    k = len(numbers)

    def sum_by_group(measure: Callable[[Floats, Ints], Floats]) -> Any:
        """Sum `measure(points, groups)` over 3k groups: the clusters, their cores and fringes."""

        def sum_batches(batches: Batches) -> Any:
            total = 0
            for unfiltered in batches:
                batch = unfiltered.filter(unfiltered[0].is_valid())
                points = transform_batch(model.encoder, model.transformer, batch)[0].points
                clusters = np.searchsorted(numbers, batch[0].cast(pa.int32()).to_numpy())
                offsets = np.where(np.asarray(batch[1]), k, 2 * k)
                weights: Floats = np.ones(len(batch))
                if _WEIGHT in batch.schema.names:
                    weights = WeightColumn(_WEIGHT).read(batch)
                for groups in (clusters, clusters + offsets):
                    entries = weights, (groups, np.arange(len(groups)))
                    total += sparse.csr_array(entries, (3 * k, len(groups))) @ measure(
                        points, groups
                    )
            return total

        return rows.summarise(rows.schema.names, sum_batches, np.add)

    totals = sum_by_group(lambda points, _: np.column_stack([np.ones(len(points)), points]))
    sizes = totals[:, 0]
    centres = divide_or_default(totals[:, 1:], sizes[:, None])
    distances = sum_by_group(
        lambda points, groups: np.linalg.norm(points - centres[groups], axis=1)
    )
    subsets = np.arange(3 * k).reshape(3, k)
    non_empty = (groups[sizes[groups] > 0] for groups in subsets)
    return [
        compute_davies_bouldin_from_centres(centres[groups], distances[groups] / sizes[groups])
        if len(groups) > 1
        else None
        for groups in non_empty
    ]
