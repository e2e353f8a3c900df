"""Migration of stored models to the current format. No other module knows of previous formats.

Migrations work on the JSON form of `serialize_value`, and so use stored keys, not field names.
They test for content, not for a version: a previous release may have loaded a format-1 model and
saved it as format 2 without filling in its values.
"""

from typing import Any

import numpy as np

from ensemble_lib.core.numerics.groups import compute_cluster_spreads

FORMAT_VERSION = 3

_EMPTY_TUPLE: dict[str, Any] = {"tuple": []}
_NO_EDITS = {"kind": "user_edits", "fields": {"renamed": [], "merges": [], "splits": []}}
_CODER_KEYS = {"path": _EMPTY_TUPLE, "missing": _EMPTY_TUPLE, "weight": 1.0}
_ADDED_KEYS: dict[str, dict[str, Any]] = {
    "model": {
        "levels": _EMPTY_TUPLE,
        "names": _EMPTY_TUPLE,
        "edits": _NO_EDITS,
        "regrouping": None,
        "provenance": None,
    },
    "encoder": {"missing": _EMPTY_TUPLE, "matrix_width": 0},
    "number_coder": _CODER_KEYS | {"day_first": False, "durations": False},
    "category_coder": _CODER_KEYS,
    # Without components, a wide vector is reduced by a count sketch, as it was in format 1.
    "vector_coder": _CODER_KEYS | {"components": None, "from_text": False},
    "space": {"spread": None, "stretch": None, "globe": None, "origin": None, "rescaling": None},
    "assigner": {"noise_radius": None, "drops_noise": False, "size_offsets": None},
    # The column distributions and the contrast cannot be recovered without the rows.
    "baseline": {
        "spreads": None,
        "origins": None,
        "columns": None,
        "contrast": None,
        "is_k_guessed": False,
        "out_of_range_share": None,
    },
    "label-model": {"member_weights": None, "quorum": 0, "inherited": None},
}
"""For each stored kind, the values under which a model of a previous format behaves as it did.
A format may have any of them already."""


def migrate_model(form: Any, arrays: dict[str, np.ndarray]) -> None:
    """Update a stored model's JSON `form` and its `arrays` to the current format, in place."""
    _add_missing_keys(form)
    match form:
        case {"kind": "model", "fields": fields}:
            baseline = fields["baseline"]["fields"]
            if baseline["spreads"] is None:
                arrays["spreads"] = _estimate_spreads(fields["assigner"]["fields"], arrays)
                baseline["spreads"] = {"array": "spreads"}


def _add_missing_keys(form: Any) -> None:
    """Add the keys that previous formats lack to all objects nested in `form`, in place."""
    match form:
        case {"kind": kind, "fields": fields}:
            _add_missing_keys(list(fields.values()))
            form["fields"] = _ADDED_KEYS.get(kind, {}) | fields
        case list():
            for item in form:
                _add_missing_keys(item)


def _estimate_spreads(assigner: dict[str, Any], arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Return the clusters' spreads by falling size, from the stored assigner's units."""
    points, counts, clusters, ranks = (
        arrays[assigner[key]["array"]] for key in ("points", "counts", "clusters", "ranks")
    )
    spreads = compute_cluster_spreads(points, counts, clusters[:, 0].astype(np.intp), len(ranks))
    return spreads[np.argsort(ranks)]
