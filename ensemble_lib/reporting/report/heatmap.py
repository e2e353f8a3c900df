"""The co-association matrix of a sample of units, ordered by cluster, as a small PNG."""

import base64
import io
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform

from ensemble_lib.clustering.consensus_functions.ensemble import (
    Ensemble,
    compute_coassignment_shares,
)
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.reporting.explanation.row_sampling import (
    draw_weighted_order,
    select_first_per_cluster,
)
from ensemble_lib.reporting.report.charts import MAX_SHOWN_CLUSTERS

N_UNITS, MIN_UNITS_PER_CLUSTER = 220, 4
"""Side of the matrix, which the clusters share in proportion to their sizes."""
N_SHADES = 32
COLOUR_STOPS = ((255, 255, 255), (120, 165, 215), (13, 42, 92))


class Band(NamedTuple):
    """A cluster's interval on each axis, as fractions of the side."""

    cluster: int
    start: float
    size: float


class Heatmap(NamedTuple):
    png_base64: str
    bands: list[Band]
    n_members: int
    colour_stops: list[str]


def build_heatmap(fit: Fit) -> Heatmap | None:
    """Return the co-association heatmap; None for a single cluster or without Pillow."""
    model, ensemble = fit.model, fit.result.ensemble
    # A Spark cluster's Python may lack Pillow, and this image does not justify a failed job.
    if model.k == 1 or find_spec("PIL") is None:
        return None
    clusters = fit.label_units()
    shares = model.baseline.shares[:MAX_SHOWN_CLUSTERS]
    quotas = N_UNITS * shares / shares.sum()
    max_units = np.maximum(np.rint(quotas), MIN_UNITS_PER_CLUSTER).astype(int)
    order = draw_weighted_order(ensemble.weights)
    groups = select_first_per_cluster(order, clusters, len(shares), max_units)
    units = np.concatenate([_sort_by_similarity(ensemble, group) for group in groups])
    sizes = np.array([len(group) for group in groups]) / len(units)
    starts = np.cumsum(sizes) - sizes
    bands = [Band(int(model.numbers[i]), starts[i], sizes[i]) for i in np.flatnonzero(sizes)]
    # Members mostly have more clusters than the result, so low values need the most shades.
    intensities = np.sqrt(_compute_coassociation(ensemble, units))
    shades = np.rint(intensities * (N_SHADES - 1))
    png = base64.b64encode(_encode_png(shades.astype(np.uint8))).decode()
    return Heatmap(png, bands, ensemble.n_members, [f"rgb{colour}" for colour in COLOUR_STOPS])


def _compute_coassociation(ensemble: Ensemble, units: Ints) -> Floats:
    """Return units × units: the share of members that give both the same label."""
    labels = ensemble.labels[units].T
    return np.nan_to_num(compute_coassignment_shares(labels, labels))


def _sort_by_similarity(ensemble: Ensemble, units: Ints) -> Ints:
    """Return `units` in the leaf order of an average-linkage tree of their co-association."""
    if len(units) < 3:
        return units
    distances = squareform(1 - _compute_coassociation(ensemble, units), checks=False)
    return units[leaves_list(linkage(distances, "average"))]


def _encode_png(shades: Ints) -> bytes:
    """Encode a matrix of shade indices with a palette interpolated from `COLOUR_STOPS`."""
    from PIL import Image

    positions = np.linspace(0, len(COLOUR_STOPS) - 1, N_SHADES)
    channels = [
        np.interp(positions, range(len(COLOUR_STOPS)), channel)
        for channel in zip(*COLOUR_STOPS, strict=True)
    ]
    image, file = Image.fromarray(shades), io.BytesIO()
    image.putpalette(np.column_stack(channels).astype(np.uint8).tobytes())
    image.save(file, "PNG")
    return file.getvalue()
