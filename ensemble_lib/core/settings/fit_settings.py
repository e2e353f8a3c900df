"""The settings of a fit."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from ensemble_lib.core.errors import InputError, InsufficientDataError
from ensemble_lib.core.settings.declaration import Settings, declare_setting

MAX_CLUSTERS = 2_000
"""The limit of the ensemble, and of a consensus of labels."""
MAX_ENSEMBLE_K = 256
"""A larger given k is fitted in parts, unless another setting requires the ensemble."""
MAX_CLUSTERS_IN_PARTS = 50_000
MAX_MEMBERS = 1_000
MAX_UNITS = 200_000
CLUSTER_SIZE_TOLERANCE = 0.01
"""The fraction of `max_cluster_size` by which sampling error may take a cluster above it."""


@dataclass(frozen=True)
class ClusterSettings(Settings):
    """Common to all methods."""

    k: int | Literal["auto"] = declare_setting(
        "auto", "Number of clusters.", low=1, high=MAX_CLUSTERS_IN_PARTS
    )
    min_k: int = declare_setting(2, "Minimum k for 'auto'.", low=2, high=MAX_CLUSTERS)
    max_k: int = declare_setting(500, "Maximum k for 'auto'.", low=2, high=MAX_CLUSTERS)
    seed: int = declare_setting(0, "Random seed.", low=0)
    core_belief: float = declare_setting(0.8, "Minimum core-row belief.", low=0.5, high=1)
    fringe_floor: float = declare_setting(
        0.05, "Minimum support for another cluster's fringe.", low=0, high=1
    )
    min_cluster_size: float = declare_setting(
        0, "Minimum rows per cluster; below 1, a share of all rows.", low=0
    )

    def __post_init__(self) -> None:
        """Also raise `InputError` if k is 'auto' and `min_k` exceeds `max_k`."""
        super().__post_init__()
        if self.k == "auto" and self.min_k > self.max_k:
            raise InputError(
                f"--min-k is {self.min_k:,} and --max-k only {self.max_k:,}; raise --max-k."
            )

    def compute_min_cluster_share(self, n_rows: float) -> float:
        """Return `min_cluster_size` as a share of `n_rows`, less a rounding tolerance.

        Raises `InputError` if it exceeds `n_rows`.
        """
        size = self.min_cluster_size
        if size > max(n_rows, 1):
            raise InsufficientDataError(
                f"--min-cluster-size is {size:,.0f}, and there are only {n_rows:,.0f} rows to "
                "cluster; lower it, or give a share such as 0.05."
            )
        return (size if size < 1 else size / n_rows) * (1 - 1e-9)


@dataclass(frozen=True)
class FitSettings(ClusterSettings):
    """Clustering feature tables."""

    max_cluster_size: float = declare_setting(
        0, "Maximum rows per cluster; below 1, a share of all rows; 0 for no limit.", low=0
    )
    method: Literal["auto", "bcesf", "bcesf-sc", "bcesf-dc", "twce", "tsec"] = declare_setting(
        "auto", "Ensemble method."
    )
    levels: tuple[str, ...] | Literal["auto"] = declare_setting(
        (), "Cluster counts of the nested columns level_1, level_2, …."
    )
    noise: bool = declare_setting(False, "Leave background noise rows unassigned.")
    units: int | Literal["auto", "all"] = declare_setting(
        "auto", "Maximum weighted units for members and consensus.", low=2, high=MAX_UNITS
    )
    scaling: Literal["auto", "robust", "minmax", "standard", "none"] = declare_setting(
        "auto",
        "Column scaling; 'auto' is 'robust' for plain columns and keeps a vector's geometry.",
    )
    distance: Literal["euclidean", "cosine", "haversine"] = declare_setting(
        "euclidean", "Row distance; 'haversine' takes latitude and longitude in degrees."
    )
    n_members: int | None = declare_setting(
        None,
        "Overrides a paper method's member count.",
        low=1,
        high=MAX_MEMBERS,
    )
    neighbours: int = declare_setting(7, "Nearest units in a row's kNN vote.", low=1, high=50)
    fusion: Literal["discounted", "paper", "votes"] | None = declare_setting(
        None, "Overrides the method's rule for fusing units' results into belief."
    )
    selection_units: int = declare_setting(
        500, "Maximum units for backward selection's scoring.", low=10, high=5_000
    )
    density_quantile: float = declare_setting(
        0.02, "Density-peaks radius, as a distance quantile.", low=1e-6, high=1
    )

    def __post_init__(self) -> None:
        """Also validate `levels` against k, and normalise it to 'auto' or sorted counts."""
        super().__post_init__()
        if self.levels == ("auto",):
            object.__setattr__(self, "levels", "auto")
        if self.levels == "auto":
            if (max_count := self.max_k if self.k == "auto" else self.k) < 3:
                raise InputError(
                    f"--levels groups the clusters, and needs 3 or more, not {max_count}."
                )
        elif self.levels and self.k != "auto" and self.k < self.level_counts[-1]:
            raise InputError(
                f"--levels groups the clusters, so none can have more than the {self.k} asked for; "
                "without k, the clusters are the finest level."
            )
        elif self.levels:
            object.__setattr__(self, "levels", tuple(map(str, self.level_counts)))

    @property
    def level_counts(self) -> list[int]:
        """The levels' distinct counts, ascending; empty for 'auto'; `InputError` if invalid."""
        counts = () if self.levels == "auto" else [count.strip() for count in self.levels]
        if not all(
            count.isdecimal() and 1 <= int(count) <= MAX_CLUSTERS_IN_PARTS for count in counts
        ):
            raise InputError(
                f"--levels must be 'auto' or integers from 1 to {MAX_CLUSTERS_IN_PARTS:,}, such "
                f"as 4,12,40, not {','.join(counts)!r}."
            )
        return sorted(set(map(int, counts)))

    def with_k_for_levels(self) -> Self:
        """Return settings whose automatic k suits `levels`: the finest count, or at least 3."""
        if self.k != "auto" or not self.levels:
            return self
        if self.levels == "auto":
            return replace(self, min_k=max(self.min_k, 3))
        return replace(self, k=self.level_counts[-1])


def format_min_size_warning(cluster_count: int, requested_count: int) -> str:
    """Format the warning that `min_cluster_size` left fewer clusters than requested."""
    return (
        f"Only {cluster_count} of the {requested_count} clusters could be made as large as "
        "--min-cluster-size."
    )
