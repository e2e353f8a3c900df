"""The settings of the commands whose input is label columns."""

from dataclasses import dataclass
from typing import Literal

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.declaration import Settings, declare_setting
from ensemble_lib.core.settings.fit_settings import MAX_CLUSTERS, ClusterSettings


@dataclass(frozen=True)
class MemberSettings(Settings):
    """Member selection. Names are case-insensitive."""

    members: tuple[str, ...] = declare_setting((), "Member columns; default: all label columns.")
    exclude: tuple[str, ...] = declare_setting((), "Non-member columns.")


@dataclass(frozen=True)
class ConsensusSettings(ClusterSettings):
    """Combining members' labels."""

    consensus: Literal[
        "diffusion", "voting", "eac", "cspa", "mcla", "hbgf", "weac", "gp-mgla",
        "lwea", "lwgp", "pta", "ptgp", "ecpcs-hc", "ecc", "tsec", "ds",
    ] = declare_setting("diffusion", "Consensus function.")  # fmt: skip

    def __post_init__(self) -> None:
        """Also raise `InputError` if k exceeds `MAX_CLUSTERS`."""
        super().__post_init__()
        if self.k != "auto" and self.k > MAX_CLUSTERS:
            raise InputError(f"-k is {self.k:,}, but a consensus takes at most {MAX_CLUSTERS:,}.")


@dataclass(frozen=True)
class PairSettings(Settings):
    """Row pairs to write."""

    id: str | None = declare_setting(None, "Unique row-identifier column; required.")
    min: float = declare_setting(
        0.5, "Minimum share of members that co-cluster a pair.", low=0, high=1
    )
    top: int = declare_setting(10, "Maximum partners per row, strongest first.", low=1)
