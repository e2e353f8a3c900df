"""The model of `group_by`: one model for each group, and the routing of each row to its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Floats, Ints, iter_group_indices
from ensemble_lib.core.arrow_values import to_contiguous_array
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.serialization import stored
from ensemble_lib.core.tables import concatenate_batches
from ensemble_lib.model.feature_model import ASSIGNMENT_SCHEMA, FLAGS, Model
from ensemble_lib.model.group_keys import GroupKey, KeyType, factorise_keys, get_key_type
from ensemble_lib.model.level_mapping import Level, append_level_fields, build_level_columns
from ensemble_lib.model.packed_model import unpack_model
from ensemble_lib.model.user_edits import UserEdits
from ensemble_lib.preprocessing.features.candidate_columns import find_column
from ensemble_lib.preprocessing.features.encoding import Encoder

MAX_CACHED_BYTES = 128 << 20
"""The packed size of the models that a process keeps decoded; others are decoded on each use."""
UNSEEN_GROUP = -1


@stored("grouped_encoder")
@dataclass(frozen=True)
class GroupedEncoder(Encoder):
    """Describes and checks the input columns; each group's own encoder encodes its rows.

    `coders` has one coder for each feature of any group, from the first group that uses it.
    """

    key_columns: tuple[str, ...] = ()
    key_types: tuple[KeyType, ...] = ()

    @property
    def columns(self) -> list[str]:  # type: ignore[override]
        """The key columns, followed by the top-level columns that contain the features."""
        return list(dict.fromkeys([*self.key_columns, *(coder.column for coder in self.coders)]))

    def resolve_key_columns(self, schema: pa.Schema) -> list[str]:
        """Return the key columns' names in `schema`; raise if one is absent or of a wrong type."""
        names = [find_column(name, schema.names) for name in self.key_columns]
        for name in names:
            require_key_type(schema.field(name))
        return names

    def resolve_columns(self, schema: pa.Schema) -> list[str]:
        self.resolve_key_columns(schema)
        return super().resolve_columns(schema)


def require_key_type(column: pa.Field) -> KeyType:
    """Return the key type of `column`; raise InputError if it cannot hold keys."""
    if key_type := get_key_type(column.type):
        return key_type
    raise InputError(
        f"Column {column.name!r} is of type {column.type}; --group-by needs text, numbers, "
        "booleans or dates."
    )


@stored("group")
@dataclass(frozen=True)
class Group:
    """A group's key and packed model. The other fields replace those of that model."""

    key: GroupKey
    packed: Ints | None
    """None if the group is one cluster, whatever its rows' values."""
    numbers: list[int]
    """Unique over all groups."""
    names: tuple[str, ...] = ()
    edits: UserEdits = field(default_factory=UserEdits)
    level_numbers: tuple[list[int] | None, ...] = ()
    """The `Level.groups` of the packed model, which are unique only within this group."""

    def load_model(self) -> Model | None:
        """Decode the group's model; None if it has none."""
        if self.packed is None:
            return None
        model = unpack_model(self.packed)
        return replace(model, numbers=np.array(self.numbers), names=self.names, edits=self.edits)


@stored("grouped_model")
@dataclass(frozen=True)
class GroupedModel:
    """Assigns each row with the model of its group. A row of an unseen group gets no cluster."""

    encoder: GroupedEncoder
    groups: list[Group]
    """Sorted by key."""
    settings: dict[str, Any]
    """The fit and column settings, under which a refit fits a new group."""
    levels: tuple[Level, ...] = ()
    """In the order of `numbers`, with level numbers that are unique over all groups."""

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields without the caches."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def numbers(self) -> Ints:
        """The public number of each cluster, group by group."""
        return np.array([number for group in self.groups for number in group.numbers])

    @property
    def k(self) -> int:
        return len(self.numbers)

    @property
    def cluster_count(self) -> int:
        return self.k

    @property
    def given_names(self) -> dict[int, str]:
        """The names that the user gave, by cluster number."""
        pairs = (pair for g in self.groups for pair in zip(g.numbers, g.names, strict=False))
        return {number: name for number, name in sorted(pairs) if name}

    @cached_property
    def indices_by_key(self) -> Mapping[GroupKey, int]:
        """Each key's index into `groups`."""
        return {group.key: index for index, group in enumerate(self.groups)}

    @cached_property
    def cluster_groups(self) -> Ints:
        """Each cluster's index into `groups`, in the order of `numbers`."""
        return np.repeat(np.arange(len(self.groups)), [len(g.numbers) for g in self.groups])

    def get_group_model(self, index: int) -> Model | None:
        """Return the model of `groups[index]`; None if the group is one cluster."""
        if index in self._cached_models:
            return self._cached_models[index]
        model = self.groups[index].load_model()
        if self._cumulative_bytes[index] <= MAX_CACHED_BYTES:
            self._cached_models[index] = model
        return model

    def find_groups(self, batch: pa.RecordBatch | pa.Table) -> Ints:
        """Return each row's index into `groups`, or `UNSEEN_GROUP`."""
        names = self.encoder.resolve_key_columns(batch.schema)
        keys, key_indices = factorise_keys([batch[name] for name in names])
        group_indices = [self.indices_by_key.get(key, UNSEEN_GROUP) for key in keys]
        return np.array(group_indices, np.intp)[key_indices]

    def split_batch(self, batch: pa.RecordBatch) -> Iterator[tuple[int, Ints, pa.RecordBatch]]:
        """Yield the index of each group in `batch`, with its row indices and its rows."""
        parts = list(iter_group_indices(self.find_groups(batch) + 1, len(self.groups) + 1))
        if len(parts) > 1:
            order = pa.array(np.concatenate([row_indices for _, row_indices in parts]))
            columns = [to_contiguous_array(column).take(order) for column in batch.columns]
            batch = pa.record_batch(columns, batch.schema.names)
        start = 0
        for index, row_indices in parts:
            yield index - 1, row_indices, batch.slice(start, len(row_indices))
            start += len(row_indices)

    def map_groups(
        self, batch: pa.RecordBatch, function: Callable[[int, Ints, pa.RecordBatch], pa.RecordBatch]
    ) -> pa.RecordBatch:
        """Apply `function` to each item of `split_batch`; return the results in the rows' order."""
        parts = list(self.split_batch(batch)) or [(UNSEEN_GROUP, np.arange(0), batch)]
        results = concatenate_batches([function(*part) for part in parts])
        if len(parts) == 1:
            return results
        positions = np.empty(len(batch), np.intp)
        positions[np.concatenate([part[1] for part in parts])] = np.arange(len(batch))
        return results.take(positions)

    def assign(
        self,
        batch: pa.RecordBatch,
        watch: Callable[[int, Ints, pa.RecordBatch], Any] | None = None,
    ) -> pa.RecordBatch:
        """Return the columns of `ASSIGNMENT_SCHEMA` and the levels, as `Model.assign` does.

        `watch` maps an item of `split_batch` to the `RowObserver` of that group's model.
        """

        def assign_group(index: int, row_indices: Ints, rows: pa.RecordBatch) -> pa.RecordBatch:
            if index == UNSEEN_GROUP:
                return _build_constant_assignments(None, len(rows))
            if (model := self.get_group_model(index)) is None:
                return _build_constant_assignments(self.groups[index].numbers[0], len(rows))
            observer = watch(index, row_indices, rows) if watch else None
            return model.assign(rows, observer).select(ASSIGNMENT_SCHEMA.names)

        assigned = self.map_groups(batch, assign_group)
        if not self.levels:
            return assigned
        indices = pc.index_in(assigned["cluster"], pa.array(self.numbers, pa.int32()))
        levels = build_level_columns(self.levels, self.numbers, indices.fill_null(-1).to_numpy())
        schema = append_level_fields(ASSIGNMENT_SCHEMA, self.levels)
        return pa.record_batch([*assigned.columns, *levels], schema)

    def compute_support(self, batch: pa.RecordBatch) -> Floats:
        """Return the support, rows × k, in the order of `numbers`; 0 in other groups' clusters."""
        support = np.zeros((len(batch), self.k))
        for index, row_indices, rows in self.split_batch(batch):
            if index != UNSEEN_GROUP:
                model = self.get_group_model(index)
                clusters = np.flatnonzero(self.cluster_groups == index)
                support[row_indices[:, None], clusters] = (
                    model.compute_support(rows) if model else 1
                )
        return support

    @cached_property
    def _cached_models(self) -> dict[int, Model | None]:
        return {}

    @cached_property
    def _cumulative_bytes(self) -> Ints:
        return np.cumsum([0 if g.packed is None else len(g.packed) for g in self.groups])


FeatureModel = Model | GroupedModel
"""A model that assigns rows by their features, unlike a consensus of labels."""


def _build_constant_assignments(number: int | None, row_count: int) -> pa.RecordBatch:
    """Return `row_count` core rows of the cluster `number`, or rows of an unseen group for None."""
    is_assigned = number is not None
    flags = [flag == "unseen" and not is_assigned for flag in FLAGS]
    values: Sequence[Any] = [number, float(is_assigned), is_assigned, [], *flags]
    scalars = map(pa.scalar, values, ASSIGNMENT_SCHEMA.types)
    return pa.record_batch([pa.repeat(scalar, row_count) for scalar in scalars], ASSIGNMENT_SCHEMA)
