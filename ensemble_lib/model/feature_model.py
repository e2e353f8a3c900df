"""The fitted model of features: everything needed to assign a row."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.serialization import stored
from ensemble_lib.model.assignment import centroid_assigner  # noqa: F401 - registers its kind
from ensemble_lib.model.assignment.assigner import Assigner, AssignerOutput
from ensemble_lib.model.assignment.row_assignments import RESULT_SCHEMA
from ensemble_lib.model.level_mapping import Level, append_level_fields, build_level_columns
from ensemble_lib.model.monitoring.distributions import Distributions
from ensemble_lib.model.provenance import Provenance
from ensemble_lib.model.regrouping import Regrouping
from ensemble_lib.model.user_edits import UserEdits
from ensemble_lib.preprocessing.features.encoding import Encoder
from ensemble_lib.preprocessing.features.preparation import RowObserver, transform_batch
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer, TransformedRows

RECIPE = "recipe"
"""The `method` among the settings of a model that the user's own recipe has fitted."""
FLAGS = ("far", "incomplete", "unseen", "noise")
"""The row is an outlier; has a missing value; has a category that the fit did not see; is
background noise and got no cluster."""
ASSIGNMENT_SCHEMA = pa.schema([*RESULT_SCHEMA, *((flag, pa.bool_()) for flag in FLAGS)])


@stored("baseline", distributions="columns", mean_belief="belief", outlier_share="far")
@dataclass(frozen=True)
class Baseline:
    """Statistics of the fit's own sample, against which drift is measured."""

    shares: Floats
    """Each cluster's share of the rows with a cluster, in the order of `Model.numbers`."""
    mean_belief: float
    """Over the rows with a cluster."""
    outlier_share: float
    """Over the rows with a cluster and the noise."""
    centres: Floats
    """The mean point of each non-empty cluster, by which a refit detects that it has moved."""
    spreads: Floats | None = None
    """Each cluster's mean distance from its centre, in the assigner's metric; None for labels."""
    origins: Floats | None = None
    """The centres at which the clusters were first found, in that metric, if refits moved them."""
    distributions: Distributions | None = None
    """The features' distributions; column drift can be measured only if they were recorded."""
    contrast: float | None = None
    """See `measure_contrast`."""
    is_k_guessed: bool = False
    """Whether k was chosen although no count stood out; a refit that edits clusters resets it."""
    out_of_range_share: float | None = None
    """The share of rows beyond the scaling's range when that was fitted, if it was recorded."""

    @property
    def cluster_count(self) -> int:
        """The number of clusters that got a row."""
        return int(np.count_nonzero(self.shares))


@stored("model", transformer="space")
@dataclass(frozen=True)
class Model:
    """A fitted model of features. A row's result depends on its own values alone."""

    encoder: Encoder
    transformer: FeatureTransformer
    assigner: Assigner
    numbers: Ints
    """The public number of each cluster, the largest in the fit's sample first."""
    baseline: Baseline
    settings: dict[str, Any]
    levels: tuple[Level, ...] = ()
    """Coarsest first."""
    names: tuple[str, ...] = ()
    """In the order of `numbers`, "" for a cluster without a given name; empty if none has one."""
    edits: UserEdits = field(default_factory=UserEdits)
    regrouping: Regrouping | None = None
    """Maps the assigner's clusters to `numbers`, if `edits` make them differ."""
    provenance: Provenance | None = None
    """None for a first fit; see `get_provenance`."""

    @property
    def k(self) -> int:
        return len(self.numbers)

    @property
    def cluster_count(self) -> int:
        """The number of clusters that got a row in the fit."""
        return self.baseline.cluster_count

    def with_numbers(self, numbers: Ints) -> "Model":
        """Return a copy with these public cluster numbers."""
        return replace(self, numbers=numbers)

    def without_edits(self) -> "Model":
        """Return the model of the assigner's own clusters, without the user's merges and splits."""
        if self.regrouping is None:
            return replace(self, edits=UserEdits())
        return replace(
            self,
            numbers=np.arange(self.assigner.k),
            baseline=self.regrouping.assigner_baseline,
            levels=(),
            names=(),
            edits=UserEdits(),
            regrouping=None,
        )

    def get_provenance(self) -> Provenance:
        """Return `provenance`, or else that of a first fit."""
        if self.provenance:
            return self.provenance
        fitted_rows = float(self.assigner.counts.sum()) if self.assigner.exact else None
        if self.baseline.distributions:
            fitted_rows = self.baseline.distributions.n_rows
        return Provenance(fitted_rows, self.settings.get("k", "auto") != "auto")

    @property
    def given_names(self) -> dict[int, str]:
        """The names that the user gave, by cluster number; they replace the generated names."""
        pairs = zip(self.numbers.tolist(), self.names, strict=False)
        return {number: name for number, name in sorted(pairs) if name}

    def with_given_names(self, names: Mapping[int, str]) -> "Model":
        """Return a copy with exactly these names by cluster number; they survive `with_numbers`."""
        ordered = tuple(names.get(number, "") for number in self.numbers.tolist())
        return replace(self, names=ordered if any(ordered) else ())

    def assign_points(self, rows: TransformedRows) -> AssignerOutput:
        """Assign transformed rows to indices into `numbers`."""
        if self.regrouping:
            return self.regrouping.assign(self.assigner, rows)
        return self.assigner.assign(*rows)

    def compute_point_support(self, rows: TransformedRows) -> Floats:
        """Return the support of transformed rows, rows × k, in the order of `numbers`."""
        if self.regrouping:
            return self.regrouping.compute_support(self.assigner, rows)
        return self.assigner.compute_support(*rows)

    def assign(self, batch: pa.RecordBatch, watch: RowObserver | None = None) -> pa.RecordBatch:
        """Return the columns of `ASSIGNMENT_SCHEMA` and the levels for a batch of the features."""
        transformed, unseen = transform_batch(self.encoder, self.transformer, batch, watch)
        assignments, outlier, noise = self.assign_points(transformed)
        columns = assignments.map_clusters(self.numbers).to_arrow().columns
        flags = map(pa.array, (outlier, transformed.present_share < 1, unseen, noise))
        levels = build_level_columns(self.levels, self.numbers, assignments.cluster)
        schema = append_level_fields(ASSIGNMENT_SCHEMA, self.levels)
        return pa.record_batch([*columns, *flags, *levels], schema)

    def compute_support(self, batch: pa.RecordBatch) -> Floats:
        """Return the support, rows × k, in the order of `numbers`; its maximum is the belief."""
        transformed, _ = transform_batch(self.encoder, self.transformer, batch)
        return self.compute_point_support(transformed)
