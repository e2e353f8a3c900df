"""The stored format: its kinds and keys never change, and format 1 is migrated at load."""

import json
from dataclasses import fields

import numpy as np
import pytest
from stored_model import STORED_MODELS

from ensemble_lib.core import serialization
from ensemble_lib.io.model_files import FILE_NAMES, deserialize_feature_model
from ensemble_lib.model.migrations import FORMAT_VERSION, migrate_model

STORED_KEYS = {
    "assigner": (
        "points counts clusters supports reach isolation fence cell_centres "
        "cell_starts cell_units exact fusion neighbours trust ranks thresholds "
        "fringe_floor metric witness noise_radius drops_noise size_offsets"
    ),
    "ballots": "votes holds",
    "baseline": (
        "shares belief far centres spreads origins columns contrast is_k_guessed out_of_range_share"
    ),
    "block": "name kind start stop weight",
    "category_coder": "column path missing weight levels seen slots",
    "centroid_assigner": (
        "points counts clusters supports neighbour_counts isolation outlier_threshold "
        "region_centres region_starts region_units exact fusion neighbours fusion_weights ranks "
        "core_thresholds fringe_floor metric classifier noise_radius drops_noise size_offsets "
        "variances probe_count accepted_squared"
    ),
    "codebook": "columns labels",
    "components": "entries loadings unit",
    "distributions": "histograms pairs n_rows",
    "drift_reference": "distributions encoder",
    "encoder": "coders missing matrix_width",
    "gaussians": "maps centres heights",
    "globe": "latitude centre scaling",
    "group": "key packed numbers names edits level_numbers",
    "grouped_encoder": "coders missing matrix_width key_columns key_types",
    "grouped_model": "encoder groups settings levels",
    "histogram": "feature start stop edges counts",
    "label-model": (
        "encoder points start ballots exceptions excepted ranks core_belief "
        "fringe_floor baseline member_weights quorum inherited"
    ),
    "level": "groups next_number",
    "model": (
        "encoder space assigner numbers baseline settings levels names edits regrouping provenance"
    ),
    "number_coder": "column path missing weight dates day_first durations",
    "ordinal_coder": "column path missing weight levels positions is_learned",
    "pairs": "features places middles counts",
    "part_split": "part assigner centres mean",
    "provenance": "fitted_rows is_k_given reference",
    "regrouping": "splits clusters assigner_baseline part_baseline",
    "rescaling": "asinh_factors scaling imputer_means imputer_parameters",
    "scaling": "centre factor bent bent_factor fence",
    "size_offsets": "centres offsets min_linear_margin",
    "space": "cosine scaling anchors worth bounds projection spread stretch globe origin rescaling",
    "spread": "precisions log_shares",
    "tag_coder": "column path missing weight levels",
    "stem_tokeniser": "hashes",
    "subword_tokeniser": "definition",
    "text_coder": "column path missing weight model_name tokeniser vectors",
    "time_of_day_coder": "column path missing weight",
    "user_edits": "renamed merges splits",
    "vector_coder": "column path missing weight size components from_text",
}
"""In stored order, on which a model's bytes depend. Change this only together with a migration."""


def iter_stored_objects(form):
    if isinstance(form, dict):
        if "kind" in form and "fields" in form:
            yield form
        form = list(form.values())
    if isinstance(form, list):
        for item in form:
            yield from iter_stored_objects(item)


def read_form(directory):
    with np.load(directory / "arrays.npz") as archive:
        return json.loads((directory / "model.json").read_text())["model"], dict(archive)


def test_stored_kinds_and_keys_do_not_follow_renames():
    actual = {
        kind: " ".join(serialization._STORED_NAMES[kind].get(f.name, f.name) for f in fields(cls))
        for kind, cls in serialization._CLASSES.items()
        if cls.__module__.startswith("ensemble_lib.")
    }
    assert actual == STORED_KEYS


@pytest.mark.parametrize("name", ["cluster", "consensus"])
def test_migration_adds_every_key_that_format_1_lacks(name):
    form, arrays = read_form(STORED_MODELS.parent / "released/format-1" / name / "model")
    migrate_model(form, arrays)
    for stored in iter_stored_objects(form):
        assert set(stored["fields"]) == set(STORED_KEYS[stored["kind"]].split())


def test_migration_leaves_the_current_format_unchanged():
    form, arrays = read_form(STORED_MODELS / f"format-{FORMAT_VERSION}")
    migrate_model(form, arrays)
    assert form == read_form(STORED_MODELS / f"format-{FORMAT_VERSION}")[0]


def test_format_1_gets_its_spreads_from_its_units():
    files = {name: (STORED_MODELS / "format-1" / name).read_bytes() for name in FILE_NAMES}
    model = deserialize_feature_model(files)
    assigner = model.assigner
    for cluster, rank in enumerate(assigner.ranks):
        points = assigner.points[assigner.clusters[:, 0] == cluster]
        expected = np.linalg.norm(points - points.mean(axis=0), axis=1).mean()
        assert model.baseline.spreads[rank] == pytest.approx(expected)
    assert model.baseline.distributions is None
