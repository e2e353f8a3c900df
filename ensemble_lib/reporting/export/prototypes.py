"""The units that an exported query lists."""

from dataclasses import replace

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.fitting.assigner_building import rebuild_regions
from ensemble_lib.model.assignment.assigner import Assigner
from ensemble_lib.model.feature_model import Model
from ensemble_lib.reporting.export.assigner_sql import has_prototypes

BORDER_SHARE = 0.75
"""Of the kept units, the share that is nearest to another cluster; the rest is random."""
_MAX_REFERENCE_UNITS = 2_000
_UNIT_FIELDS = (
    *("points", "counts", "clusters", "supports", "neighbour_counts"),
    *("isolation", "outlier_threshold", "noise_radius"),
)


def list_prototype_assigners(model: Model) -> list[Assigner]:
    """List the model's assigners, those of its splits included, whose units are exported."""
    splits = model.regrouping.splits if model.regrouping else ()
    return list(filter(has_prototypes, [model.assigner, *(split.assigner for split in splits)]))


def reduce_prototypes(model: Model, share: float) -> Model:
    """Return `model` with about `share` of the units of each assigner."""
    if regrouping := model.regrouping:
        splits = tuple(
            replace(split, assigner=_reduce_units(split.assigner, share))
            for split in regrouping.splits
        )
        regrouping = replace(regrouping, splits=splits)
    return replace(model, assigner=_reduce_units(model.assigner, share), regrouping=regrouping)


def _reduce_units(assigner: Assigner, share: float) -> Assigner:
    """Keep the units near the borders, where the votes decide, and a sample of every cluster."""
    points, labels = assigner.points, assigner.clusters[:, 0]
    if share >= 1 or not has_prototypes(assigner) or len(points) == assigner.k:
        return assigner
    order = np.random.default_rng(0).permutation(len(points))
    is_kept = np.zeros(len(points), bool)
    is_kept[order[: int((1 - BORDER_SHARE) * share * len(points))]] = True
    is_kept[np.unique(labels, return_index=True)[1]] = True
    margins = _compute_margins(points, labels, order[:_MAX_REFERENCE_UNITS])
    margins[is_kept] = np.inf
    is_kept[np.argsort(margins, kind="stable")[: int(BORDER_SHARE * share * len(points))]] = True
    arrays = {name: getattr(assigner, name) for name in _UNIT_FIELDS}
    kept = {name: array[is_kept] for name, array in arrays.items() if array is not None}
    return rebuild_regions(replace(assigner, **kept), seed=0)


def _compute_margins(points: Floats, labels: Ints, references: Ints) -> Floats:
    """Return how much farther the references of other clusters are than the nearest ones."""
    margins = -find_nearest(points, points[references], 2).squared[:, -1]
    for label in np.unique(labels):
        if len(others := references[labels[references] != label]):
            nearest = find_nearest(points[labels == label], points[others])
            margins[labels == label] += nearest.squared[:, 0]
    return margins
