"""The report's headline: the cluster count, the verdict, and the fringe and drift in brief."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ensemble_lib.model.monitoring.column_drift import DRIFT_WARNING_THRESHOLD, format_changes
from ensemble_lib.reporting.report.formatting import format_count, format_list, format_percent
from ensemble_lib.reporting.report.row_text import describe_repeated_ids, describe_weights
from ensemble_lib.reporting.report.steering_text import describe_migration, describe_size_limit
from ensemble_lib.reporting.shares import get_totals

CLEAR_SEPARATION, WEAK_SEPARATION = 0.7, 0.3
"""Thresholds at which a cluster is named as an exception to the verdict."""
MIN_STABLE_JACCARD = 0.75
"""Clusters that all have this stability are a usable segmentation, even if they are weak."""


class Headline(NamedTuple):
    grade: str
    """The verdict's word, or 'plain' for a single cluster or a stable segmentation."""
    title: str
    sentences: list[str]


def build_headline(run: Mapping[str, Any], separation: Mapping[int, float]) -> Headline:
    """Summarise the record `run`. `separation` is by cluster number, where it was measured."""
    rows, k = run["rows"], run["k"]
    grade = "plain" if k == 1 else run["verdict"]["word"]
    noun = "cluster" if grade in ("plain", "weak") else f"{grade} cluster"
    verdict = run["verdict"]["sentence"]
    if grade == "weak":  # the word is about separation, which a segmentation does not need
        verdict = (
            f"Their separation is weak. {verdict}" if "contrast" in run["verdict"] else verdict
        )
        if all((entry.get("stability") or 0) >= MIN_STABLE_JACCARD for entry in run["clusters"]):
            grade, noun = "plain", "stable cluster"
            verdict = f"They recur in fits on resamples, so they can serve as segments. {verdict}"
    title = f"{format_count(k, noun)} in {format_count(rows['total'], 'row')}"
    sentences = [
        describe_repeated_ids(run),
        verdict,
        _describe_exceptions(run, separation),
        _describe_k_choice(run),
        describe_size_limit(run),
        describe_weights(run),
        _describe_row_counts(rows, get_totals(run)),
        _describe_drift(run),
        describe_migration(run),
    ]
    return Headline(grade, title, [sentence for sentence in sentences if sentence])


def build_group_headline(run: Mapping[str, Any]) -> Headline:
    """Summarise the record `run`, which has `groups`."""
    rows, groups = run["rows"], format_count(len(run["groups"]), "group")
    clusters = format_count(run["k"], "cluster")
    title = f"{groups} with {clusters}, in {format_count(rows['total'], 'row')}"
    drift = _describe_drift(run)
    sentences = [
        describe_repeated_ids(run),
        run["verdict"]["sentence"],
        describe_weights(run),
        _describe_row_counts(rows, get_totals(run)),
        run.get("refit_reason", ""),
        drift and f"The drift is highest in {run['drift']['group']}. {drift}",
        describe_migration(run),
    ]
    return Headline(run["verdict"]["word"], title, [sentence for sentence in sentences if sentence])


def _describe_exceptions(run: Mapping[str, Any], separation: Mapping[int, float]) -> str:
    """Name the clusters whose separation contradicts the verdict, unless they are the majority."""
    if run["verdict"]["word"] == "clear":
        exceptions = [number for number, score in separation.items() if score < WEAK_SEPARATION]
        predicate = "run{} into a neighbour"
    else:
        exceptions = [number for number, score in separation.items() if score >= CLEAR_SEPARATION]
        predicate = "stand{} well apart"
    if not exceptions or 2 * len(exceptions) > len(separation):
        return ""
    noun, ending = ("Clusters", "") if len(exceptions) > 1 else ("Cluster", "s")
    return f"{noun} {format_list(sorted(exceptions), 8)} {predicate.format(ending)}."


def _describe_row_counts(rows: Mapping[str, int], totals: Mapping[str, float]) -> str:
    """Describe the fringe rows, the noise rows and the rows without a usable value."""

    def format_rows(key: str) -> str:
        return f"{format_count(rows[key], 'row')} ({format_percent(totals[key] / totals['total'])})"

    if n_fringe := rows["fringe"]:
        verb = "is" if n_fringe == 1 else "are"
        text = f"{format_rows('fringe')} {verb} in a fringe, less certain than the core rows."
    else:
        text = "No row is in a fringe."
    if n_noise := rows.get("noise", 0):
        text += f" {format_rows('noise')} got no cluster, as noise."
    if n_unseen := rows.get("unseen_group", 0):
        text += (
            f" {format_count(n_unseen, 'row')} of groups that the fit did not see got no cluster."
        )
    if n_empty := rows["unassigned"] - n_noise - n_unseen:
        text += f" {format_count(n_empty, 'row')} had no usable value and got no cluster."
    return text


def _describe_k_choice(run: Mapping[str, Any]) -> str:
    """Return a sentence on how reliably k was chosen; "" if `run` has no `k_choice`."""
    choice = run.get("k_choice")
    if not choice:
        return ""
    if choice.get("at_limit"):
        return "The number of clusters is the largest that was tried, so there may be more."
    if choice.get("clear"):
        return "The number of clusters was chosen from the data."
    if alternatives := choice.get("alternatives"):
        counts = " or ".join(map(str, alternatives))
        return f"The number of clusters is a compromise: resamples preferred {counts}."
    return "No number of clusters stood out, so this one is a guess."


def _describe_drift(run: Mapping[str, Any]) -> str:
    """Return a sentence with the drift score and, if it is high, the changes; "" without one."""
    if "drift" not in run:
        return ""
    score = run["drift"]["score"]
    if score <= DRIFT_WARNING_THRESHOLD:
        return f"The rows look much like those of the earlier fit (drift {score:.2f})."
    changes = format_changes(run["drift"].get("changes", {}))
    details = f": {changes}" if changes else ""
    return f"The rows have drifted since the earlier fit (drift {score:.2f}){details}."
