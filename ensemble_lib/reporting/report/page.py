"""report.html: one self-contained page, rendered from run.json and the fit's sample."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import Environment, PackageLoader

from ensemble_lib.core.json_types import Record
from ensemble_lib.core.tasks import limit_to_one_thread
from ensemble_lib.reporting import shares
from ensemble_lib.reporting.explanation.records import get_cluster_names, get_display_names
from ensemble_lib.reporting.report import charts, formatting, profile_text, steering_text
from ensemble_lib.reporting.report.charts import MAX_SHOWN_CLUSTERS
from ensemble_lib.reporting.report.group_page import build_group_variables
from ensemble_lib.reporting.report.headline import build_group_headline, build_headline
from ensemble_lib.reporting.report.history_charts import build_history_charts
from ensemble_lib.reporting.report.level_tree import MAX_LISTED_CLUSTERS, build_level_tree
from ensemble_lib.reporting.report.migration_table import build_migration_table
from ensemble_lib.reporting.report.rule_text import translate_rule

if TYPE_CHECKING:
    from ensemble_lib.fitting.fit_result import Fit

MAX_COMPARED_COLUMNS = 3
"""Described columns in the table of all clusters."""
_TEMPLATE_FILTERS = (
    formatting.format_count,
    formatting.format_list,
    formatting.format_percent,
    formatting.format_weight,
    formatting.truncate_middle,
    shares.compute_cluster_share,
    shares.compute_core_share,
    shares.compute_total_share,
    shares.get_cluster_weight,
    shares.get_core_weight,
    shares.get_totals,
    charts.get_colour,
    steering_text.split_features,
    translate_rule,
)


class _MemberGroup(NamedTuple):
    """The members that share a name."""

    name: str
    n_members: int
    n_kept: int
    n_failed: int
    cluster_range: str
    weight_share: float
    """Share of the kept members' total weight."""


def render_report(run: Record, fit: "Fit | None" = None) -> str:
    """Return the HTML page for the record `run`. Its size and cost do not grow with the rows.

    Without a `fit`, the sections that need the sample are omitted.
    """
    if "groups" in run:
        return _render_template(
            "groups.html",
            run,
            headline=build_group_headline(run),
            list_described=partial(_list_described_columns, run),
            **build_group_variables(run),
        )
    clusters = sorted(run["clusters"], key=lambda cluster: -shares.get_cluster_weight(cluster))
    sample_sections = {} if fit is None else _build_sample_sections(run, fit)
    has_rules = "rules" in run and run["k"] > 1
    core_threshold = _get_core_threshold(run, fit)
    return _render_template(
        "page.html",
        run,
        headline=build_headline(run, sample_sections.get("separation", {})),
        max_listed=MAX_LISTED_CLUSTERS,
        clusters_by_size=clusters,
        shown_clusters=clusters[:MAX_SHOWN_CLUSTERS],
        omitted_clusters=clusters[MAX_SHOWN_CLUSTERS:],
        tree=build_level_tree(run),
        compared_columns=_list_described_columns(run, clusters),
        list_statistics=partial(profile_text.list_cluster_statistics, run),
        rule_agreement=profile_text.describe_rule_agreement(run) if has_rules else "",
        hints_text=steering_text.describe_hints(run),
        migration=build_migration_table(run["migration"]) if "migration" in run else None,
        migration_text=steering_text.describe_migration(run),
        k_chart=charts.build_k_chart(run.get("k_choice", {})),
        selection_chart=charts.build_selection_chart(run.get("selection", {})),
        belief_chart=charts.build_belief_chart(run["belief"]["histogram"], core_threshold),
        members=_group_members(run.get("members", [])),
        **sample_sections,
    )


def _render_template(name: str, run: Record, **variables: Any) -> str:
    """Render the template `name` with `variables`, and those that every page needs."""
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {function.__name__: function for function in _TEMPLATE_FILTERS}
    return environment.get_template(name).render(
        run=run,
        names=get_display_names(run),
        # The headline already has the verdict's sentence.
        warnings=[w for w in run.get("warnings", ()) if not w.endswith(run["verdict"]["sentence"])],
        edits=steering_text.list_edits(run),
        history=build_history_charts(run),
        max_shown=MAX_SHOWN_CLUSTERS,
        **variables,
    )


def _list_described_columns(run: Record, clusters: Sequence[Record]) -> list[Any]:
    """Return the statistics of the first described columns, for a table of `clusters`."""
    return list(islice(profile_text.iter_column_statistics(run, clusters), MAX_COMPARED_COLUMNS))


def _get_core_threshold(run: Record, fit: "Fit | None") -> float | None:
    """Return the model's highest core threshold; without a `fit`, `core_belief` or None.

    The fusion rule 'paper' sets the model's threshold below `core_belief`.
    """
    if fit is None:
        return run.get("settings", {}).get("core_belief")
    return round(float(fit.model.assigner.core_thresholds.max()), 3)


def _build_sample_sections(run: Record, fit: "Fit") -> dict[str, Any]:
    """Return the template variables that are computed from the fit's sample."""
    # These need SciPy, which a run that only predicts never loads.
    from ensemble_lib.model.monitoring.border_density import measure_cluster_separation
    from ensemble_lib.reporting.report.heatmap import build_heatmap
    from ensemble_lib.reporting.report.scatter import build_scatter_plot, draw_plot_sample
    from ensemble_lib.reporting.report.traits import find_cluster_traits

    with limit_to_one_thread():
        sample = draw_plot_sample(fit)
        return {
            "separation": measure_cluster_separation(
                sample.points, sample.clusters, sample.neighbours, fit.model.numbers
            ),
            "traits": find_cluster_traits(fit, get_cluster_names(run)),
            "scatter": build_scatter_plot(fit, sample),
            "heatmap": build_heatmap(fit) if "members" in fit.record else None,
        }


def _group_members(members: Sequence[Mapping[str, Any]]) -> list[_MemberGroup]:
    """Group the member records by name, in order of descending weight."""
    members_by_name = defaultdict(list)
    for member in members:
        members_by_name[member["name"]].append(member)
    total_weight = _sum_kept_weights(members) or 1
    groups = [
        _MemberGroup(
            name,
            n_members=len(group),
            n_kept=sum(bool(member.get("kept")) for member in group),
            n_failed=sum("error" in member for member in group),
            cluster_range=_format_range([m["clusters"] for m in group if "clusters" in m]),
            weight_share=_sum_kept_weights(group) / total_weight,
        )
        for name, group in members_by_name.items()
    ]
    return sorted(groups, key=lambda group: -group.weight_share)


def _sum_kept_weights(members: Sequence[Mapping[str, Any]]) -> float:
    """Sum the weights of the kept `members`; an absent weight counts as 1, a null one as 0."""
    return sum(member.get("weight", 1) or 0 for member in members if member.get("kept"))


def _format_range(numbers: list[int]) -> str:
    """Return "min–max", one number if they are equal, or "" for no numbers."""
    return "–".join(map(str, sorted({min(numbers), max(numbers)}))) if numbers else ""
