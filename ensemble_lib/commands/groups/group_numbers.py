"""Cluster and level numbers that are unique over all groups, and stable across refits."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ensemble_lib.core.json_types import Record
from ensemble_lib.model.grouped_model import Group, GroupedModel
from ensemble_lib.model.level_mapping import Level
from ensemble_lib.model.user_edits import UserEdits

FIRST_PROVISIONAL_NUMBER = 10**9
"""Each task numbers its new clusters from here, so that no text has such a number by chance."""
_NUMBER_KEYS = frozenset({"cluster", "order", "else", "kept", "born", "gone", "from", "into"})
"""The keys of a record that hold cluster numbers."""
_NUMBERED_SECTIONS = ("clusters", "rules", "hints", "edits", "lineage")
_PROVISIONAL_NUMBER = re.compile(r"(?:(?<=[Cc]luster )|(?<= #))10000\d{5}\b")
"""In a default name, in the suffix of a repeated name, or in a warning."""


@dataclass(frozen=True)
class NumberShift:
    """Moves a group's new clusters from their provisional numbers to those from `first_number`."""

    first_number: int

    def apply_to_group(self, group: Group) -> Group:
        edits = UserEdits(**{n: self._shift_numbers(v) for n, v in asdict(group.edits).items()})
        return replace(group, numbers=self._shift_numbers(group.numbers), edits=edits)

    def apply_to_record(self, record: Record) -> Record:
        """Return a group's `record` with the final numbers, also in default names and warnings."""
        sections = {n: self._shift_section(record[n]) for n in _NUMBERED_SECTIONS if n in record}
        for entry in (entry for entry in sections["clusters"] if "name" in entry):
            entry["name"] = _PROVISIONAL_NUMBER.sub(self._shift_match, entry["name"])
        warnings = [_PROVISIONAL_NUMBER.sub(self._shift_match, w) for w in record["warnings"]]
        return record | sections | {"warnings": warnings}

    def _shift_numbers(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._shift_numbers, value))
        is_new = value is not None and value >= FIRST_PROVISIONAL_NUMBER
        return value - FIRST_PROVISIONAL_NUMBER + self.first_number if is_new else value

    def _shift_section(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: self._shift_numbers(item) if key in _NUMBER_KEYS else self._shift_section(item)
                for key, item in value.items()
            }
        return list(map(self._shift_section, value)) if isinstance(value, list) else value

    def _shift_match(self, match: re.Match[str]) -> str:
        return str(self._shift_numbers(int(match[0])))


def combine_levels(
    groups: Sequence[Group], min_depth: int, previous: GroupedModel | None
) -> tuple[Level, ...]:
    """Return the levels of all `groups`; one with fewer levels repeats its clusters in the rest."""
    levels = []
    for depth in range(max(min_depth, *(len(group.level_numbers) for group in groups))):
        nodes = list(_iter_level_nodes(groups, depth))
        if all(is_cluster for _, is_cluster, _ in nodes):
            levels.append(Level())
            continue
        numbers, next_number = {}, 0
        if previous and depth < len(previous.levels):
            level = previous.levels[depth]
            previous_numbers = level.get_group_numbers(previous.numbers).tolist()
            previous_nodes = _iter_level_nodes(previous.groups, depth)
            numbers = dict(zip(previous_nodes, previous_numbers, strict=True))
            next_number = max(level.next_number, max(previous_numbers) + 1)
        for node in (node for node in nodes if node not in numbers):
            numbers[node], next_number = next_number, next_number + 1
        levels.append(Level(np.array([numbers[node] for node in nodes]), next_number))
    return tuple(levels)


def _iter_level_nodes(groups: Sequence[Group], depth: int) -> Iterator[tuple[Any, bool, int]]:
    """Yield for each cluster its group's key, whether it is its own parent, and that number."""
    for group in groups:
        parents = group.level_numbers[depth] if depth < len(group.level_numbers) else None
        yield from ((group.key, parents is None, number) for number in parents or group.numbers)
