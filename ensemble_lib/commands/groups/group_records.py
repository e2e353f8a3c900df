"""The `groups` of run.json, and the entries that summarise them for the whole run."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from ensemble_lib.commands.group_counts import GROUP_TOTALS
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.quoting import format_truncated_list
from ensemble_lib.model.group_keys import GroupKey, format_group_label, parse_key_value
from ensemble_lib.model.grouped_model import Group, GroupedEncoder, GroupedModel
from ensemble_lib.model.monitoring.verdict import build_verdict
from ensemble_lib.reporting.explanation.group_sql import format_group_condition
from ensemble_lib.reporting.explanation.records import (
    extract_inherited_explanations,
    get_cluster_names,
    rename_clusters,
)
from ensemble_lib.reporting.group_runs import (
    REFIT_STATUSES,
    get_group_key,
    get_refit_status,
    list_group_runs,
)
from ensemble_lib.reporting.report.formatting import format_count, truncate_middle
from ensemble_lib.reporting.shares import get_cluster_weight, get_totals

MAX_WARNINGS = 10
"""Of the groups' distinct warnings; each group's entry has all of its own."""
MAX_LISTED_GROUPS = 3
_INHERITED_KEYS = (
    *("condition", "k", "verdict", "features", "k_choice", "hints", "edits", "settings"),
    "pending_settings",
)
_FEATURE_LISTS = ("categories", "tags", "text")
_LINEAGE_EVENTS = ("kept", "born", "split", "merged", "gone")


def build_group_identity(encoder: GroupedEncoder, key: GroupKey) -> Record:
    """Return the group's `key` by column, its `label` for messages, and its SQL `condition`."""
    values = map(parse_key_value, key, encoder.key_types)
    return {
        "key": dict(zip(encoder.key_columns, values, strict=True)),
        "label": format_group_label(encoder.key_columns, key),
        "condition": format_group_condition(encoder.key_columns, encoder.key_types, key),
    }


def describe_group(encoder: GroupedEncoder, group: Group, previous: Record) -> Record:
    """Return the record of a `group` that this run does not fit, in the form of a run record.

    `previous` is its last record; a model that an estimator saved has none.
    """
    record = build_group_identity(encoder, group.key)
    if group.packed is None:
        cluster = {"cluster": group.numbers[0], "name": "all rows", "rule": record["condition"]}
        return record | {
            "clusters": [cluster | {"precision": 1.0, "recall": 1.0, "stability": None}],
            "k": 1,
            "verdict": build_verdict(1, 1, None),
            "rules": {"order": [], "else": group.numbers[0]},
            "skipped": previous.get("skipped", "There were too few rows or values."),
        }
    if previous:
        explanations = extract_inherited_explanations(previous)
        record |= rename_clusters(explanations, get_cluster_names(previous))
        return record | {key: previous[key] for key in _INHERITED_KEYS if key in previous}
    model = group.load_model()
    assert model
    k, baseline = model.cluster_count, model.baseline
    return record | {
        "clusters": [{"cluster": number} for number in sorted(group.numbers)],
        "k": k,
        "verdict": build_verdict(k, 1, baseline.contrast, baseline.is_k_guessed),
    }


def inherit_group_explanations(model: GroupedModel, fitted: Record) -> Record:
    """Return `groups` and `clusters` for a run that assigns rows with the model of `fitted`."""
    runs = {get_group_key(run): run for run in list_group_runs(fitted)}
    return flatten_group_runs(
        [describe_group(model.encoder, group, runs.get(group.key, {})) for group in model.groups]
    )


def flatten_group_runs(runs: Sequence[Record]) -> Record:
    """Invert `list_group_runs`: return `groups`, and all `clusters` with their group's label."""
    clusters = [
        {"cluster": entry["cluster"], "group": run["label"]} | entry
        for run in runs
        for entry in run["clusters"]
    ]
    groups = [run | {"clusters": [entry["cluster"] for entry in run["clusters"]]} for run in runs]
    return {"clusters": sorted(clusters, key=lambda entry: entry["cluster"]), "groups": groups}


def merge_group_totals(record: Record, progress: Progress) -> Record:
    """Return a pass's `record` with its counts in `groups`; warn of rows of unseen groups."""
    record = dict(record)
    unseen, *totals = record.pop(GROUP_TOTALS)
    groups = [group | entry for group, entry in zip(record["groups"], totals, strict=True)]
    for group, run in zip(groups, list_group_runs(record), strict=True):
        weights = [get_cluster_weight(entry) for entry in run["clusters"]]
        belief_sum = sum(
            entry["belief"] * w for entry, w in zip(run["clusters"], weights, strict=True)
        )
        group["belief"] = {"mean": round(belief_sum / (sum(weights) or 1), 6)}
    if "migration" in record:
        _add_migration(groups, record["migration"])
    if row_count := unseen["rows"]["total"]:
        progress.warn(
            f"{format_count(row_count, 'row')} got no cluster, as the fit did not see the group; "
            "`ensemble cluster` with --previous adds new groups."
        )
    key_drift = round(get_totals(unseen)["total"] / get_totals(record)["total"], 6)
    rows = record["rows"] | {"unseen_group": row_count}
    return record | {"groups": groups, "rows": rows, "key_drift": key_drift}


def summarise_verdicts(groups: Sequence[Record]) -> Record:
    """Return a `verdict` with the word of most groups that have several clusters."""
    counts = Counter(group["verdict"]["word"] for group in groups if group["k"] > 1)
    parts = [f"{count:,} {word}" for word, count in counts.most_common()]
    if single_count := len(groups) - counts.total():
        parts.append(f"{single_count:,} of one cluster")
    sentence = f"{format_count(len(groups), 'group')}: {', '.join(parts)}."
    return {"word": counts.most_common(1)[0][0] if counts else "weak", "sentence": sentence}


def summarise_features(
    groups: Sequence[Record], encoder: GroupedEncoder, left_out: Mapping[str, str]
) -> Record:
    """Return the `features` that any group uses, with `left_out` and the groups' own reasons."""
    entries = [group["features"] for group in groups if "features" in group]
    reasons = {name: text for entry in entries for name, text in entry["left_out"].items()}
    used = encoder.features
    reasons = {name: text for name, text in (reasons | dict(left_out)).items() if name not in used}
    lists = {
        key: list(dict.fromkeys(name for entry in entries for name in entry.get(key, ())))
        for key in _FEATURE_LISTS
    }
    return {"used": used, "left_out": reasons} | {key: v for key, v in lists.items() if v}


def summarise_drift(groups: Sequence[Record]) -> Record:
    """Return `drift`: that of the group with the highest score, which it names; {} without any."""
    measured = [group for group in groups if "drift" in group]
    worst = max(measured, key=lambda group: group["drift"]["score"], default=None)
    return {"drift": {"group": worst["label"]} | worst["drift"]} if worst else {}


def summarise_refits(groups: Sequence[Record], previous_name: str) -> Record:
    """Return `refit`, `refit_reason`, `lineage` and any `edits` over all counted `groups`."""
    refitted = [group for group in groups if "refit" in group]
    counts = Counter(group["refit"] for group in refitted)
    statuses = Counter(map(get_refit_status, groups))
    parts = [f"{statuses[status]:,} {status}" for status in REFIT_STATUSES if statuses[status]]
    outcome = "kept" if counts.keys() <= {"kept"} else "adjusted"
    lineages = [group["lineage"] for group in groups if "lineage" in group]
    lineage = {key: [item for each in lineages for item in each[key]] for key in _LINEAGE_EVENTS}
    sizes = [get_totals(group)["total"] for group in refitted]
    changed = sum(g["lineage"]["changed_share"] * n for g, n in zip(refitted, sizes, strict=True))
    lineage_entries = {"previous": previous_name, **lineage}
    record = {
        "refit": "afresh" if counts.keys() == {"afresh"} else outcome,
        "refit_reason": f"Groups: {', '.join(parts)}.",
        "lineage": lineage_entries | {"changed_share": round(changed / (sum(sizes) or 1), 6)},
    }
    if edits := [group["edits"] for group in groups if "edits" in group]:
        record["edits"] = {key: [item for each in edits for item in each[key]] for key in edits[0]}
    return record


def report_group_warnings(groups: Sequence[Record], progress: Progress) -> None:
    """Warn once of each of the groups' most frequent warnings, naming the groups."""
    labels = defaultdict(list)
    for group in groups:
        for warning in group.get("warnings", ()):
            labels[warning].append(truncate_middle(group["label"]))
    warnings = sorted(labels, key=lambda warning: -len(labels[warning]))
    for warning in warnings[:MAX_WARNINGS]:
        listed = format_truncated_list(labels[warning], MAX_LISTED_GROUPS, repr)
        progress.warn(f"Group{'s' if labels[warning][1:] else ''} {listed}: {warning}")
    if omitted := warnings[MAX_WARNINGS:]:
        progress.warn(f"The record's `groups` have {format_count(len(omitted), 'more warning')}.")


def _add_migration(groups: Sequence[Record], migration: Record) -> None:
    """Give each group the unweighted `migration` of the entities that are now in it."""
    by_cluster = {number: group for group in groups for number in group["clusters"]}
    for entry in (entry for entry in migration["counts"] if entry["to"] is not None):
        counts = by_cluster[entry["to"]].setdefault("migration", {"matched": 0, "moved": 0})
        counts["matched"] += entry["rows"]
        counts["moved"] += entry["rows"] * (entry["from"] != entry["to"])
        counts["moved_share"] = round(counts["moved"] / counts["matched"], 6)
