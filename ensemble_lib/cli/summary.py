"""The plain-text summaries of a run record and of evaluation scores."""

from collections.abc import Iterator
from functools import partial

from ensemble_lib.core.json_types import Record
from ensemble_lib.reporting.report.formatting import format_count, format_list, format_weight
from ensemble_lib.reporting.report.profile_text import (
    describe_rule_agreement,
    iter_column_statistics,
)
from ensemble_lib.reporting.report.row_text import describe_repeated_ids, describe_weights
from ensemble_lib.reporting.report.steering_text import (
    describe_hints,
    describe_migration,
    describe_size_limit,
    list_edits,
    list_merges_and_splits,
    split_features,
)
from ensemble_lib.reporting.shares import (
    compute_cluster_share,
    compute_core_share,
    compute_total_share,
)

MAX_LISTED_CLUSTERS = 12
MAX_LISTED_NAMES = 12
_ROW_COUNT_DESCRIPTIONS = {
    "unassigned": "without a usable value, so without a cluster",
    "noise": "of noise, so without a cluster",
    "unseen_group": "of a group that the fit did not see, so without a cluster",
    "incomplete": "with missing values",
    "unseen": "with a category that the fit did not see",
    "far": "far from the others (outliers)",
}
_SKIPPED_ROW_DESCRIPTIONS = {
    "empty": "empty",
    "titles": "of titles or headers",
    "totals": "of totals",
}
_format_names = partial(format_list, max_items=MAX_LISTED_NAMES, format_item=str)


def format_run_summary(record: Record, output: str) -> list[str]:
    """Return the summary of a run.json record as lines; `output` is the displayed location."""
    lines = [
        *(_format_totals_and_table(record) if "clusters" in record else ()),
        *filter(
            None,
            [describe_size_limit(record), describe_weights(record), describe_repeated_ids(record)],
        ),
        *record.get("summary", ()),
    ]
    if "verdict" in record:
        lines.append("Verdict: {word}. {sentence}".format(**record["verdict"]))
    if levels := [f"{level['column']} has {level['k']:,}" for level in record.get("levels", ())]:
        lines.append(f"Levels: {', '.join(levels)}")
    if "read" in record:
        lines += _format_read_details(record["read"])
    if "features" in record:
        has_label_input = record["command"] in ("consensus", "coassociation")
        lines += _format_features("Members" if has_label_input else "Features", record["features"])
    if "rules" in record and record["k"] > 1:
        lines.append(describe_rule_agreement(record))
    if "described" in record:
        lines += _format_column_profiles(record)
    for key, format_section in (("drift", _format_drift), ("lineage", _format_lineage)):
        if key in record:
            lines += format_section(record[key])
    if "refit_reason" in record:
        lines.append(f"Refit: {record['refit']}. {record['refit_reason']}")
    if hints := describe_hints(record):
        lines.append(f"Hints: {hints}")
    if edits := list_edits(record):
        lines.append(f"Edits: {'; '.join(edits[:MAX_LISTED_NAMES])}")
        if omitted := edits[MAX_LISTED_NAMES:]:
            lines.append(f"  and {len(omitted):,} more in run.json")
    if migration := describe_migration(record):
        lines.append(f"Migration: {migration}")
    lines.append(f"Output: {output} ({', '.join(record['files'])})")
    if "table" in record:
        lines.append(f"Table: {record['table']['name']}")
    return [_escape_unprintable(line) for line in lines]


def format_score_table(scores: Record) -> list[str]:
    """Return the scores of `evaluate` as table lines for all, core and fringe rows."""
    names = {"rows": "rows", "ari": "ARI", "nmi": "NMI", "accuracy": "accuracy", "dbi": "DBI"}
    keys = [key for key in names if key in scores]
    lines = [f"{'':<8}" + "".join(f"{names[key]:>14}" for key in keys)]
    for title, subset_scores in (
        ("all", scores),
        ("core", scores["core"]),
        ("fringe", scores["fringe"]),
    ):
        lines.append(
            f"{title:<8}" + "".join(f"{_format_score(subset_scores[key]):>14}" for key in keys)
        )
    lines.append(f"Core share: {scores['core_share']:.3f}")
    if "truth_was_a_feature" in scores:
        lines.append("The truth column was a feature, so these scores are too good.")
    return lines


def _format_totals_and_table(record: Record) -> Iterator[str]:
    """Yield the totals, a table of the first clusters or groups, and the counts of special rows.

    Special rows are those of `_ROW_COUNT_DESCRIPTIONS`, such as noise and outliers.
    """
    rows = record["rows"]
    yield (
        f"{format_count(rows['total'], 'row')} in {format_count(record['k'], 'cluster')}; "
        f"{compute_total_share(record, 'core'):.0%} core, "
        f"mean belief {record['belief']['mean']:.2f}"
    )
    yield from (_format_group_table if "groups" in record else _format_cluster_table)(record)
    # These rows are counted under other keys too.
    noise, unseen = rows.get("noise", 0), rows.get("unseen_group", 0)
    overlaps = {"unassigned": noise + unseen, "far": noise, "unseen": unseen}
    rows = rows | {key: rows.get(key, 0) - count for key, count in overlaps.items()}
    yield from (
        f"{format_count(rows[key], 'row')} {description}"
        for key, description in _ROW_COUNT_DESCRIPTIONS.items()
        if rows.get(key)
    )


def _format_group_table(record: Record) -> Iterator[str]:
    """Yield a table of the largest groups."""
    groups = sorted(record["groups"], key=lambda group: -group["rows"]["total"])
    yield f"{'rows':>15}{'k':>7}{'core':>7}  {'verdict':<12} group"
    for group in groups[:MAX_LISTED_CLUSTERS]:
        counts = f"{group['rows']['total']:>15,}{group['k']:>7,}"
        verdict = "not fitted" if "skipped" in group else group["verdict"]["word"]
        core = compute_total_share(group, "core")
        yield f"{counts}{core:>7.0%}  {verdict:<12} {group['label']}"
    if len(groups) > MAX_LISTED_CLUSTERS:
        yield f"  and {len(groups) - MAX_LISTED_CLUSTERS:,} more in run.json"


def _format_cluster_table(record: Record) -> Iterator[str]:
    """Yield a table of the first clusters."""
    clusters, header = record["clusters"], f"{'cluster':>9}{'rows':>15}"
    if "weights" in record:
        header += f"{'weight':>15}"
    header += f"{'share':>8}{'core':>7}{'belief':>8}"
    if "rules" in record:
        header += f"{'stability':>11}"
    yield f"{header}  name" if "name" in clusters[0] else header
    for cluster in clusters[:MAX_LISTED_CLUSTERS]:
        share, core = compute_cluster_share(cluster, record), compute_core_share(cluster)
        line = f"{cluster['cluster']:>9}{cluster['rows']:>15,}"
        if "weights" in record:
            line += f" {format_weight(cluster['weight']):>14}"
        line += f"{share:>8.1%}{core:>7.0%}{cluster['belief']:>8.2f}"
        if "stability" in cluster:
            line += (
                f"{'-':>11}" if cluster["stability"] is None else f"{cluster['stability']:>11.2f}"
            )
        yield f"{line}  {cluster['name']}" if "name" in cluster else line
    if len(clusters) > MAX_LISTED_CLUSTERS:
        yield f"  and {len(clusters) - MAX_LISTED_CLUSTERS:,} more in run.json"


def _format_column_profiles(record: Record) -> Iterator[str]:
    """Yield a line per described column, with its overall and per-cluster statistics."""
    clusters = record["clusters"][:MAX_LISTED_CLUSTERS]
    for title, overall, values in iter_column_statistics(record, clusters):
        entries = (
            f"{cluster['cluster']}: {value}"
            for cluster, value in zip(clusters, values, strict=True)
        )
        yield f"{title} is {overall} overall; by cluster {', '.join(entries)}"


def _format_read_details(read: Record) -> Iterator[str]:
    """Yield a line for encodings other than UTF-8, and one for skipped rows, if any."""
    if others := [name for name in read.get("encodings", ()) if name != "utf-8"]:
        yield f"Read as {_format_names(others)}"
    if skipped := read.get("skipped"):
        kinds = ", ".join(
            f"{rows:,} {_SKIPPED_ROW_DESCRIPTIONS[kind]}" for kind, rows in skipped.items()
        )
        yield f"{format_count(sum(skipped.values()), 'row')} skipped: {kinds}"


def _format_features(title: str, features: Record) -> Iterator[str]:
    """Yield a line of the used columns, and one of any excluded columns with the reasons."""
    used, left_out = split_features(features)
    yield f"{title}: {_format_names(used)}"
    if left_out:
        entries = [f"{name} ({reason})" for name, reason in left_out.items()]
        yield f"Left out: {_format_names(entries)}"


def _format_drift(drift: Record) -> Iterator[str]:
    """Yield a line of overall drift, then one for each of the first changed columns."""
    belief, outliers = drift["belief"], drift["far"]
    scope = f" in {drift['group']}, the highest" if "group" in drift else ""
    yield (
        f"Drift {drift['score']:.2f}{scope}: cluster shares moved by {drift['share_shift']:.1%}, "
        f"belief {belief['fit']:.2f} -> {belief['now']:.2f}, "
        f"outliers {outliers['fit']:.1%} -> {outliers['now']:.1%}"
    )
    changes = list(drift.get("changes", {}).items())
    yield from (
        f"  {name} ({drift['columns'][name]:.2f}) {change}"
        for name, change in changes[:MAX_LISTED_NAMES]
    )
    if len(changes) > MAX_LISTED_NAMES:
        yield f"  and {len(changes) - MAX_LISTED_NAMES:,} more columns in run.json"
    if "since_baseline" in drift:
        yield f"Drift since the baseline fit: {drift['since_baseline']:.2f}"


def _format_lineage(lineage: Record) -> Iterator[str]:
    """Yield one line of the cluster events and the share of rows on which the models differ."""
    events = [f"{_format_names(lineage['kept']) or 'none'} kept"]
    events += [f"{_format_names(lineage[key])} {key}" for key in ("born", "gone") if lineage[key]]
    events += list_merges_and_splits(lineage)
    events.append(f"the two models differ on {lineage['changed_share']:.1%} of today's rows")
    yield f"Clusters: {'; '.join(events)}"


def _format_score(value: float | None) -> str:
    """Format a count with separators, a score with three decimals, and None as '-'."""
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def _escape_unprintable(line: str) -> str:
    """Escape control characters, so that a column name cannot inject terminal sequences."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
