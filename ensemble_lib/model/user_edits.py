"""The edits that the user requested and that are still in force, by cluster number."""

from dataclasses import dataclass, field

from ensemble_lib.core.serialization import stored


@stored("user_edits")
@dataclass(frozen=True)
class UserEdits:
    renamed: list[int] = field(default_factory=list)
    """The clusters whose names come from `rename`, and so take precedence over hint labels."""
    merges: list[list[int]] = field(default_factory=list)
    """Each is a cluster, followed by the clusters that were merged into it."""
    splits: list[list[int]] = field(default_factory=list)
    """Each is a cluster, and the cluster that was split from it."""

    @property
    def merged_numbers(self) -> set[int]:
        """The clusters that a refit must not split."""
        return {merge[0] for merge in self.merges}

    @property
    def split_numbers(self) -> set[int]:
        """The clusters that a refit must not merge."""
        return {number for split in self.splits for number in split}
