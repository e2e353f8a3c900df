"""Projection of latitude and longitude to points whose distances follow great-circle distances."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.errors import InputError, InsufficientDataError
from ensemble_lib.core.serialization import stored
from ensemble_lib.preprocessing.features.coders import Block
from ensemble_lib.preprocessing.features.scaling import Scaling, fit_scaling

MAX_REGION_RADIUS = np.radians(30)
"""Within this angle of its centre, a planar map distorts distances by at most 5%."""
_MAX_OUTSIDE_SHARE = 0.01
"""The share of a region's rows that may be beyond `MAX_REGION_RADIUS`."""


@stored("globe", latitude_index="latitude")
@dataclass(frozen=True)
class GeographicProjection:
    """Maps coordinates to a sphere or, for a region, to its azimuthal equidistant projection.

    In three dimensions a region is nearly flat, and a learnt metric would magnify its curvature.
    """

    latitude_index: int
    """The index of the latitude among the two columns."""
    centre: Floats | None
    """The region's latitude and longitude in radians; None for the whole sphere."""
    scaling: Scaling

    def transform(self, degrees: Floats) -> Floats:
        """Return scaled points for `degrees`, rows × 2; NaN for missing or invalid coordinates."""
        return self.scaling.apply(_compute_coordinates(degrees, self.latitude_index, self.centre))


def fit_geographic_projection(
    degrees: Floats, weights: Floats, blocks: Sequence[Block], requested: Sequence[str]
) -> GeographicProjection:
    """Fit the projection to `degrees`, rows × 2; `requested` is the user's feature order.

    Raises InputError unless the features are one unweighted pair of valid coordinates.
    """
    if degrees.shape[1] != 2 or any(block.kind == "category" for block in blocks):
        names = ", ".join(repr(block.name) for block in blocks[:6])
        raise InputError(
            f"--distance haversine needs latitude and longitude as the only features, not {names}; "
            "name the two in --features."
        )
    if any(block.weight != 1 for block in blocks):
        raise InputError("--distance haversine measures on the earth; drop --feature-weight.")
    complete = ~np.isnan(degrees).any(axis=1)
    if not complete.any():
        raise InsufficientDataError("No row has both a latitude and a longitude.")
    degrees, weights = degrees[complete], weights[complete]
    latitude_index = _find_latitude_index(degrees, [block.name for block in blocks], requested)
    on_sphere = _compute_coordinates(degrees, latitude_index, None)
    x, y, z = mean = weights @ on_sphere
    outside = on_sphere @ mean <= np.cos(MAX_REGION_RADIUS) * np.linalg.norm(mean)
    regional = weights @ outside <= _MAX_OUTSIDE_SHARE * weights.sum()
    mean_latitude = np.arctan2(z, np.hypot(x, y))
    mean_longitude = np.arctan2(y, x)
    centre = np.array([mean_latitude, mean_longitude]) if regional else None
    points = _compute_coordinates(degrees, latitude_index, centre)
    scaling = fit_scaling(
        points, weights, [Block("coordinates", "vector", 0, points.shape[1])], "auto"
    )
    return GeographicProjection(latitude_index, centre, scaling)


def _find_latitude_index(degrees: Floats, names: list[str], requested: Sequence[str]) -> int:
    """Return the index of the latitude column; raise if a coordinate is out of range.

    The names decide if they can, else it is the only column within ±90, else the first requested.
    """
    max_degrees = np.abs(degrees).max(axis=0)
    leaf_names = [name.lower().rpartition(".")[2] for name in names]
    name_scores = [
        ("lat" in name or name == "y") - ("lon" in name or "lng" in name or name == "x")
        for name in leaf_names
    ]
    if len(names) == 2 and name_scores[0] != name_scores[1]:
        latitude_index = int(np.argmax(name_scores))
    elif (max_degrees <= 90).sum() == 1:
        latitude_index = int(max_degrees.argmin())
    else:
        latitude_index = int(len(names) == 2 and list(requested) == names[::-1])
    for column, coordinate, limit in (
        (latitude_index, "latitude", 90),
        (1 - latitude_index, "longitude", 360),
    ):
        if max_degrees[column] > limit:
            value = degrees[np.abs(degrees[:, column]).argmax(), column]
            raise InputError(
                f"Column {names[min(column, len(names) - 1)]!r} holds {value:g}, which is no "
                f"{coordinate} in degrees; correct it, or pass it in --missing."
            )
    return latitude_index


def _compute_coordinates(degrees: Floats, latitude_index: int, centre: Floats | None) -> Floats:
    """Return 3-D unit vectors or, given a `centre`, 2-D azimuthal equidistant points."""
    latitude, longitude = degrees[:, latitude_index], degrees[:, 1 - latitude_index]
    valid = (np.abs(latitude) <= 90) & (np.abs(longitude) <= 360)
    latitude, longitude = (
        np.radians(np.where(valid, angles, np.nan)) for angles in (latitude, longitude % 360)
    )
    radius, height = np.cos(latitude), np.sin(latitude)
    if centre is None:
        return np.column_stack([radius * np.cos(longitude), radius * np.sin(longitude), height])
    longitude -= centre[1]
    along = radius * np.cos(longitude)
    x = radius * np.sin(longitude)
    y = np.cos(centre[0]) * height - np.sin(centre[0]) * along
    z = np.sin(centre[0]) * height + np.cos(centre[0]) * along
    angle, bearing = np.arctan2(np.hypot(x, y), z), np.arctan2(y, x)
    axes = [angle * np.sin(bearing), angle * np.cos(bearing)]
    return np.column_stack(axes[::-1] if latitude_index else axes)
