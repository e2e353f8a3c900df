"""Fitting and application of the encoder and the transformer, which turn rows into points."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Bools, Floats
from ensemble_lib.core.errors import InsufficientDataError
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.preprocessing.features.candidate_columns import select_columns
from ensemble_lib.preprocessing.features.coders import CategoryCoder
from ensemble_lib.preprocessing.features.encoding import EncodedRows, Encoder
from ensemble_lib.preprocessing.features.geography import fit_geographic_projection
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.transformer import (
    FeatureTransformer,
    TransformedRows,
    fit_transformer,
)

if TYPE_CHECKING:
    from ensemble_lib.preprocessing.sampling.sample import Sample

RowObserver = Callable[[EncodedRows], None]
"""A callback that receives each block of encoded rows before it is transformed."""


class PreparedFeatures(NamedTuple):
    encoder: Encoder
    transformer: FeatureTransformer
    values: Floats
    """The sample's distinct rows that have a value × `Encoder.names`; NaN where missing."""
    weights: Floats
    record: dict[str, Any]
    """The `features` entry of run.json."""


def prepare_features(
    sample: "Sample", schema: pa.Schema, columns: ColumnSettings, context: FitContext
) -> PreparedFeatures:
    """Fit the encoder and the transformer to `sample`; `schema` is that of the whole table.

    Reports the encoder's warnings, and drops the rows without a usable value from the result.
    Raises InputError if no row is left.
    """
    # Imported lazily: loading a model imports this module.
    from ensemble_lib.preprocessing.features.encoder_fitting import fit_encoder

    settings = context.settings
    fitted = fit_encoder(
        sample.rows, sample.weights, columns, schema, settings, context.implied_columns
    )
    for warning in fitted.warnings:
        context.progress.warn(warning)
    encoder, values, weights = fitted.encoder, fitted.values, fitted.weights
    geography = None
    present = ~np.isnan(values)
    if settings.distance == "haversine":
        geography = fit_geographic_projection(
            values, weights, encoder.blocks, select_columns(schema, columns).named
        )
        usable = present.all(axis=1)
    else:
        usable = np.any(
            [present[:, b.start : b.stop].any(axis=1) for b in encoder.blocks if b.weight], axis=0
        )
    if not usable.any():
        raise InsufficientDataError(
            "No row has a value in a feature whose --feature-weight is above 0."
        )
    if not usable.all():
        values, weights = values[usable], weights[usable]
    transformer = fit_transformer(
        values, weights, encoder.blocks, settings, context.create_rng("space"), geography
    )
    extra_entries = {
        "copies": fitted.duplicates,
        "missing_codes": fitted.sentinels,
        "doubts": fitted.suspected_kinds,
    }
    return PreparedFeatures(
        encoder,
        transformer,
        values,
        weights,
        build_features_record(encoder, fitted.left_out, extra_entries),
    )


def build_features_record(
    encoder: Encoder, left_out: dict[str, str], extra_entries: dict[str, Any]
) -> dict[str, Any]:
    """Build the `features` entry of run.json; empty optional entries are omitted."""
    categories = [one for one in encoder.coders if isinstance(one, CategoryCoder | OrdinalCoder)]
    optional = {
        "categories": [coder.name for coder in categories],
        "ordinal": {one.name: one.levels for one in categories if isinstance(one, OrdinalCoder)},
        "tags": encoder.declarations["tags"],
        "text": encoder.declarations["text"],
        "weights": {block.name: block.weight for block in encoder.blocks if block.weight != 1},
        **extra_entries,
    }
    record = {"used": encoder.features, "left_out": left_out}
    return record | {key: value for key, value in optional.items() if value}


def transform_batch(
    encoder: Encoder,
    transformer: FeatureTransformer,
    batch: pa.RecordBatch,
    observer: RowObserver | None = None,
) -> tuple[TransformedRows, Bools]:
    """Encode and transform `batch`; also return the mask of the rows with an unseen level.

    `observer` is called with each block of encoded rows.
    """
    parts = []
    for encoded in encoder.encode_blocks(batch):
        if observer is not None:
            observer(encoded)
        parts.append((*transformer.transform(encoded.values, "F"), encoded.unseen))
    *fields, unseen = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    return TransformedRows(*fields), unseen
