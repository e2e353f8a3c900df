"""Families of generated sets, each drawn with random sizes, dimensions and noise.

Labelled sets have two or three columns (shapes) or more (tables). Unclustered tables resemble
business data: skewed, of mixed types and without density valleys.

A family's name is its generator's without `make_`.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import quality_cases as cases
from scipy.stats import ortho_group

from ensemble_lib.core.arrays import Floats

Rng = np.random.Generator
ClusterRows = list[Floats]
"""The rows of each cluster."""


def _draw_centres(rng: Rng, k: int, n_features: int, min_distance: float) -> Floats:
    """Return `k` randomly packed centres, at least `min_distance` apart."""
    centres, side = [np.zeros(n_features)], min_distance / 2
    while len(centres) < k:
        new, side = rng.uniform(-side, side, n_features), side * 1.01
        if np.linalg.norm(new - centres, axis=1).min() >= min_distance:
            centres.append(new)
    return np.array(centres)


def _sample_arc(
    rng: Rng, n_rows: int, radius: float, noise: float, start: float = 0, end: float = 2
) -> Floats:
    """Return `n_rows` noisy points on a circle, at angles from `start`·π to `end`·π."""
    angle = np.pi * rng.uniform(start, end, n_rows)
    return radius * np.c_[np.cos(angle), np.sin(angle)] + rng.normal(0, noise, (n_rows, 2))


def _sample_disc(rng: Rng, n_rows: int, radius: float) -> Floats:
    return _sample_arc(rng, n_rows, radius, 0) * np.sqrt(rng.random((n_rows, 1)))


def _draw_rotation(rng: Rng, n_features: int) -> Floats:
    return ortho_group.rvs(n_features, random_state=rng)


def make_round_blobs(rng: Rng, n_rows: int) -> ClusterRows:
    centres = _draw_centres(rng, rng.integers(3, 25), rng.integers(2, 4), rng.uniform(4, 7))
    return [c + rng.normal(size=(n_rows // 3, len(c))) for c in centres]


def make_overlapping_blobs(rng: Rng, n_rows: int) -> ClusterRows:
    centres = _draw_centres(rng, rng.integers(2, 16), 2, rng.uniform(2.3, 3.3))
    return [c + rng.normal(size=(n_rows, 2)) * rng.uniform(0.85, 1.15) for c in centres]


def make_uneven_blobs(rng: Rng, n_rows: int) -> ClusterRows:
    centres = _draw_centres(rng, rng.integers(3, 8), 2, 6)
    sizes = 15 + 2 * n_rows * rng.random(len(centres)) ** 3
    widths = rng.uniform(0.25, 1.4, len(centres))
    return [
        c + rng.normal(0, w, (int(m), 2)) for c, m, w in zip(centres, sizes, widths, strict=True)
    ]


def make_ellipses(rng: Rng, n_rows: int) -> ClusterRows:
    centres = _draw_centres(rng, rng.integers(2, 9), n_features := rng.integers(2, 4), 5)
    return [
        c
        + rng.normal(size=(n_rows, n_features))
        * rng.uniform(0.2, 2, n_features)
        @ _draw_rotation(rng, n_features)
        for c in centres
    ]


def make_cigars(rng: Rng, n_rows: int) -> ClusterRows:
    """Generate parallel elongated Gaussians."""
    spread = [rng.uniform(5, 20), 1]
    min_distance = rng.uniform(5, 9)
    rotation = _draw_rotation(rng, 2)
    rotation = rotation if rng.random() < 0.5 else np.eye(2)
    return [
        (rng.normal(size=(n_rows, 2)) * spread + [0, min_distance * c]) @ rotation
        for c in range(rng.integers(2, 6))
    ]


def make_crossing(rng: Rng, n_rows: int) -> ClusterRows:
    """Generate line-shaped clusters that intersect at the origin."""
    angles = np.linspace(0, np.pi, rng.integers(2, 4), endpoint=False) + rng.choice([0, 0.5])
    return [
        rng.normal(size=(n_rows, 1)) * [np.cos(a), np.sin(a)] + rng.normal(0, 0.04, (n_rows, 2))
        for a in angles
    ]


def make_moons(rng: Rng, n_rows: int) -> ClusterRows:
    noise = rng.uniform(0.04, 0.12)
    return [
        _sample_arc(rng, n_rows, 1, noise, 0, 1),
        _sample_arc(rng, int(n_rows * rng.uniform(0.3, 1)), 1, noise, 1, 2) + np.array([1, 0.5]),
    ]


def make_rings(rng: Rng, n_rows: int) -> ClusterRows:
    noise, first = rng.uniform(0.04, 0.15), rng.integers(2)
    return [_sample_arc(rng, 2 * n_rows, first + c, noise) for c in range(rng.integers(2, 5))]


def make_ring_and_blobs(rng: Rng, n_rows: int) -> ClusterRows:
    inner = [rng.normal(0, rng.uniform(0.25, 0.4), (n_rows, 2)) + np.array([x, 0]) for x in (-1, 1)]
    return [_sample_arc(rng, n_rows, rng.uniform(2.6, 3.5), 0.15, 0, rng.uniform(1.6, 2)), *inner]


def make_spirals(rng: Rng, n_rows: int) -> ClusterRows:
    arms, turns, even = rng.integers(2, 5), rng.uniform(1, 2.5), rng.random() < 0.5
    clusters = []
    for arm in range(arms):
        along = (np.linspace(0, 1, 2 * n_rows) if even else rng.random(2 * n_rows)) ** 0.6
        angle = 2 * np.pi * (turns * along + arm / arms)
        radius = 0.4 + turns * along
        noise = rng.normal(0, rng.uniform(0.02, 0.09) / arms, (2 * n_rows, 2))
        clusters.append(radius[:, None] * np.c_[np.cos(angle), np.sin(angle)] + noise)
    return clusters


def make_waves(rng: Rng, n_rows: int) -> ClusterRows:
    x = rng.uniform(0, 10, (4, 2 * n_rows))
    height = rng.uniform(0.5, 2)
    noise = rng.uniform(0.05, 0.16)
    return [
        np.c_[x[c], height * np.sin(x[c]) + 1.3 * c + rng.normal(0, noise, 2 * n_rows)]
        for c in range(rng.integers(2, 5))
    ]


def make_boxes(rng: Rng, n_rows: int) -> ClusterRows:
    edges = np.cumsum(rng.uniform(0.4, 2.5, rng.integers(3, 8)))
    spacing = rng.uniform(0.2, 0.4)
    return [
        rng.uniform(
            [a + spacing * c, 0], [b + spacing * c, rng.uniform(1, 4)], (int(n_rows * (b - a)), 2)
        )
        for c, (a, b) in enumerate(zip(edges, edges[1:], strict=False))
    ]


def make_bridged_discs(rng: Rng, n_rows: int) -> ClusterRows:
    radii, clusters, x = rng.uniform(0.6, 2, rng.integers(2, 6)), [], 0
    for radius in radii:
        bridge = np.c_[np.linspace(radius, radius + 0.5, 6), np.zeros(6)]
        clusters.append(
            np.r_[_sample_disc(rng, int(n_rows * radius**2 / 2), radius), bridge] + [x + radius, 0]
        )
        x += 2 * radius + 0.5
    return [cluster @ np.array([[1, 1], [-1, 1]]) for cluster in clusters]


def make_face(rng: Rng, n_rows: int) -> ClusterRows:
    """Generate a ring that encloses an arc and two small blobs."""
    eyes = [rng.normal(0, 0.1, (n_rows // 3, 2)) + np.array([x, 0.6]) for x in (-0.6, 0.6)]
    return [
        _sample_arc(rng, 2 * n_rows, 2, 0.05),
        _sample_arc(rng, n_rows, 1.2, 0.06, 1.15, 1.85),
        *eyes,
    ]


def make_core_in_halo(rng: Rng, n_rows: int) -> ClusterRows:
    n_features = rng.integers(2, 4)
    return [rng.normal(0, spread, (n_rows, n_features)) for spread in (1, rng.uniform(0.05, 0.15))]


def make_specks(rng: Rng, n_rows: int) -> ClusterRows:
    """Generate two large blobs and several of 5 to 24 rows."""
    centres = _draw_centres(rng, rng.integers(3, 7), 2, 9)
    large = [rng.normal(size=(2 * n_rows, 2)) + c for c in centres[:2]]
    return large + [rng.normal(0, 0.4, (rng.integers(5, 25), 2)) + c for c in centres[2:]]


def make_chain(rng: Rng, n_rows: int) -> ClusterRows:
    """Generate interlocked rings in three dimensions."""
    links = [
        np.c_[_sample_arc(rng, n_rows, 1, 0.08), rng.normal(0, 0.08, n_rows)]
        for _ in range(rng.integers(2, 5))
    ]
    return [link[:, [0, 1 + c % 2, 2 - c % 2]] + [1.35 * c, 0, 0] for c, link in enumerate(links)]


def make_heavy_tailed_blobs(rng: Rng, n_rows: int) -> ClusterRows:
    centres = _draw_centres(rng, rng.integers(2, 10), 2, rng.uniform(5, 8))
    return [
        c + rng.normal(size=(n_rows, 2)) / np.sqrt(rng.chisquare(4, (n_rows, 1)) / 4)
        for c in centres
    ]


def _sample_gaussians(
    rng: Rng, n_rows: int, min_distance: float, has_own_covariance: bool = False
) -> ClusterRows:
    k, n_features = rng.integers(2, 8), rng.integers(4, 16)
    shapes = [
        rng.uniform(0.4, 1.6, (n_features, 1)) * _draw_rotation(rng, n_features) for _ in range(k)
    ]
    return [
        centre
        + rng.normal(size=(int(n_rows * rng.uniform(0.4, 1.5)), n_features))
        @ shapes[c * has_own_covariance]
        for c, centre in enumerate(_draw_centres(rng, k, n_features, min_distance))
    ]


def make_overlapping_table(rng: Rng, n_rows: int) -> ClusterRows:
    return _sample_gaussians(rng, n_rows, rng.uniform(2.5, 4))


def make_own_covariances(rng: Rng, n_rows: int) -> ClusterRows:
    return _sample_gaussians(rng, n_rows, rng.uniform(3, 5), has_own_covariance=True)


def make_skewed_table(rng: Rng, n_rows: int) -> ClusterRows:
    return [np.exp(cluster / 3) for cluster in _sample_gaussians(rng, n_rows, 5)]


def make_counts(rng: Rng, n_rows: int) -> ClusterRows:
    """Generate clusters of Poisson counts."""
    return [
        rng.poisson(3 * np.exp(cluster / 4)) * 1.0 for cluster in _sample_gaussians(rng, n_rows, 8)
    ]


def make_ratings(rng: Rng, n_rows: int) -> ClusterRows:
    """Generate clusters on a five-point integer scale."""
    return [(cluster / 2).round().clip(-2, 2) for cluster in _sample_gaussians(rng, n_rows, 5)]


def make_with_flags_and_noise(rng: Rng, n_rows: int) -> ClusterRows:
    """Generate Gaussians with boolean and noise columns; one boolean shifts all features."""
    clusters = []
    for cluster in _sample_gaussians(rng, n_rows, 5.5):
        flags = rng.random((len(cluster), 3)) < [0.5, 0.5, 0.1]
        clusters.append(np.c_[cluster + flags[:, :1], flags, rng.random((len(cluster), 4))])
    return clusters


def make_shared_size(rng: Rng, n_rows: int) -> ClusterRows:
    """Generate Gaussians plus a common factor whose spread exceeds the distance between them."""
    return [
        cluster + rng.normal(0, 3, (len(cluster), 1))
        for cluster in _sample_gaussians(rng, n_rows, 6)
    ]


def make_lone_column(rng: Rng, n_rows: int) -> ClusterRows:
    """Generate two clusters that differ in one column only."""
    clusters, mixing = [], rng.normal(size=(2, 4)) * [1, 1, 1, 0]
    for c, size in enumerate([4 * n_rows, int(n_rows * rng.uniform(0.4, 3))]):
        others = rng.normal(size=(size, 2)) @ mixing + rng.normal(0, 0.7, (size, 4))
        clusters.append(np.c_[rng.normal(4.7 * c, 1, size), others])
    return clusters


def make_related_categories(rng: Rng, n_rows: int) -> ClusterRows:
    """Generate Gaussians with two one-hot categorical columns that correlate with the cluster."""
    clusters = []
    for cluster in _sample_gaussians(rng, n_rows, rng.uniform(3.5, 5)):
        levels = [
            np.where(
                rng.random(len(cluster)) < 0.7, rng.integers(3), rng.integers(3, size=len(cluster))
            )
            for _ in range(2)
        ]
        clusters.append(np.hstack([cluster[:, :5], *np.eye(3)[levels]]))
    return clusters


Family = Callable[[Rng, int], ClusterRows]
SHAPES: list[Family] = [
    *(
        make_round_blobs,
        make_overlapping_blobs,
        make_uneven_blobs,
        make_ellipses,
        make_cigars,
        make_crossing,
        make_moons,
        make_rings,
    ),
    *(
        make_ring_and_blobs,
        make_spirals,
        make_waves,
        make_boxes,
        make_bridged_discs,
        make_face,
        make_core_in_halo,
        make_specks,
        make_chain,
    ),
    make_heavy_tailed_blobs,
]
TABLES: list[Family] = [
    *(
        make_overlapping_table,
        make_own_covariances,
        make_skewed_table,
        make_counts,
        make_ratings,
        make_with_flags_and_noise,
    ),
    *(make_shared_size, make_lone_column, make_related_categories),
]
CASES = [
    *(cases.make_rotated_rings, cases.make_one_informative_column, cases.make_unequal_sizes),
    *(cases.make_tight_inside_wide, cases.make_stretched, cases.make_overlapping),
]


def generate_labelled_sets(draws: range = range(4)) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield (family, group, rows with `label`). Every fourth shape has background noise."""
    for draw in draws:
        for index, family in enumerate(SHAPES + TABLES):
            rng = np.random.default_rng([draw, index])
            clusters = family(rng, int(rng.integers(80, 350)))
            rows = np.vstack(clusters)
            truth = np.repeat(range(len(clusters)), [len(cluster) for cluster in clusters])
            if family in SHAPES and (draw + index) % 4 == 0:
                noise = rng.uniform(rows.min(0), rows.max(0), (len(rows) // 20, rows.shape[1]))
                rows, truth = np.r_[rows, noise], np.r_[truth, [-1] * len(noise)]
            group = "generated shapes" if family in SHAPES else "generated tables"
            yield family.__name__.removeprefix("make_"), group, _to_frame(rows).assign(label=truth)
        for case in CASES if draw % 2 == 0 else ():
            rows, truth = case(1_000, np.random.default_rng(draw + 1))
            yield (
                case.__name__.removeprefix("make_"),
                "generated tables",
                _to_frame(rows).assign(label=truth),
            )


def generate_imbalanced_sets(draws: range = range(36)) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield (family, group, rows with `label`) with one large cluster and a few small ones."""
    for draw in draws:
        rng = np.random.default_rng([draw, 96])
        k, n_features = rng.integers(3, 6), (2, 2, 3, 8)[draw % 4]
        centres = _draw_centres(rng, k, n_features, rng.uniform(6, 9))
        if draw % 3 == 0:
            centres = np.outer(np.arange(k), np.eye(n_features)[0]) * rng.choice([8, 20, 100])
        truth = np.repeat(
            range(k), [rng.integers(900, 2_000), *np.exp(rng.uniform(2.3, 5, k - 1)).astype(int)]
        )
        rows = centres[truth] + rng.normal(size=(len(truth), n_features))
        yield f"lopsided {draw % 5}", "generated lopsided", _to_frame(rows).assign(label=truth)


def generate_mixed_sets(draws: range = range(12)) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield (family, group, rows with `label`) with numeric, boolean and categorical columns."""
    for draw in draws:
        rng = np.random.default_rng([draw, 97])
        k = rng.integers(2, 6)
        n_rows = int(rng.integers(300, 1_000))
        n_features = rng.integers(3, 7)
        truth, flag = rng.integers(k, size=n_rows), rng.integers(2, size=n_rows)
        rows = _draw_centres(rng, k, n_features, rng.uniform(4, 6))[truth] + rng.normal(
            size=(n_rows, n_features)
        )
        rows += (rng.uniform(1, 2) * flag + rng.normal(0, 0.7, n_rows))[:, None]
        category = np.where(rng.random(n_rows) < 0.6, truth % 3, rng.integers(3, size=n_rows))
        text = {"flag": np.array(["f", "m"])[flag], "place": np.array(list("abc"))[category]}
        yield f"mixed {draw % 4}", "generated mixed", _to_frame(rows).assign(**text, label=truth)


def generate_unclustered_tables(draws: range = range(12)) -> Iterator[pd.DataFrame]:
    """Yield tables of amounts, counts, shares, flags and categories from three latent factors."""
    transforms: list[Callable[[Floats], np.ndarray]] = [
        lambda z: z,
        lambda z: np.exp(z),
        lambda z: np.exp(z) * (z > -0.3),
        lambda z: np.floor(2 * np.exp(z / 2)),
        lambda z: (0.6 + z / 2).clip(0, 1),
        lambda z: z.round().clip(-2, 2),
        lambda z: (z > 0.4) * 1.0,
        lambda z: np.array(list("abcd"))[np.digitize(z, [-0.8, 0, 1])],
    ]
    for draw in draws:
        rng = np.random.default_rng([draw, 99])
        n_rows = int(rng.integers(500, 2_500))
        n_features = int(rng.integers(3, 16))
        latent = rng.normal(size=(n_rows, 3)) * [1, 0.7, 0.5] @ rng.normal(size=(3, n_features))
        latent += rng.normal(size=(n_rows, n_features)) * rng.uniform(0.3, 1.5, n_features)
        latent /= latent.std(axis=0)
        yield pd.DataFrame(
            {f"x{j}": transforms[rng.integers(8)](z) for j, z in enumerate(latent.T)}
        )


def generate_narrow_unclustered_tables(draws: range = range(12)) -> Iterator[pd.DataFrame]:
    """Yield one to three columns of uniform, normal or lognormal noise, in some tables rounded."""
    for draw in draws:
        rng = np.random.default_rng([draw, 98])
        kind = (rng.uniform, rng.normal, rng.lognormal)[draw // 3 % 3]
        rows = kind(size=(rng.integers(200, 1_500), 1 + draw % 3))
        yield _to_frame((40 * rows).round() if draw % 2 else rows)


def _to_frame(rows: Floats) -> pd.DataFrame:
    return pd.DataFrame(rows).add_prefix("x")
