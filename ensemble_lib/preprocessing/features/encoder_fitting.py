"""Fitting of the encoder: which columns are features, and which coder each gets."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Floats, sum_by_group
from ensemble_lib.core.errors import InputError, InsufficientDataError
from ensemble_lib.core.numerics.groups import find_distinct_rows
from ensemble_lib.core.quoting import format_truncated_list
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.preprocessing.features.candidate_columns import (
    ColumnSelection,
    build_no_features_error,
    extract_field,
    select_columns,
)
from ensemble_lib.preprocessing.features.coders import (
    MAX_UNREDUCED_SIZE,
    Coder,
    NumberCoder,
    VectorCoder,
)
from ensemble_lib.preprocessing.features.derived_features import find_derived_features
from ensemble_lib.preprocessing.features.duplicate_features import find_duplicate_features
from ensemble_lib.preprocessing.features.encoding import Encoder
from ensemble_lib.preprocessing.features.identifiers import ID
from ensemble_lib.preprocessing.features.optimal_scaling import learn_level_positions
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.projection import (
    MAX_UNPROJECTED_WIDTH,
    choose_dimension_count,
)
from ensemble_lib.preprocessing.features.sentinels import detect_missing_sentinels
from ensemble_lib.preprocessing.features.type_inference import (
    InferredType,
    SampledColumn,
    infer_column_type,
)
from ensemble_lib.preprocessing.features.wide_vectors import (
    Components,
    fit_components,
    have_unit_length,
)
from ensemble_lib.preprocessing.sampling.sample import compute_row_limit
from ensemble_lib.preprocessing.sampling.sample_sizes import compute_sample_sizes
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample

MAX_LEVEL_COLUMNS = 10_000
"""The maximum number of indicator columns of all categories together."""
_MAX_LISTED_NAMES = 6
_MAX_SPARSE_DENSITY = 0.2
"""A vector column is sparse if a smaller share of its entries is non-zero."""


class EncoderFit(NamedTuple):
    encoder: Encoder
    left_out: dict[str, str]
    """The reason for each column of the table that is not a feature."""
    warnings: list[str]
    suspected_kinds: dict[str, str]
    """For each feature that may not be a measurement, its suspected kind, such as "an id"."""
    duplicates: dict[str, str]
    """The original of each copy or derived feature, which is excluded or, if named, has weight 0.
    """
    sentinels: dict[str, list[str]]
    """For each feature, the detected sentinels that are treated as missing values."""
    values: Floats
    """The distinct encoded rows that have a value, in an order independent of other columns."""
    weights: Floats


def fit_encoder(
    rows: pa.Table,
    weights: Floats,
    settings: ColumnSettings,
    schema: pa.Schema,
    fit: FitSettings | None = None,
    implied_columns: Collection[str] = (),
) -> EncoderFit:
    """Select the feature columns and fit a coder to each.

    `rows` are distinct rows of the candidate columns, `weights` the number of table rows that each
    represents, and `schema` is that of the whole table. `implied_columns` is as in `FitContext`.
    The result also holds the distinct encoded rows, and the warnings about sentinels and
    duplicates. Raises InputError if no feature is usable or all weights are 0.
    """
    fit = fit or FitSettings()
    selection = select_columns(schema, settings)
    named = set(selection.named)
    implied = {name.casefold() for name in implied_columns}
    columns = {
        name: SampledColumn(
            name,
            extract_field(rows[source.column], source.column, source.path),
            weights,
            settings.missing,
            named=name in named,
            allows_contacts=name in named and name.casefold() not in implied,
        )
        for name, source in selection.candidates.items()
    }
    inferred_types = {
        name: infer_column_type(column, selection, settings.text_model)
        for name, column in columns.items()
    }
    used = _select_coders(inferred_types, named, single_column=len(schema) == 1)
    reasons = selection.left_out | {
        name: str(inferred.exclusion_reason)
        for name, inferred in inferred_types.items()
        if name not in used
    }
    if not used:
        raise build_no_features_error(_sort_by_schema(reasons, schema))
    coders = [_complete_coder(coder, columns[name], selection, fit) for name, coder in used.items()]
    encoder = Encoder(coders, settings.missing)
    rows, weights = _subsample_to_memory_limit(encoder, rows, weights, fit)
    values, row_weights = _encode_distinct_rows(encoder, rows, weights)

    sentinels = _detect_sentinels_by_feature(encoder, values, row_weights)
    if sentinels and not settings.missing:
        coders = [replace(coder, missing=tuple(sentinels.get(coder.name, ()))) for coder in coders]
        values, row_weights = _encode_distinct_rows(Encoder(coders), rows, weights)

    # Cosine, haversine and unscaled distances are the user's choice, so duplicates stay.
    keeps_geometry = fit.distance != "euclidean" or fit.scaling == "none"
    suspected = {name for name, inferred in inferred_types.items() if inferred.suspected_kind}
    copies, derived = (
        ({}, {}) if keeps_geometry else _find_duplicates(encoder, values, selection, suspected)
    )
    duplicates = copies | derived
    relations = {
        name: f"{'repeats' if name in copies else 'follows from'} {original!r}"
        for name, original in duplicates.items()
    }
    reasons |= {name: relations[name] for name in relations.keys() - named}
    coders = [replace(coder, weight=0.0) if coder.name in duplicates else coder for coder in coders]
    encoder = replace(encoder, coders=[coder for coder in coders if coder.name not in reasons])
    if not any(coder.weight for coder in encoder.coders):
        raise InputError("Every --feature-weight is 0; at least one feature must count.")
    if duplicates:
        values, row_weights = _encode_distinct_rows(encoder, rows, weights)
    undeclared = set() if keeps_geometry else set(encoder.features) - selection.roles.keys()
    if ordered := _learn_orders(encoder, values, row_weights, undeclared):
        encoder = replace(encoder, coders=[ordered.get(one.name, one) for one in encoder.coders])
        values, row_weights = _encode_distinct_rows(encoder, rows, weights)

    features = {name: inferred_types[name] for name in encoder.features}
    suspected_kinds = {
        name: inferred.suspected_kind
        for name, inferred in features.items()
        if inferred.suspected_kind and name not in named
    }
    warnings = [
        *(
            f"Column {name!r} was named as a feature but has no values."
            for name in sorted(named - used.keys())
            if reasons.get(name) != ID
        ),
        *(inferred.warning for inferred in features.values() if inferred.warning),
        *_format_feature_warnings(
            suspected_kinds, {name: relations[name] for name in relations if name in named}
        ),
        *_format_sentinel_warnings(sentinels, applied=not settings.missing),
    ]
    applied_sentinels = {} if settings.missing else sentinels
    left_out = _sort_by_schema(reasons, schema)
    return EncoderFit(
        encoder,
        left_out,
        warnings,
        suspected_kinds,
        duplicates,
        applied_sentinels,
        values,
        row_weights,
    )


def _select_coders(
    inferred_types: dict[str, InferredType], named: set[str], single_column: bool
) -> dict[str, Coder]:
    """Return the coders of the columns that are named or have no exclusion reason.

    Failing those, constant columns are used, which give one cluster. With `single_column`, a
    numeric column other than a date is always used.
    """
    coders = {name: inferred.coder for name, inferred in inferred_types.items() if inferred.coder}
    used = {name for name in coders if name in named or not inferred_types[name].exclusion_reason}
    used = used or {name for name in coders if inferred_types[name].exclusion_reason == "constant"}
    if single_column:
        used |= {
            name
            for name, coder in coders.items()
            if isinstance(coder, NumberCoder) and not coder.dates
        }
    return {name: coder for name, coder in coders.items() if name in used}


def _sort_by_schema(reasons: dict[str, str], schema: pa.Schema) -> dict[str, str]:
    """Return `reasons` in the order of the schema's columns, followed by those of nested fields."""
    return {name: reasons[name] for name in schema.names if name in reasons} | reasons


def _complete_coder(
    coder: Coder, column: SampledColumn, selection: ColumnSelection, fit: FitSettings
) -> Coder:
    """Return `coder` with its source column, its weight and, for a wide vector, its components."""
    if isinstance(coder, VectorCoder) and coder.size > MAX_UNPROJECTED_WIDTH:
        coder = replace(coder, components=_fit_vector_components(coder, column, fit))
    source, weight = selection.candidates[column.name], selection.weights.get(column.name, 1.0)
    return replace(coder, column=source.column, path=source.path, weight=weight)


def _fit_vector_components(
    coder: VectorCoder, column: SampledColumn, fit: FitSettings
) -> Components | None:
    """Fit components if the vector exceeds `MAX_UNREDUCED_SIZE`, or is sparse and directional.

    Returns None for any other vector.
    """
    parsed = coder.read_vectors(column.cells)
    if coder.size <= MAX_UNREDUCED_SIZE:
        sparse = (
            np.count_nonzero(parsed.values)
            < _MAX_SPARSE_DENSITY * coder.size * (parsed.sizes > 0).sum()
        )
        if not (sparse and (fit.distance == "cosine" or have_unit_length(parsed))):
            return None
    return fit_components(
        parsed, column.weights, choose_dimension_count(None if fit.k == "auto" else fit.k)
    )


def _subsample_to_memory_limit(
    encoder: Encoder, rows: pa.Table, weights: Floats, fit: FitSettings
) -> tuple[pa.Table, Floats]:
    """Return the rows and weights, subsampled if the indicator columns exceed the memory limit.

    The sample's size was chosen as if categories, tags and texts were one column each. Raises
    InputError above `MAX_LEVEL_COLUMNS` indicators.
    """
    level_count = sum(b.stop - b.start for b in encoder.blocks if b.kind == "category")
    if level_count > MAX_LEVEL_COLUMNS:
        raise InputError(
            f"The categories have {level_count:,} levels in all and the limit is "
            f"{MAX_LEVEL_COLUMNS:,}; name fewer in --features."
        )
    sizes = compute_sample_sizes(fit)
    max_rows = compute_row_limit(encoder.blocks[-1].stop, sizes.min_rows, sizes.preferred_rows)
    is_expanded = not all(isinstance(one, NumberCoder | VectorCoder) for one in encoder.coders)
    if not is_expanded or len(rows) <= max_rows:
        return rows, weights
    indices, weights = draw_priority_sample(weights, max_rows, np.random.default_rng(fit.seed))
    return rows.filter(np.isin(np.arange(len(rows)), indices)), weights


def _encode_distinct_rows(
    encoder: Encoder, rows: pa.Table, weights: Floats
) -> tuple[Floats, Floats]:
    """Return the distinct encoded rows with a value, and their summed weights; raise if none."""
    values = encoder.encode_table(rows).values
    usable = ~np.isnan(values).all(axis=1)
    if not usable.any():
        raise InsufficientDataError(f"No row has a value in {', '.join(encoder.features[:5])}.")
    values, distinct_indices = find_distinct_rows(values[usable])
    return values, sum_by_group(distinct_indices, weights[usable])


def _detect_sentinels_by_feature(
    encoder: Encoder, values: Floats, weights: Floats
) -> dict[str, list[str]]:
    """Return the formatted missing-value sentinels of each number and narrow vector.

    A narrow vector may have been assembled from columns; its entries are tested together.
    """
    sentinels = {}
    for coder, block in zip(encoder.coders, encoder.blocks, strict=True):
        is_wide = getattr(coder, "size", 1) > MAX_UNPROJECTED_WIDTH
        if is_wide or not isinstance(coder, NumberCoder | VectorCoder):
            continue
        entries = values[:, block.start : block.stop]
        if found := detect_missing_sentinels(entries.ravel(), np.repeat(weights, entries.shape[1])):
            sentinels[coder.name] = [coder.format_value(value) for value in found]
    return sentinels


def _find_duplicates(
    encoder: Encoder, values: Floats, selection: ColumnSelection, suspected: set[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Map the copies, and the derived features, that have no explicit weight to their originals.

    A copy's original is the one with an explicit weight, else a named one, else the one with the
    fewest missing values, else the first. Nothing is derived from a `suspected` identifier, as
    every sorted column would be.
    """
    named, missing_counts = set(selection.named), np.isnan(values).sum(axis=0)
    blocks = sorted(
        (block for block in encoder.blocks if block.weight),
        key=lambda b: (
            b.name not in selection.weights,
            b.name not in named,
            missing_counts[b.start],
        ),
    )
    copies = find_duplicate_features(values, blocks)
    coders = dict(zip(encoder.features, encoder.coders, strict=True))
    skipped = copies.keys() | (suspected - named)
    derived = find_derived_features(
        values, [(coders[block.name], block) for block in blocks if block.name not in skipped]
    )
    return (
        {name: copies[name] for name in copies if name not in selection.weights},
        {name: derived[name] for name in derived if name not in selection.weights},
    )


def _learn_orders(
    encoder: Encoder, values: Floats, weights: Floats, names: set[str]
) -> dict[str, Coder]:
    """Return an ordinal coder for each category among `names` whose levels prove to be ordered."""
    features = [pair for pair in zip(encoder.coders, encoder.blocks, strict=True) if pair[0].weight]
    scales = learn_level_positions(values, weights, features, names)
    return {
        coder.name: OrdinalCoder(
            coder.column,
            list(scale),
            np.array(list(scale.values())),
            is_learned=True,
            path=coder.path,
            missing=coder.missing,
            weight=coder.weight,
        )
        for coder in encoder.coders
        if (scale := scales.get(coder.name))
    }


def _format_feature_warnings(
    suspected_kinds: dict[str, str], relations: dict[str, str]
) -> list[str]:
    """Return the warnings about suspected non-features and named duplicates' `relations`."""
    warnings = [
        f"Column {name!r} is a feature but may be {kind}; if so, name it in --exclude."
        for name, kind in suspected_kinds.items()
    ]
    if relations:
        repeats = [f"{name!r} {relation}" for name, relation in relations.items()]
        pairs = format_truncated_list(repeats, _MAX_LISTED_NAMES)
        warnings.append(f"A copy counts once: {pairs}; a --feature-weight makes it count again.")
    return warnings


def _format_sentinel_warnings(sentinels: dict[str, list[str]], applied: bool) -> list[str]:
    """Return one warning for each sentinel; `applied` is true if they are treated as missing."""
    features_by_sentinel: dict[str, list[str]] = {}
    for name, found in sentinels.items():
        for sentinel in found:
            features_by_sentinel.setdefault(sentinel, []).append(repr(name))
    outcome = (
        "so it counts as missing; if --missing is given, only the codes that it lists do"
        if applied
        else "but it counts as a value; if it is a code, add it to --missing"
    )
    return [
        f"The value {sentinel} is repeated far outside all others in "
        f"{format_truncated_list(names, _MAX_LISTED_NAMES)}, {outcome}."
        for sentinel, names in features_by_sentinel.items()
    ]
