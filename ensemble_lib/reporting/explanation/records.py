"""Explanations as stored in run.json. A job that only assigns rows needs no other module here."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ensemble_lib.core.json_types import Record

MIN_DESCRIBED_ROWS = 5
"""Statistics of fewer rows would disclose the rows' values."""
PHRASES_PER_NAME = 3
MAX_EXTRA_PHRASES = 2
"""Phrases appended to names that would otherwise collide."""
TRUE_LEVELS = frozenset({"yes", "y", "true", "1"})
"""Lower-case levels that mean yes."""
_QUOTED_IDENTIFIER = re.compile(r"`((?:[^`]|``)*)`")
_INHERITED_KEYS = (
    "cluster",
    "rare",
    "group",
    "rule",
    "precision",
    "recall",
    "no_rule",
    "stability",
)


def extract_inherited_explanations(run: Mapping[str, Any]) -> Record:
    """Return the rules and stability of `run`, for a run that assigns rows with its model."""
    clusters = [
        {key: cluster[key] for key in _INHERITED_KEYS if key in cluster}
        for cluster in run.get("clusters", ())
    ]
    return {"clusters": clusters} | ({"rules": run["rules"]} if "rules" in run else {})


def get_cluster_names(run: Mapping[str, Any]) -> dict[int, str]:
    """Return the generated names in the record `run` by cluster number, omitting unnamed ones."""
    return {
        cluster["cluster"]: cluster.get("generated_name", cluster["name"])
        for cluster in run.get("clusters", ())
        if "name" in cluster
    }


def get_display_names(run: Mapping[str, Any]) -> dict[int, str]:
    """Return each cluster's name in the record `run` by number, or else its default name."""
    return {
        entry["cluster"]: entry.get("name") or _format_default_name(entry["cluster"])
        for entry in run["clusters"]
    }


def apply_given_names(run: Record, names: Mapping[int, str]) -> Record:
    """Return `run` with the user's `names`; each replaced name stays as `generated_name`."""
    if not names:
        return run
    generated = get_display_names(run)
    clusters = [
        {"cluster": number, "name": names.get(number, name)}
        | ({"generated_name": name} if number in names else {})
        for number, name in generated.items()
    ]
    return merge_records(run, {"clusters": clusters})


def rename_clusters(run: Record, names: Mapping[int, str]) -> Record:
    """Return a copy of the record `run` with `names`, given by cluster number."""
    clusters = [{"cluster": number, "name": name} for number, name in names.items()]
    return merge_records(run, {"clusters": clusters})


def merge_records(run: Record, *parts: Record) -> Record:
    """Return `run` updated with `parts`; entries of `clusters` are merged by cluster number."""
    clusters = {cluster["cluster"]: dict(cluster) for cluster in run["clusters"]}
    for part in parts:
        run = run | part
        for cluster in part.get("clusters", ()):
            clusters[cluster["cluster"]] |= cluster
    return run | {"clusters": list(clusters.values())}


def apply_keyword_names(run: Record) -> Record:
    """Return `run` with clusters named by the keywords of a described text, if any.

    Names that would collide get more keywords, and finally the cluster's number.
    """
    clusters = run["clusters"]
    has_described_text = any(one["kind"] == "text" for one in run.get("described", {}).values())
    if not (has_described_text and any(cluster.get("keywords") for cluster in clusters)):
        return run
    phrases = [
        cluster.get("keywords") or ([cluster["name"]] if "name" in cluster else [])
        for cluster in clusters
    ]
    numbers = [cluster["cluster"] for cluster in clusters]
    names = build_unique_names(phrases, numbers)
    return rename_clusters(run, dict(zip(numbers, names, strict=True)))


def build_unique_names(phrases: Sequence[Sequence[str]], numbers: Sequence[int]) -> list[str]:
    """Join each cluster's first phrases; on a collision add more, and finally its number."""
    names = [", ".join(options[:PHRASES_PER_NAME]) for options in phrases]
    for n_extra in range(1, MAX_EXTRA_PHRASES + 1):
        phrase_sets = [frozenset(name.split(", ")) for name in names]
        set_counts = Counter(phrase_sets)
        for index, phrase_set in enumerate(phrase_sets):
            if set_counts[phrase_set] > 1:
                names[index] = ", ".join(phrases[index][: PHRASES_PER_NAME + n_extra])
    names = [
        name or _format_default_name(number) for name, number in zip(names, numbers, strict=True)
    ]
    name_counts = Counter(names)
    return [
        f"{name} #{number}" if name_counts[name] > 1 else name
        for name, number in zip(names, numbers, strict=True)
    ]


def _format_default_name(number: int) -> str:
    """Return the name of an unnamed cluster, such as "cluster 3"."""
    return f"cluster {number}"


def convert_to_standard_quotes(sql: str) -> str:
    """Replace the backticks around identifiers with double quotes, for DuckDB and PostgreSQL.

    This is safe because no literal in a rule contains a backtick.
    """

    def quote_identifier(match: re.Match[str]) -> str:
        escaped = match[1].replace("``", "`").replace('"', '""')
        return f'"{escaped}"'

    return _QUOTED_IDENTIFIER.sub(quote_identifier, sql)


def build_case_expression(run: Mapping[str, Any], standard_quotes: bool = False) -> str | None:
    """Return the content of rules.sql for the record `run`; None if no cluster has a rule."""
    rules = {cluster["cluster"]: cluster.get("rule") for cluster in run.get("clusters", ())}
    case = run.get("rules", {})
    if groups := [group for group in run.get("groups", ()) if "rules" in group]:
        sql = _format_case([_build_group_branch(group, rules) for group in groups], None)
    elif case.get("order"):
        sql = _format_case([(rules[number], number) for number in case["order"]], case["else"])
    else:
        return None
    return f"{convert_to_standard_quotes(sql) if standard_quotes else sql}\n"


def _build_group_branch(group: Record, rules: Mapping[int, Any]) -> tuple[str, object]:
    """Return the condition of `group`, and the nested CASE expression or number that it selects."""
    condition, case = group["condition"], group["rules"]
    branches = [(strip_group_condition(rules[n], condition), n) for n in case["order"]]
    if not branches:
        return condition, group["clusters"][0] if len(group["clusters"]) == 1 else "NULL"
    return condition, _format_case(branches, case["else"], "  ")


def strip_group_condition(rule: str, condition: str) -> str:
    """Return the part of a cluster's `rule` that follows the `condition` of its group."""
    return "TRUE" if rule == condition else rule.removeprefix(f"{condition} AND (")[:-1]


def _format_case(
    branches: Sequence[tuple[str, object]], default: int | None, indent: str = ""
) -> str:
    lines = [f"  WHEN {condition} THEN {result}" for condition, result in branches]
    else_line = f"  ELSE {'NULL' if default is None else default}"
    return f"\n{indent}".join(["CASE", *lines, else_line, "END"])
