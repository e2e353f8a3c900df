"""The report's table of entities by their previous and their current cluster."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_TABLE_CLUSTERS = 12
"""For each axis; the clusters with fewer entities are pooled."""
OTHERS, UNASSIGNED, ARRIVED, DEPARTED = "others", "no cluster", "arrived", "departed"

Label = int | str


class MigrationTable(NamedTuple):
    sources: list[Label]
    targets: list[Label]
    counts: Counter[tuple[Label, Label]]
    source_totals: Counter[Label]


def build_migration_table(migration: Mapping[str, Any]) -> MigrationTable:
    """Return the `migration` of run.json as a table, with arrivals and departures last."""
    entries = [*migration["counts"], *migration["arrivals"], *migration["departures"]]
    sources, targets = (_select_largest_clusters(entries, key) for key in ("from", "to"))

    def get_label(number: Label | None, shown: list[int]) -> Label:
        if number is None:
            return UNASSIGNED
        return number if number in (*shown, ARRIVED, DEPARTED) else OTHERS

    counts, totals = Counter[tuple[Label, Label]](), Counter[Label]()
    for entry in entries:
        source = get_label(entry.get("from", ARRIVED), sources)
        counts[source, get_label(entry.get("to", DEPARTED), targets)] += entry["rows"]
        totals[source] += entry["rows"]
    used_targets = {target for _, target in counts}
    return MigrationTable(
        [*sources, *(label for label in (OTHERS, UNASSIGNED, ARRIVED) if label in totals)],
        [*targets, *(label for label in (OTHERS, UNASSIGNED, DEPARTED) if label in used_targets)],
        counts,
        totals,
    )


def _select_largest_clusters(entries: list[Mapping[str, Any]], key: str) -> list[int]:
    """Return the clusters under `key` that have the most entities, in ascending order."""
    sizes = Counter[int]()
    for entry in entries:
        if entry.get(key) is not None:
            sizes[entry[key]] += entry["rows"]
    return sorted(number for number, _ in sizes.most_common(MAX_TABLE_CLUSTERS))
