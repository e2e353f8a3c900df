"""Display text for the profiles of described columns and for the rules' agreement."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ensemble_lib.core.json_types import Record
from ensemble_lib.reporting.explanation.records import TRUE_LEVELS
from ensemble_lib.reporting.report.formatting import (
    format_list,
    format_number,
    format_percent,
    truncate_middle,
)

MAX_SHOWN_LEVELS = 3
MIN_LEVEL_SHARE = 0.05
"""Share of a cluster below which a level is not shown, unless the column is binary."""


class Statistic(NamedTuple):
    """A formatted mean or share of a described column, in one cluster and in all rows."""

    title: str
    value: str
    overall_value: str
    lift: float | None


def list_cluster_statistics(run: Record, cluster: Record) -> list[Statistic]:
    """Return the mean of each described number, and the commonest levels of each category.

    A column that is missing in at least a tenth of `cluster` also gets its missing share.
    """
    statistics = []
    for name, profile in cluster.get("profile", {}).items():
        overall = run["described"][name]
        levels: list[str | None]
        if "mean" in overall:
            levels = [None]
        elif len(overall.get("shares", ())) <= 2:
            levels = [_choose_main_level(overall)]
        else:
            levels = list(profile.get("shares", ()))
        for level in levels[:MAX_SHOWN_LEVELS]:
            is_rare = len(levels) > 2 and level and profile["shares"][level] < MIN_LEVEL_SHARE
            if not is_rare and (statistic := _build_statistic(name, level, profile, overall)):
                statistics.append(statistic)
        if profile["missing"] >= 0.1:
            shares = format_percent(profile["missing"]), format_percent(overall["missing"])
            statistics.append(Statistic(f"{truncate_middle(name)} missing", *shares, None))
    return statistics


def iter_column_statistics(
    run: Record, clusters: Sequence[Record]
) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each described column's main statistic: title, overall value, and value by cluster."""
    for name, overall in run.get("described", {}).items():
        level = None if "mean" in overall else _choose_main_level(overall)
        if total := _build_statistic(name, level, overall, overall):
            profiles = (cluster["profile"].get(name, {}) for cluster in clusters)
            statistics = (_build_statistic(name, level, profile, overall) for profile in profiles)
            yield total.title, total.value, [s.value if s else "-" for s in statistics]


def describe_rule_agreement(run: Record) -> str:
    """Return a sentence on how well the rules reproduce the clusters, or why there are none."""
    case = run["rules"]
    if not case["order"]:
        reason = run["clusters"][0]["no_rule"]
        return f"No cluster has a rule: {reason}."
    shares = [(case.get("core_agreement"), "core rows"), (case.get("agreement"), "all rows")]
    agreement = " and ".join(
        f"{format_percent(share)} of {rows}" for share, rows in shares if share is not None
    )
    sentence = f"The rules repeat the cluster for {agreement or 'the rows'}, on held-out rows"
    if without_rule := [cluster["cluster"] for cluster in run["clusters"] if not cluster["rule"]]:
        noun = "clusters" if len(without_rule) > 1 else "cluster"
        sentence += f"; no rule for {noun} {format_list(without_rule, 8)}"
    return f"{sentence}."


def _choose_main_level(overall: Record) -> str | None:
    """Return of two levels the one that means yes, or else the rarer; of more, the commonest.

    Returns None if `overall` lists no level.
    """
    levels = list(overall.get("shares", ()))
    if len(levels) == 2:
        return next((level for level in levels if level.lower() in TRUE_LEVELS), levels[1])
    return levels[0] if levels else None


def _build_statistic(
    name: str, level: str | None, profile: Record, overall: Record
) -> Statistic | None:
    """Format the share of `level` in `profile`, or else its mean; None if it has neither."""
    name, lift = truncate_middle(name), profile.get("lift")
    if level is not None and "shares" in profile:
        share = profile["shares"].get(level, 0)
        lift = (lift or {}).get(level, 0)
        # A level may be common in the cluster, yet too rare overall to be listed.
        overall_share = overall["shares"].get(level, share / (lift or 1))
        title = f"{name} = {truncate_middle(level)}"
        return Statistic(title, format_percent(share), format_percent(overall_share), lift)
    if "mean" not in profile:
        return None
    mean, overall_mean = profile["mean"], overall["mean"]
    if overall["kind"] == "date":
        return Statistic(f"mean {name}", mean, overall_mean, None)
    shares = overall.get("shares", {})
    if sum(shares.get(flag, 0) for flag in ("0", "1", "false", "true")) > 0.999:
        return Statistic(name, format_percent(mean), format_percent(overall_mean), lift)
    return Statistic(f"mean {name}", format_number(mean, 0), format_number(overall_mean, 0), lift)
