"""Carrying a model's provenance through a refit."""

from dataclasses import replace

from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.monitoring.drift_reference import DriftReference
from ensemble_lib.model.provenance import Provenance


def update_provenance(previous: Model, model: Model, outcome: str, is_requested: bool) -> Model:
    """Return `model` with its provenance; `outcome` is run.json's `refit`.

    A fresh fit that `is_requested` by the user becomes the new reference for drift.
    """
    own, inherited = replace(model, provenance=None).get_provenance(), previous.get_provenance()
    if outcome == "afresh" and is_requested:
        return replace(model, provenance=own)
    reference, distributions = inherited.reference, previous.baseline.distributions
    if reference is None and distributions and model.baseline.distributions is not distributions:
        reference = DriftReference(distributions, None)
    if reference and reference.encoder is None and model.encoder is not previous.encoder:
        reference = replace(reference, encoder=previous.encoder)
    if outcome != "afresh":
        is_k_given = inherited.is_k_given or own.is_k_given
        return replace(model, provenance=Provenance(inherited.fitted_rows, is_k_given, reference))
    is_k_held = model.baseline.cluster_count == previous.baseline.cluster_count
    is_k_given = inherited.is_k_given and (is_k_held or own.is_k_given)
    return replace(model, provenance=Provenance(own.fitted_rows, is_k_given, reference))
