"""The settings that edit the clusters of a previous run."""

import unicodedata
from collections import Counter
from dataclasses import dataclass

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.declaration import Settings, declare_setting

MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class EditSettings(Settings):
    """Edits of the clusters of `--previous`; later refits keep them. Each flag is repeatable."""

    rename: dict[str, str] = declare_setting(
        {}, "3=Loyalists names cluster 3; 3= restores its generated name."
    )
    merge: list[list[int]] = declare_setting(
        [], "Clusters to merge; the first keeps its number.", low=0
    )
    split: list[int] = declare_setting(
        [], "Cluster to split in two; the larger part keeps its number.", low=0
    )

    def __post_init__(self) -> None:
        """Also raise `InputError` for an invalid name, or for edits that contradict each other."""
        super().__post_init__()
        self.parse_names()
        for numbers in self.merge:
            if not 2 <= len(set(numbers)) == len(numbers):
                raise InputError(
                    "--merge needs two or more different cluster numbers, such as 0,1, not "
                    f"{','.join(map(str, numbers))!r}."
                )
        targets = {numbers[0] for numbers in self.merge}
        absorbed = Counter(number for numbers in self.merge for number in numbers[1:])
        if repeated := [n for n, count in absorbed.items() if count > 1 or n in targets]:
            raise InputError(
                f"Cluster {repeated[0]} is in more than one --merge; list the clusters that "
                "belong together in one."
            )
        if conflicts := (targets | absorbed.keys()) & set(self.split):
            raise InputError(
                f"Cluster {min(conflicts)} is in both --merge and --split; choose one."
            )

    @property
    def is_empty(self) -> bool:
        return not (self.rename or self.merge or self.split)

    def parse_names(self) -> dict[int, str]:
        """Return `rename` by cluster number, without outer whitespace."""
        names = {}
        for key, name in self.rename.items():
            if not key.strip().isdecimal():
                raise InputError(
                    f"--rename needs a cluster number, as in 3=Loyalists, not {key!r}."
                )
            has_control = any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name)
            if has_control or len(name) > MAX_NAME_LENGTH:
                raise InputError(
                    f"The --rename of cluster {int(key)} must be one line of at most "
                    f"{MAX_NAME_LENGTH} characters, without control characters."
                )
            names[int(key)] = name.strip()
        return names
