"""Generated tables for the speed benchmark, each with `id` and the true `label`."""

from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

GROUP_VALUES = 4_000_000
SPARSE_ENTRIES = 30
FAMILY = ["touching", "overlapping", "corpus", "mixed"]
"""The forms on which a row of the benchmark is measured, unless it names its own."""
MIN_CORPUS_COLUMNS = 8


@dataclass(frozen=True)
class TableSpec:
    """The parameters of a generated table."""

    rows: int
    width: int
    k: int
    form: str | None = "touching"
    """A key of FORMS; None stands for each of FAMILY."""
    kind: str = "parquet"
    """'parquet', or 'csv' or 'xlsx', which are written as a single file."""
    files: int = 8
    levels: int = 6
    """Number of levels in each categorical column."""
    extra_column: str | None = None
    """A key of EXTRA_COLUMNS."""
    seed: int = 0
    """Of the clusters' positions and shapes, and of the rows."""
    corpus: Path | None = field(default=None, repr=False)
    """The directory of Parquet tables for the form 'corpus'."""

    @property
    def has_true_labels(self) -> bool:
        return self.form != "corpus"

    def get_or_create_path(self, directory: Path) -> Path:
        """Return the table's path in `directory`, writing the table first if it is missing."""
        values = (str(value) for name, value in vars(self).items() if name != "corpus")
        path = directory / f"{'-'.join(values)}.{self.kind}"
        if not path.exists():
            self._write_table(partial_path := path.with_name(f"unfinished-{path.name}"))
            partial_path.rename(path)
        return path

    def _write_table(self, path: Path) -> None:
        if self.kind == "csv":
            pyarrow.csv.write_csv(self._generate_rows(0, self.rows), path)
        elif self.kind == "xlsx":
            self._generate_rows(0, self.rows).to_pandas().to_excel(path, index=False)
        else:
            self._write_parquet(path)

    def _write_parquet(self, path: Path) -> None:
        path.mkdir(exist_ok=True)
        ends = np.linspace(0, self.rows, self.files + 1).astype(int)
        step = GROUP_VALUES // (SPARSE_ENTRIES if self.form == "sparse" else self.width)
        schema = self._generate_rows(0, 1).schema
        dictionary_columns = [name for name in schema.names if name[0] in "lct"]
        for file_index, (start, end) in enumerate(zip(ends, ends[1:], strict=False)):
            target = path / f"part-{file_index}.parquet"
            with pq.ParquetWriter(target, schema, use_dictionary=dictionary_columns) as writer:
                for first in range(start, end, step):
                    writer.write_table(self._generate_rows(first, min(first + step, end)))

    def _generate_rows(self, start: int, stop: int) -> pa.Table:
        """Return rows `start` to `stop`; `structure_rng` is seeded equally for every such range."""
        structure_rng = np.random.default_rng([self.seed, self.width])
        rng = np.random.default_rng([self.seed, 1, start])
        labels = rng.integers(self.k, size=stop - start, dtype=np.int32)
        columns = FORMS[self.form](self, labels, structure_rng, rng)
        if self.extra_column is not None:
            columns["extra"] = EXTRA_COLUMNS[self.extra_column](self, labels, rng)
        table = pa.table({"id": np.arange(start, stop), "label": labels, **columns})
        return _add_spark_vector_metadata(table) if self.form == "sparse" else table


def _to_columns(values):
    return {f"f{j}": column for j, column in enumerate(values.T.astype(np.float32, order="C"))}


def make_touching(spec, labels, structure_rng, rng):
    """Generate Gaussians stretched up to sixfold on random axes; k-means has ARI 0.9 in 16-D."""
    centres = structure_rng.normal(0, 2, (spec.k, spec.width))
    values = rng.standard_normal((len(labels), spec.width), np.float32)
    for cluster, centre in enumerate(centres):
        axes = np.linalg.qr(structure_rng.normal(size=(spec.width, spec.width)))[0]
        in_cluster = labels == cluster
        values[in_cluster] = (
            values[in_cluster] @ (structure_rng.uniform(0.4, 2.5, (spec.width, 1)) * axes) + centre
        )
    return _to_columns(values)


def make_overlapping(spec, labels, structure_rng, rng):
    """Generate spherical Gaussians in which a tenth of the rows is nearer to another centre."""
    centres = structure_rng.uniform(-10, 10, (spec.k, spec.width)) / 6
    return _to_columns(centres[labels] + rng.standard_normal((len(labels), spec.width), np.float32))


def make_corpus(spec, labels, structure_rng, rng):
    """Resample a complete table of the corpus, with a jitter of 5% of each standard deviation."""
    tables = _read_complete_tables(spec.corpus)
    rows = tables[structure_rng.integers(len(tables))][:, : spec.width]
    jitter = rng.standard_normal((len(labels), rows.shape[1]), np.float32) * rows.std(axis=0) / 20
    return _to_columns(rng.choice(rows, len(labels)) + jitter)


@cache
def _read_complete_tables(directory):
    """Return the tables with at least MIN_CORPUS_COLUMNS columns and no missing value."""
    paths = sorted(directory.glob("*.parquet"))
    tables = (pq.read_table(path).to_pandas().to_numpy(np.float32) for path in paths)
    return [
        rows for rows in tables if rows.shape[1] >= MIN_CORPUS_COLUMNS and np.isfinite(rows).all()
    ]


def make_gaps(spec, labels, structure_rng, rng):
    """Generate the columns of `make_business` with 5% missing values."""
    columns = make_business(spec, labels, structure_rng, rng)
    return {name: pa.array(c, mask=rng.random(len(c)) < 0.05) for name, c in columns.items()}


def make_text(spec, labels, structure_rng, rng):
    """Generate the columns of `make_touching` and 30 text columns."""
    words = pa.array([f"note {n} on this customer" for n in range(1000)])
    notes = {f"t{j}": words.take(rng.integers(1000, size=len(labels))) for j in range(30)}
    return make_touching(spec, labels, structure_rng, rng) | notes


def make_business(spec, labels, structure_rng, rng):
    """Generate skewed, correlated amounts and counts, in segments without density valleys."""
    factors = structure_rng.normal(0, 1, (spec.k, 5))[labels] + rng.standard_normal(
        (len(labels), 5)
    )
    logs = factors @ structure_rng.normal(0, 0.3, (5, spec.width))
    values = np.exp(logs + rng.normal(0, 0.4, logs.shape) + structure_rng.uniform(0, 5, spec.width))
    return {f"f{j}": c.round(2 if j % 3 else 0) for j, c in enumerate(values.T)}


def make_mixed(spec, labels, structure_rng, rng):
    """Generate as `make_categories`, with 5% missing values in every fourth column."""
    columns = make_categories(spec, labels, structure_rng, rng)
    for name in list(columns)[::4]:
        is_missing = rng.random(len(labels)) < 0.05
        columns[name] = pc.if_else(is_missing, None, columns[name])
    return columns


def make_categories(spec, labels, structure_rng, rng):
    """Generate as `make_business`, with 30% categorical columns that correlate with the segment."""
    columns = make_business(spec, labels, structure_rng, rng)
    names = pa.array([f"kind {level}" for level in range(spec.levels)])
    for j in range(3 * spec.width // 10):
        typical_level = structure_rng.integers(spec.levels, size=spec.k)[labels]
        random_level = rng.integers(spec.levels, size=len(labels))
        columns.pop(f"f{spec.width - 1 - j}")
        columns[f"c{j}"] = names.take(
            np.where(rng.random(len(labels)) < 0.8, typical_level, random_level)
        )
    return columns


def make_embeddings(spec, labels, structure_rng, rng):
    """Generate unit vectors around topics, which form groups of ten."""
    groups = structure_rng.normal(size=(spec.k // 10 + 1, spec.width))[np.arange(spec.k) // 10]
    topics = (groups + structure_rng.normal(size=groups.shape)).astype(np.float32)
    values = topics[labels] + 2 * rng.standard_normal((len(labels), spec.width), np.float32)
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    starts = np.arange(len(labels) + 1, dtype=np.int32) * spec.width
    return {"features": pa.ListArray.from_arrays(starts, values.ravel())}


def make_sparse(spec, labels, structure_rng, rng):
    """Generate sparse vectors; half of the entries are typical of the cluster, half are random."""
    n, band = len(labels), spec.width // SPARSE_ENTRIES
    typical = labels[:, None] * 3 + rng.integers(3, size=(n, SPARSE_ENTRIES))
    within = np.where(
        np.arange(SPARSE_ENTRIES) % 2, typical, rng.integers(band, size=typical.shape)
    )
    indices = (np.arange(SPARSE_ENTRIES) * band + within).astype(np.int32).ravel()
    starts = np.arange(n + 1, dtype=np.int32) * SPARSE_ENTRIES
    parts = {
        "type": np.zeros(n, np.int8),
        "size": np.full(n, spec.width, np.int32),
        "indices": pa.ListArray.from_arrays(starts, indices),
        "values": pa.ListArray.from_arrays(starts, np.ones(len(indices))),
    }
    return {"features": pa.table(parts).to_struct_array()}


def _add_spark_vector_metadata(table):
    from pyspark.ml.linalg import VectorUDT
    from pyspark.sql.types import IntegerType, LongType, StructType

    schema = (
        StructType().add("id", LongType()).add("label", IntegerType()).add("features", VectorUDT())
    )
    return table.replace_schema_metadata(
        {"org.apache.spark.sql.parquet.row.metadata": schema.json()}
    )


def make_words(separator, spec, labels, rng):
    """Generate cells of four words, from a range of twenty that depends on the label."""
    vocabulary = pa.array([f"w{index}" for index in range(10 * spec.k + 10)])
    words = [vocabulary.take(10 * labels + rng.integers(20, size=len(labels))) for _ in range(4)]
    return pc.binary_join_element_wise(*words, separator)


EXTRA_COLUMNS = {
    "weights": lambda spec, labels, rng: rng.lognormal(size=len(labels)),
    "hints": lambda spec, labels, rng: pa.array(
        labels, mask=rng.random(len(labels)) > 50 / spec.rows
    ),
    "groups": lambda spec, labels, rng: rng.integers(spec.levels, size=len(labels)),
    "tags": partial(make_words, ","),
    "text": partial(make_words, " "),
}
FORMS = {
    make.__name__.removeprefix("make_"): make
    for make in (
        make_touching,
        make_overlapping,
        make_corpus,
        make_categories,
        make_gaps,
        make_text,
        make_business,
        make_mixed,
        make_embeddings,
        make_sparse,
    )
}
