"""The pairs of workloads that the speed benchmark compares."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from speed_data import TableSpec


@dataclass(frozen=True)
class Workload:
    job: str
    """'cluster', 'submit' (the same through spark-submit), 'predict', or one of speed_jobs.py."""
    data: TableSpec
    settings: tuple[tuple[str, Any], ...] = ()
    cores: int | None = None
    keep: str = "id,label"
    """The input columns that get written, or 'all'."""
    engine: str = "local"

    def add_settings(self, **settings: Any) -> "Workload":
        """Return a copy with `settings` appended."""
        return replace(self, settings=(*self.settings, *settings.items()))


class Row(NamedTuple):
    title: str
    ours: Workload
    peer: Workload
    target: float | None = None
    measure: str = "seconds"
    """The field of Result that is compared."""


FITTED = "the plain job's output"
"""Placeholder value of `previous`, which speed.py replaces by a fitted output's path."""

TABLE_5K = TableSpec(5000, 16, 5, None, files=1)
TABLE_1M, TABLE_10M, TABLE_40M = (
    TableSpec(millions * 10**6, 16, 20, None) for millions in (1, 10, 40)
)
TOPICS = TableSpec(500_000, 384, 300, "embeddings")
CUSTOMERS = TableSpec(10_000, 20, 5, None, files=1)


def build_local_row(title, data, peer, target=None, keep="id,label", measure="seconds", **settings):
    """Return a row that compares the local engine with the job `peer`."""
    ours = Workload("cluster", data, keep=keep).add_settings(**settings)
    return Row(title, ours, Workload(peer, data, keep=keep), target, measure)


def build_spark_row(title, data, target=None, keep="id,label", job="cluster", **settings):
    """Return a row that compares the Spark engine with MLlib's KMeans."""
    ours = Workload(job, data, keep=keep, engine="spark").add_settings(**settings)
    return Row(f"{title} / MLlib", ours, Workload("mllib", data, keep=keep), target)


def build_csv_row(millions):
    """Return a row that compares the local engine with pandas and KMeans on a mixed CSV file."""
    data = TableSpec(millions * 10**6, 20, 8, "mixed", "csv")
    return build_local_row(
        f"CSV, {millions}M × 20 mixed / pandas", data, "pandas_kmeans", 0.5, "all"
    )


def build_scaling_row(title, base, **changes):
    """Return a row that compares the table `base` with and without `changes`."""
    return Row(title, Workload("cluster", replace(base, **changes)), Workload("cluster", base))


TARGETS = {
    "10m": build_local_row("Local, 10M × 16, k = 20 / scikit-learn", TABLE_10M, "kmeans", 0.4),
    "faiss": build_local_row("Local, 10M × 16 / faiss", TABLE_10M, "faiss_kmeans", 2),
    "40m": build_local_row("Local, 40M × 16 / scikit-learn", TABLE_40M, "kmeans", 0.25),
    "cores": Row(
        "Local, 40M × 16, two cores / one core",
        Workload("cluster", TABLE_40M),
        Workload("cluster", TABLE_40M, cores=1),
        0.556,
    ),
    "1m": build_local_row("Local, 1M × 16 / scikit-learn", TABLE_1M, "kmeans", 0.8),
    "5k": build_local_row("Local, 5,000 × 16 / scikit-learn", TABLE_5K, "kmeans", 1.0),
    "estimator": Row(
        "The estimator, 10,000 × 20, k unknown / KMeans by silhouette",
        Workload("estimator", CUSTOMERS).add_settings(k="auto"),
        Workload("silhouette", CUSTOMERS),
        0.15,
    ),
    "predict": Row(
        "`predict`, 10M × 16 / a copy by PyArrow",
        Workload("predict", TABLE_10M, keep="all"),
        Workload("copy", TABLE_10M, keep="all"),
        1.7,
    ),
    "csv-2m": build_csv_row(2),
    "csv-10m": build_csv_row(10),
    "spark-10m": build_spark_row("Spark, 10M × 16", TABLE_10M, 0.2),
    "spark-40m": build_spark_row("Spark, 40M × 16", replace(TABLE_40M, form="touching"), 0.1),
    "spark-text": build_spark_row(
        "Spark, 1M × 16 and 30 text columns", replace(TABLE_1M, form="text"), 0.7, "all"
    ),
    **{
        name: build_spark_row(
            f"`spark-submit`, `{name}`, 10M × 16", TABLE_10M, 0.35, job="submit", method=name
        )
        for name in ("bcesf", "twce", "tsec")
    },
}
GROUPED = TableSpec(10**6, 16, 5, levels=10, extra_column="groups")
GROWTH = {
    "rows": build_scaling_row("10M / 1M rows", TABLE_1M, rows=10**7),
    "columns": build_scaling_row("160 / 16 columns", replace(TABLE_1M, form="touching"), width=160),
    "k": build_scaling_row("200 / 20 clusters", TABLE_1M, k=200),
    "levels": build_scaling_row(
        "60 / 6 levels in each of six categories", TableSpec(10**6, 20, 8, "mixed"), levels=60
    ),
    "files": build_scaling_row("800 / 80 files", replace(TABLE_1M, files=80), files=800),
    "groups": Row(
        "100 / 10 groups",
        Workload("cluster", replace(GROUPED, levels=100)).add_settings(group_by="extra"),
        Workload("cluster", GROUPED).add_settings(group_by="extra"),
    ),
}
OTHERS = {
    "memory": build_local_row(
        "Peak memory, 40M × 16 / scikit-learn", TABLE_40M, "kmeans", 0.25, measure="gigabytes"
    ),
    "embeddings": build_local_row(
        "500,000 × 384, 300 topics, k unknown / EVoC", TOPICS, "evoc", 0.5, k="auto"
    ),
    "k-200": build_local_row(
        "1M × 16, 200 overlapping clusters / scikit-learn",
        replace(TABLE_1M, k=200, form="overlapping"),
        "kmeans",
    ),
    "submit": build_spark_row("`spark-submit`, 10M × 16", TABLE_10M, job="submit"),
    "ml": build_spark_row("`ensemble_lib.ml`, 10M × 16", TABLE_10M, job="pipeline"),
    "sparse": build_spark_row(
        "Spark, 200,000 sparse vectors of 50,000", TableSpec(200_000, 50_000, 20, "sparse")
    ),
}

INTERFACES = {
    "Command": ("cluster", "pandas_kmeans"),
    "Python": ("api", "pandas_kmeans"),
    "spark-submit": ("submit", "mllib"),
    "scikit-learn": ("estimator", "pandas_kmeans"),
    "pyspark.ml": ("pipeline", "mllib"),
}
"""Per interface: the library's job and the peer job."""
SIZES = (5_000, 10**6)
MAX_WORKBOOK_ROWS = 100_000
EXTRA_COLUMN_SETTINGS = {
    "weights": "row_weight",
    "hints": "hints",
    "groups": "group_by",
    "tags": "tags",
    "text": "text",
}
"""For each kind of extra column, the setting that names it."""


def build_feature_rows() -> dict[str, Row]:
    """Return rows for the plain job against k-means, and for each feature against the plain job."""
    rows = {}
    for (interface, (job, peer_job)), row_count in product(INTERFACES.items(), SIZES):
        data = TableSpec(row_count, 12, 6, "business", files=2)
        plain = Workload(job, data, engine="spark" if job == "submit" else "local")
        name, title = f"{job}-{row_count}", f"{interface}, {row_count:,} rows"
        rows[name] = Row(f"{title} / k-means", plain, Workload(peer_job, data))
        for feature, workload in _build_feature_workloads(plain).items():
            rows[f"{name}-{feature}"] = Row(f"{title}, {feature} / plain", workload, plain)
    return rows


def _build_feature_workloads(plain: Workload) -> dict[str, Workload]:
    """Return `plain` with each feature that its interface offers."""
    data = plain.data
    workloads = {
        "levels": plain.add_settings(levels="auto"),
        "noise": plain.add_settings(noise=True),
        "size-limit": plain.add_settings(max_cluster_size=0.2),
        "categories": replace(plain, data=replace(data, form="categories")),
        "missing-values": replace(plain, data=replace(data, form="gaps")),
    }
    for kind, setting in EXTRA_COLUMN_SETTINGS.items():
        extended = replace(plain, data=replace(data, extra_column=kind))
        workloads[kind] = extended.add_settings(**{setting: "extra"})
    workloads["text"] = workloads["text"].add_settings(text_model="tfidf")
    if plain.job in ("cluster", "api", "submit"):
        sheet = replace(data, rows=min(data.rows, MAX_WORKBOOK_ROWS), kind="xlsx")
        workloads |= {
            "describe": plain.add_settings(describe="f0,f1"),
            "reasons": plain.add_settings(extra_columns="reasons"),
            "previous": plain.add_settings(previous=FITTED),
            "migration": plain.add_settings(previous=FITTED, id_column="id"),
            "workbook": replace(plain, data=sheet).add_settings(output_format="xlsx"),
        }
    return workloads
