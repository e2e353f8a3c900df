"""A SQL rule for each cluster, fitted on training rows and scored on held-out rows."""

from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, divide_or_default, sum_by_group
from ensemble_lib.core.json_types import Record
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.reporting.explanation.bins import Bins
from ensemble_lib.reporting.explanation.row_sampling import RowSubset, find_describable_clusters
from ensemble_lib.reporting.explanation.rule_search import (
    Rule,
    evaluate_case,
    find_rules,
    match_rule,
    sum_matched_weights,
)
from ensemble_lib.reporting.explanation.rule_sql import ColumnSql, build_column_sql, join_conditions
from ensemble_lib.reporting.explanation.synthetic_rows import add_synthetic_rows

FRINGE_WEIGHT = 0.3
"""Fringe rows help to locate a border, but do not justify a condition of their own."""
MIN_CORRECTED_SHARE, MIN_CORRECTED_ROWS = 0.004, 0.5
"""What a condition must correct: as a share of its cluster, and in real training rows."""
MIN_KAPPA = 0.55
"""A rule is discarded below this Cohen's kappa with its cluster."""
REASON_TOO_FEW_ROWS = "too few rows"
REASON_NO_COLUMNS = "the features are not plain columns"
REASON_POOR_FIT = "no short rule fits"


class RuleRecords(NamedTuple):
    clusters: list[Record]
    """By cluster index: `rule`, `precision` and `recall`, or nulls and `no_rule`."""
    case: Record
    """The `rules` entry of run.json."""


def fit_rules(
    fit: Fit,
    bins: Bins,
    training: RowSubset,
    held_out: RowSubset,
    rng: np.random.Generator,
    total_k: int,
) -> RuleRecords:
    """Search a rule for each cluster on `training`, and report its scores on `held_out`.

    A cluster that is too small, or whose rule's kappa is below `MIN_KAPPA`, gets a reason instead
    of a rule. So do those that `fit` omits of the model's `total_k`; their rows have no cluster.
    """
    k, numbers, sample = fit.model.k, fit.model.numbers.tolist(), fit.labelled_sample
    if k == 1 and not (held_out.clusters == 1).any():
        record = {"rule": "TRUE", "precision": 1.0, "recall": 1.0}
        return RuleRecords([record], {"order": numbers, "else": numbers[0]})
    columns = [sql for column in bins.columns if (sql := build_column_sql(column, fit.sample.rows))]
    if not columns or not len(held_out.indices):
        reason = REASON_TOO_FEW_ROWS if columns else REASON_NO_COLUMNS
        return RuleRecords([_build_no_rule_record(reason)] * total_k, {"order": [], "else": None})

    bins = Bins([sql.column for sql in columns])
    row_counts = np.bincount(training.clusters, minlength=k)[:k]
    is_eligible = find_describable_clusters(fit) & (row_counts > 0)
    values, labels, core, weights = add_synthetic_rows(fit, training, rng)
    cells = bins.find_cells(values)
    is_fringe = np.append(is_eligible, False)[labels] & ~core
    weights = weights * np.where(is_fringe, FRINGE_WEIGHT, 1)
    cost_shares = MIN_CORRECTED_ROWS / np.maximum(row_counts, 1)
    costs = sum_by_group(labels, weights, k)[:k] * cost_shares.clip(MIN_CORRECTED_SHARE, 0.1)
    rules, order, default = find_rules(bins, cells, labels, weights, costs * is_eligible)

    training_matches = _match_rules(rules, bins, cells[: len(training.indices)])
    matches = _match_rules(rules, bins, bins.find_cells(sample.values[held_out.indices]))
    precision, recall, held_out_kappa = _score_rules(matches, held_out)
    # A small cluster has too few held-out rows to be scored on them alone.
    _, _, training_kappa = _score_rules(training_matches, training)
    is_accepted = (held_out_kappa + training_kappa) / 2 >= MIN_KAPPA
    records = [
        {
            "rule": _format_rule(rules[index], columns),
            "precision": round(float(precision[index]), 3),
            "recall": round(float(recall[index]), 3),
        }
        if is_accepted[index]
        else _build_no_rule_record(REASON_POOR_FIT if is_eligible[index] else REASON_TOO_FEW_ROWS)
        for index in range(k)
    ]
    records += [_build_no_rule_record(f"not among the {k} largest clusters")] * (total_k - k)

    order = [index for index in order if is_accepted[index]]
    # ELSE must not assign the rows of a cluster without a rule to another cluster.
    if default not in order or not is_accepted[is_eligible].all() or k < total_k:
        default = k
    case = {"order": [numbers[index] for index in order], "else": [*numbers, None][default]}
    is_correct = evaluate_case(matches, order, default) == held_out.clusters
    is_correct &= (held_out.clusters < k) | (k == total_k)
    core_weights = held_out.weights * sample.assignments.core[held_out.indices]
    for key, row_weights in (("agreement", held_out.weights), ("core_agreement", core_weights)):
        if order and row_weights.any():
            case[key] = round(float(np.average(is_correct, weights=row_weights)), 3)
    return RuleRecords(records, case)


def _build_no_rule_record(reason: str) -> Record:
    return {"rule": None, "precision": None, "recall": None, "no_rule": reason}


def _match_rules(rules: list[Rule], bins: Bins, cells: Ints) -> Bools:
    """Return rules × rows: whether the row satisfies the rule."""
    bin_indices = bins.to_bin_indices(cells)
    return np.array([match_rule(rule, bin_indices) for rule in rules])


def _score_rules(matches: Bools, rows: RowSubset) -> tuple[Floats, Floats, Floats]:
    """Return each rule's precision, recall and Cohen's kappa; `matches` is rules × rows."""
    k = len(matches)
    confusion = sum_matched_weights(matches, rows.clusters, rows.weights)
    hits, matched = confusion.diagonal(), confusion.sum(axis=1)
    sizes = sum_by_group(rows.clusters, rows.weights, k)[:k]
    expected_hits = matched * sizes / rows.weights.sum()
    max_hits = (matched + sizes) / 2
    kappa = divide_or_default(hits - expected_hits, max_hits - expected_hits)
    return divide_or_default(hits, matched), divide_or_default(hits, sizes), kappa


def _format_rule(rule: Rule, columns: list[ColumnSql]) -> str:
    """Return `rule` as SQL, with conditions in column order and lower bounds before upper ones."""
    conjunctions = []
    for conditions in rule:
        ordered = sorted(conditions, key=lambda c: (c.column, bool(c.allowed[0])))
        conjunctions.append([columns[c.column].format_condition(c.allowed) for c in ordered])
    return join_conditions(conjunctions)
