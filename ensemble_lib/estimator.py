"""The scikit-learn estimator. It runs in this process, and never imports pyspark."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import reduce
from inspect import signature
from itertools import accumulate
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from ensemble_lib.clustering.methods.recipe import Recipe
from ensemble_lib.commands import hint_column, row_weights
from ensemble_lib.commands.groups import group_settings
from ensemble_lib.commands.groups.grouped_fit import create_fit_job
from ensemble_lib.commands.repeated_ids import REQUESTED_REASONS
from ensemble_lib.commands.row_weights import WeightColumn
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.core.settings.parameter_names import (
    SCIKIT_LEARN_NAMES,
    get_parameter_declarations,
    translate_flags_in_errors,
)
from ensemble_lib.core.tables import MemoryTable
from ensemble_lib.core.tasks import ThreadRunner, limit_to_one_thread
from ensemble_lib.io.arrow_frames import make_unique_name
from ensemble_lib.io.frames import (
    convert_pandas_frame,
    convert_to_frame,
    has_column_names,
    predict_small_frame,
    read_named_table,
)
from ensemble_lib.io.matrices import (
    PositionalModel,
    build_positional_names,
    convert_matrix,
    get_vector_size,
    infer_matrix_column_names,
)
from ensemble_lib.io.pickled_estimator import decode_state, encode_state, read_pickled_state
from ensemble_lib.io.saved_estimator import get_reusable_settings, load_estimator, save_estimator
from ensemble_lib.model.assignment.assigner import MAX_SMALL_BATCH_ROWS
from ensemble_lib.model.drift_counter import DriftCounter
from ensemble_lib.model.group_drift_counter import GroupDriftCounter
from ensemble_lib.model.group_keys import format_group_label
from ensemble_lib.model.grouped_model import FeatureModel, GroupedModel
from ensemble_lib.model.level_mapping import list_level_names
from ensemble_lib.model.monitoring.column_drift import (
    format_changes,
    select_drifted_columns,
)
from ensemble_lib.preprocessing.features.candidate_columns import find_column, find_columns
from ensemble_lib.preprocessing.sampling.weights import WeightSummary
from ensemble_lib.reporting.explanation.records import build_case_expression

MAX_LISTED_COLUMNS = 10
"""The number of unused columns that a warning names."""

_DECLARATIONS = get_parameter_declarations(SCIKIT_LEARN_NAMES, FitSettings, ColumnSettings)
_CHECK_ARRAY_OPTIONS: dict[str, Any] = {
    "accept_sparse": "csr",
    "dtype": [np.float64, np.float32],
    # scikit-learn 1.6 renamed force_all_finite.
    next(name for name in signature(check_array).parameters if name.endswith("_all_finite")): False,
}


class EnsembleClustering(ClusterMixin, BaseEstimator):
    """A cluster ensemble, which gives every row a cluster, a belief and a core or fringe status.

    X is a matrix (dense, sparse or of objects), a pandas, Polars or Arrow frame, or a Series of
    vectors; NaN is a missing value. Time is linear in the number of rows.

    Attributes
    ----------
    labels_, belief_, core_ : one entry per row; a row with no value has the label -1.
    fringe_ : per row, an array of the clusters whose fringe contains it, by falling support.
    levels_ : rows × levels, coarsest first; it has no columns without `levels`.
    n_clusters_ : the number of clusters found.
    clusters_ : the cluster number of each column of `predict_proba` and row of `cluster_centers_`.
    cluster_centers_ : each cluster's mean of the encoded features, unscaled.
    cluster_names_ : a short description of each of `clusters_`.
    rules_sql_ : one SQL CASE expression that gives the cluster; None if no short rule fits.
    summary_ : the fit's record, as in run.json; its `clusters` hold each one's name, rule,
        stability and, with `describe`, profile.

    Parameters
    ----------
    n_jobs : the number of threads; None is one and -1 all cores. It never changes the result.
    """

    __doc__ = (__doc__ or "").rstrip() + "".join(
        f"\n    {name} : {declaration.accepted_values}. {declaration.help}"
        for name, declaration in _DECLARATIONS.items()
    )

    # Written out for type checkers; a test keeps it equal to the settings' declarations.
    def __init__(
        self,
        n_clusters: int | Literal["auto"] = "auto",
        *,
        min_k: int = 2,
        max_k: int = 500,
        random_state: int | np.random.RandomState | None = 0,
        core_belief: float = 0.8,
        fringe_floor: float = 0.05,
        min_cluster_size: float = 0,
        max_cluster_size: float = 0,
        method: Literal["auto", "bcesf", "bcesf-sc", "bcesf-dc", "twce", "tsec"] | Recipe = "auto",
        levels: int | Sequence[int | str] | Literal["auto"] = (),
        noise: bool = False,
        units: int | Literal["auto", "all"] = "auto",
        scaling: Literal["auto", "robust", "minmax", "standard", "none"] = "auto",
        distance: Literal["euclidean", "cosine", "haversine"] = "euclidean",
        n_members: int | None = None,
        neighbours: int = 7,
        fusion: Literal["discounted", "paper", "votes"] | None = None,
        selection_units: int = 500,
        density_quantile: float = 0.02,
        missing: Sequence[str | float] = (),
        describe: Sequence[str] = (),
        row_weight: str | None = None,
        features: Sequence[str] = (),
        exclude: Sequence[str] = (),
        categorical: Sequence[str] = (),
        ordinal: Mapping[str, Sequence[str | float]] | None = None,
        tags: Sequence[str] = (),
        text: Sequence[str] = (),
        text_model: str = "minishlab/potion-base-8M",
        feature_weight: Mapping[str, float] | None = None,
        hints: str | None = None,
        group_by: Sequence[str] = (),
        n_jobs: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.min_k = min_k
        self.max_k = max_k
        self.random_state = random_state
        self.core_belief = core_belief
        self.fringe_floor = fringe_floor
        self.min_cluster_size = min_cluster_size
        self.max_cluster_size = max_cluster_size
        self.method = method
        self.levels = levels
        self.noise = noise
        self.units = units
        self.scaling = scaling
        self.distance = distance
        self.n_members = n_members
        self.neighbours = neighbours
        self.fusion = fusion
        self.selection_units = selection_units
        self.density_quantile = density_quantile
        self.missing = missing
        self.describe = describe
        self.row_weight = row_weight
        self.features = features
        self.exclude = exclude
        self.categorical = categorical
        self.ordinal = ordinal
        self.tags = tags
        self.text = text
        self.text_model = text_model
        self.feature_weight = feature_weight
        self.hints = hints
        self.group_by = group_by
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster X. A row of weight w counts as w copies of it; y is ignored."""
        with translate_flags_in_errors(SCIKIT_LEARN_NAMES):
            self._fit_attributes(X, sample_weight)
        for warning in self.summary_["warnings"]:
            warnings.warn(warning, stacklevel=2)
        return self

    def predict(self, X: Any) -> Ints:
        """Return each row's cluster, or -1 if it has none. A frame's columns match by name."""
        check_is_fitted(self, "model_")
        if (labels := predict_small_frame(self.model_, X)) is not None:
            return labels
        return _get_labels(self._assign_with_drift_check(X))

    def assign(self, X: Any) -> Any:
        """Return a pandas frame of cluster, belief, core, fringe and levels, with X's index."""
        assignments = self._assign_with_drift_check(X)
        frame = assignments.select(["cluster", "belief", "core", "fringe"]).to_pandas()
        for name in ("cluster", *list_level_names(len(self.model_.levels))):
            frame[name] = _get_labels(assignments, name)
        return frame.set_axis(X.index) if hasattr(X, "iloc") else frame

    def support(self, X: Any) -> Floats:
        """Return the support, rows × `clusters_`. A row's maximum is its belief."""
        adapter, rows = self._convert_input(X, read_named_table(X))
        parts = self._map_batches(lambda batch, _: adapter.compute_support(batch), rows)
        support = np.concatenate(parts)
        return support[:, np.argsort(self.model_.numbers)]

    def predict_proba(self, X: Any) -> Floats:
        """Return `support` with each row's remainder shared equally, so that rows sum to 1.

        With `group_by`, only the clusters of the row's group share it, if the row has any support.
        """
        # scikit-learn's checks expect a classifier wherever this method takes a sparse matrix.
        if hasattr(X, "tocsr"):
            raise InputError("predict_proba takes no sparse matrix; call support(X) instead.")
        support = self.support(X)
        remainder = 1 - support.sum(axis=1, keepdims=True)
        is_candidate = np.ones((1, support.shape[1]), bool)
        if isinstance(model := self.model_, GroupedModel):
            groups = model.cluster_groups[np.argsort(model.numbers)]
            is_candidate = groups == groups[support.argmax(axis=1), None]
            is_candidate |= ~support.any(axis=1, keepdims=True)
        support += np.maximum(remainder, 0) * is_candidate / is_candidate.sum(axis=1, keepdims=True)
        return support / support.sum(axis=1, keepdims=True)

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model, cluster names, centres, rules and summary to the directory `path`.

        `load`, the command and `ensemble_lib.ml` all read the model there.
        """
        check_is_fitted(self)
        save_estimator(self.model_, vars(self), Path(path), overwrite)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Load an estimator from a saved directory, the command's OUTPUT, or a pickle file.

        A directory is never unpickled. A file may name only the classes that a pickled
        estimator holds, and may come from a version whose internal classes have since moved.
        """
        path = Path(path)
        if path.is_file():
            estimator = cls()
            estimator.__setstate__(read_pickled_state(path))
            return estimator
        model, attributes = load_estimator(path)
        settings = get_reusable_settings(model)
        parameters = {SCIKIT_LEARN_NAMES.get(name, name): value for name, value in settings.items()}
        estimator = cls(**{name: parameters[name] for name in _DECLARATIONS if name in parameters})
        matrix_names, size = infer_matrix_column_names(model), _get_vector_width(model)
        names = matrix_names or model.encoder.columns
        estimator._set_model(model, names, size or len(names), has_names=not (matrix_names or size))
        estimator.__dict__.update(attributes)
        return estimator

    def __getstate__(self) -> dict[str, Any]:
        """Return the state with the model in its stored format, which later versions can load."""
        return encode_state(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of an earlier version lacks the parameters that were added since.
        super().__setstate__(vars(EnsembleClustering()) | decode_state(state))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def _more_tags(self) -> dict[str, bool]:
        """Return the tags for scikit-learn before 1.6."""
        return {"allow_nan": True}

    def _fit_attributes(self, X: Any, sample_weight: Any) -> None:
        """Fit the model, assign the rows of X, and set every fitted attribute."""
        values = self._validate_settings()
        rows = convert_pandas_frame(X) if has_column_names(X) else read_named_table(X)
        has_names = rows is not None
        if not has_names and (frame := convert_to_frame(X)) is not None:
            rows = convert_pandas_frame(frame)
        if rows is not None:
            width = rows.num_columns
        else:
            X = check_array(X, estimator=self, **_CHECK_ARRAY_OPTIONS)
            rows, width = convert_matrix(X), X.shape[1]
            reserved = values["row_weight"], values["hints"], *values["group_by"]
            unused = (*values["exclude"], *values["describe"], *reserved)
            excluded = find_columns(filter(None, unused), rows.column_names)
            if not values["features"]:
                values["features"] = [name for name in rows.column_names if name not in excluded]
        names, weight_column = rows.column_names, None
        if sample_weight is not None:
            if values["row_weight"]:
                raise InputError("Both sample_weight and row_weight are set; choose one.")
            weight_column = make_unique_name("sample_weight", map(str.strip, names), "_")
            weights = _validate_weights(sample_weight, rows.num_rows)
            rows = rows.append_column(weight_column, [weights])

        runner, progress = self._create_runner(), Progress()
        table = MemoryTable(rows, runner)
        job = create_fit_job(table, values, runner, progress, weight_column)

        def assign_with_model(model: Any) -> pa.Table:
            """Set the attributes of `model`, and return its assignments of the rows."""
            if not has_names and names == build_positional_names(len(names)):
                model = replace(model, encoder=replace(model.encoder, matrix_width=width))
            input_width = width if has_names else _get_vector_width(model) or width
            self._set_model(model, names, input_width, has_names)
            with progress.time_stage("assign"):
                return self._assign_rows(*self._match_columns_by_name(rows))

        is_grouped = bool(values["group_by"])  # each group searches for rare clusters by itself
        fit = job.fit_model() if is_grouped else job.fit_model(defers_search=True)
        assignments = assign_with_model(fit.model)
        if not is_grouped and job.has_missed_clusters(fit, rows, assignments):
            progress.warnings.clear()
            fit = job.fit_model()
            assignments = assign_with_model(fit.model)
        self._set_assignments(assignments)
        _warn_of_unused_columns(fit.record["features"]["left_out"], progress)
        self.cluster_centers_, self.summary_ = job.build_summary(fit, SCIKIT_LEARN_NAMES)
        self.cluster_names_ = [cluster["name"] for cluster in self.summary_["clusters"]]
        self.rules_sql_ = build_case_expression(self.summary_)

    def _validate_settings(self) -> dict[str, Any]:
        """Return parsed parameters by setting name; a non-integer `random_state` draws a seed."""
        values = {}
        for name, declaration in _DECLARATIONS.items():
            value = getattr(self, name)
            if name == "random_state" and not isinstance(value, Integral):
                value = check_random_state(value).randint(2**31)
            if not (name == "method" and callable(value)):
                value = replace(declaration, name=name).parse_value(value)
            values[declaration.name] = value
        return values

    def _create_runner(self) -> ThreadRunner:
        """Return a task runner with `n_jobs` threads."""
        return ThreadRunner(effective_n_jobs(self.n_jobs))

    def _set_model(
        self, model: FeatureModel, names: list[str], width: int, has_names: bool
    ) -> None:
        """Set the attributes that describe the model and its input.

        `names` are all input columns, used or not; `has_names` is False if they were generated.
        """
        self.model_, self._column_names, self.n_features_in_ = model, names, width
        self.clusters_ = np.sort(model.numbers)
        self.n_clusters_ = model.cluster_count
        if has_names:
            self.feature_names_in_ = np.array(names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_

    def _set_assignments(self, assignments: pa.Table) -> None:
        """Set the attributes that have one entry per training row."""
        level_names = list_level_names(len(self.model_.levels))
        self.labels_ = _get_labels(assignments)
        self.levels_ = np.empty((assignments.num_rows, len(level_names)), np.int32)
        for index, name in enumerate(level_names):
            self.levels_[:, index] = _get_labels(assignments, name)
        self.belief_, self.core_, self.fringe_ = (
            np.array(assignments[name].to_numpy()) for name in ("belief", "core", "fringe")
        )

    def _convert_input(self, X: Any, table: pa.Table | None) -> tuple[PositionalModel, pa.Table]:
        """Return the model adapted to X's columns, and X as a table.

        `table` is `read_named_table(X)`, as a stream can be read only once.
        Columns match by name if X has names and either the fit had names too or X has all the
        model's; otherwise by position, among all input columns of the fit or the used ones.
        """
        check_is_fitted(self)
        model, has_names = self.model_, hasattr(self, "feature_names_in_")
        used = model.encoder.columns
        if table is not None or has_column_names(X):
            available = [str(name) for name in X.columns] if table is None else table.column_names
            if has_names or set(used) <= set(available):
                names = [find_column(name, available) for name in used]
                rows = convert_pandas_frame(X, names) if table is None else table
                return self._match_columns_by_name(rows)
            X = X if table is None else table.to_pandas(ignore_metadata=True)
        if (frame := convert_to_frame(X)) is not None:
            names = self._column_names if frame.shape[1] == len(self._column_names) else used
            return PositionalModel(model, names), convert_pandas_frame(frame)
        X = check_array(X, estimator=self, **_CHECK_ARRAY_OPTIONS)
        size = _get_vector_width(model)
        if X.shape[1] == self.n_features_in_ and not size:
            return PositionalModel(model, self._column_names), convert_matrix(X)
        expected_width = size or (len(used) if has_names else None)
        if X.shape[1] != expected_width:
            raise InputError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return PositionalModel(model, used), convert_matrix(X)

    def _match_columns_by_name(self, rows: pa.Table) -> tuple[PositionalModel, pa.Table]:
        """Return the model's adapter and the columns of `rows` that it reads, in its order."""
        encoder = self.model_.encoder
        features = rows.select(encoder.resolve_columns(rows.schema))
        return PositionalModel(self.model_, encoder.columns), features

    def _assign_with_drift_check(self, X: Any) -> pa.Table:
        """Return the assignments of X, with a warning if more than a few rows have drifted."""
        table = read_named_table(X)
        adapter, rows = self._convert_input(X, table)
        if rows.num_rows <= MAX_SMALL_BATCH_ROWS:
            return self._assign_rows(adapter, rows)
        # Only the drift since the fit is reported.
        counter: Any
        if isinstance(self.model_, GroupedModel):
            counter = GroupDriftCounter(self.model_, has_reference=False)
        elif counter := DriftCounter.from_model(self.model_):
            counter = replace(counter, reference=None)
        else:
            return self._assign_rows(adapter, rows)
        weights = self._read_drift_weights(X, rows if table is None else table)
        counts = [counter.create_empty()]

        def assign_batch(batch: pa.RecordBatch, start: int) -> pa.RecordBatch:
            batch_weights = None if weights is None else weights[start : start + batch.num_rows]
            observer = counter.create_observer(batch, batch_weights, counts.append)
            return adapter.assign(batch, observer)

        assignments = pa.Table.from_batches(self._map_batches(assign_batch, rows))
        if changes := _describe_drift(counter, reduce(counter.merge_counts, counts)):
            warnings.warn(f"The rows have drifted since the fit: {changes}.", stacklevel=3)
        return assignments

    def _read_drift_weights(self, X: Any, rows: pa.Table) -> Floats | None:
        """Return X's weights in observations; None unless it has the fit's column, with valid ones.

        `rows` is X as a table, unless X is a pandas frame. Weights serve only the drift warning,
        so they cannot fail a prediction.
        """
        if not (name := self.model_.settings.get("row_weight")):
            return None
        with suppress(InputError):
            if has_column_names(X):
                rows = convert_pandas_frame(X, [find_column(name, list(map(str, X.columns)))])
            if column := WeightColumn.resolve(name, rows.schema):
                weights = column.read(rows)
                return weights / WeightSummary.from_weights(weights).unit
        return None

    def _assign_rows(self, adapter: PositionalModel, rows: pa.Table) -> pa.Table:
        """Return the assignments of `rows`."""
        batches = self._map_batches(lambda batch, _: adapter.assign(batch), rows)
        return pa.Table.from_batches(batches)

    def _map_batches(
        self, function: Callable[[pa.RecordBatch, int], Any], rows: pa.Table
    ) -> list[Any]:
        """Call `function` with each batch and the index of its first row, on `n_jobs` threads."""
        if not rows.num_rows:
            raise InputError("The input has no rows.")
        batches = MemoryTable(rows).to_batches(rows.column_names)
        tasks = list(zip(batches, accumulate(map(len, batches), initial=0), strict=False))
        # Finding the libraries to limit takes longer than assigning a few rows.
        limit = limit_to_one_thread() if rows.num_rows > MAX_SMALL_BATCH_ROWS else nullcontext()
        with limit, translate_flags_in_errors(SCIKIT_LEARN_NAMES):
            return self._create_runner().map(lambda _, task: function(*task), tasks, None)


def _get_vector_width(model: FeatureModel) -> int | None:
    """Return the vector's length if `model` reads nothing else, not even a group key; else None."""
    return get_vector_size(model) if len(model.encoder.columns) == 1 else None


def _describe_drift(counter: DriftCounter | GroupDriftCounter, counts: Any) -> str:
    """Describe the drifted columns, of the group with the highest drift if any; "" if none has."""
    if isinstance(counter, DriftCounter):
        return format_changes(select_drifted_columns(counter.compare_counts(counts).since_fit))
    changes = {index: counter.compare_group(index, counts).since_fit for index in counts}
    drifted = [index for index in changes if select_drifted_columns(changes[index])]
    if not drifted:
        return ""
    worst = max(drifted, key=lambda index: max(each.drift for each in changes[index].values()))
    label = format_group_label(counter.model.encoder.key_columns, counter.model.groups[worst].key)
    return f"in the group {label!r}, {format_changes(select_drifted_columns(changes[worst]))}"


def _validate_weights(sample_weight: Any, n_rows: int) -> Floats:
    """Return `sample_weight` as floats; raise unless it is finite and of shape (n_rows,)."""
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (n_rows,):
        raise InputError(f"sample_weight has shape {weights.shape}; give one weight for each row.")
    return weights


def _get_labels(assignments: pa.Table, column: str = "cluster") -> Ints:
    """Return a column of cluster numbers as a writable array, with -1 for null."""
    return np.array(assignments[column].fill_null(-1).to_numpy())


def _warn_of_unused_columns(reasons: dict[str, str], progress: Progress) -> None:
    """Warn of the columns that were omitted automatically; the command prints these instead."""
    requested = (
        *REQUESTED_REASONS,
        row_weights.LEFT_OUT_REASON,
        hint_column.LEFT_OUT_REASON,
        group_settings.LEFT_OUT_REASON,
    )
    unused = [f"{name!r} ({reason})" for name, reason in reasons.items() if reason not in requested]
    if len(unused) > MAX_LISTED_COLUMNS:
        unused = [*unused[:MAX_LISTED_COLUMNS], "…"]
    if unused:
        progress.warn(
            f"Not used as features: {', '.join(unused)}; choose with `features` or `exclude`."
        )
