"""Applying `rename`, `merge` and `split` to a refitted model. An edit in force is not repeated."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ensemble_lib.clustering.members.ward import compute_ward_costs
from ensemble_lib.clustering.methods.method_result import Method
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.numerics.groups import compute_cluster_means
from ensemble_lib.core.quoting import format_truncated_list
from ensemble_lib.core.settings.edit_settings import EditSettings
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.fitting.refit.part_splits import fit_split
from ensemble_lib.fitting.refit.refit_record import SampleComparison
from ensemble_lib.fitting.refit.regrouped_fit import (
    Parts,
    build_regrouped_model,
    copy_levels,
    label_parts,
)
from ensemble_lib.fitting.size_limit import SizeLimit
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.user_edits import UserEdits

MAX_LISTED_NUMBERS = 20


@dataclass
class ClusterEditor:
    """Edits `model`, the renumbered and regrouped model of the unedited `fit`."""

    fit: Fit
    model: Model
    next_number: int
    previous_numbers: list[int]
    previous_request: EditSettings
    method: Method
    context: FitContext
    applied: UserEdits = field(default_factory=UserEdits)
    """The merges and splits that this run made."""
    lapsed: list[str] = field(default_factory=list)

    def apply_settings(self, settings: EditSettings) -> None:
        """Merge, split and then rename; raise InputError for an edit that cannot be made."""
        for numbers in settings.merge:
            self._merge_clusters(numbers)
        pending = _count_pending_splits(self.model.edits, settings)
        for number in dict.fromkeys(settings.split):
            is_repeated = number in self.previous_request.split
            if not self._check_exists("--split", number, is_repeated):
                continue
            if not (pending[number] or is_repeated):
                self.context.progress.warn(
                    f"Cluster {number} was split before, so nothing changed; name it once more in "
                    "--split to split it again."
                )
            for _ in range(pending[number]):
                self._split_cluster(number)
        self._rename_clusters(settings.parse_names())

    @property
    def edited_numbers(self) -> set[int]:
        """The clusters whose rows this run's edits changed."""
        return {n for numbers in (*self.applied.merges, *self.applied.splits) for n in numbers}

    def update_record(self, record: Record, comparison: SampleComparison) -> Record:
        """Return the refit's run.json entries `record` with this run's merges and splits."""
        if not self.edited_numbers:
            return record
        lineage = record["lineage"]
        events = format_edit_events(self.applied)
        lineage = lineage | {key: lineage[key] + entries for key, entries in events.items()}
        lineage["kept"] = [number for number in lineage["kept"] if number in self.model.numbers]
        lineage["changed_share"] = comparison.measure_changed_share(self.model)
        changes = [
            *(f"merged clusters {', '.join(map(str, merge))}" for merge in self.applied.merges),
            *(f"split cluster {split[0]}" for split in self.applied.splits),
        ]
        outcome, reason = record["refit"], f"The requested edits {' and '.join(changes)}."
        return record | {
            "refit": "adjusted" if outcome == "kept" else outcome,
            "refit_reason": reason if outcome == "kept" else f"{record['refit_reason']} {reason}",
            "lineage": lineage,
            "next_cluster": self.next_number,
        }

    def _merge_clusters(self, numbers: list[int]) -> None:
        edits, target = self.model.edits, numbers[0]
        merges = {merge[0]: merge for merge in edits.merges}
        pending = [n for n in numbers[1:] if n not in merges.get(target, ())]
        is_repeated = numbers in self.previous_request.merge
        absorbed = [n for n in pending if self._check_exists("--merge", n, is_repeated)]
        if not (self._check_exists("--merge", target, is_repeated) and absorbed):
            return

        def map_numbers(values: Iterable[int]) -> list[int]:
            return [target if number in absorbed else number for number in values]

        parts = label_parts(self.model, self.fit)
        parts.numbers = map_numbers(parts.numbers)
        limit = SizeLimit.resolve(self.context.settings, self.fit.sample)
        share = parts.sizes[np.array(parts.numbers) == target].sum() / parts.rows.weights.sum()
        if limit and share > limit.share:
            raise InputError(
                f"Merging clusters {', '.join(map(str, numbers))} gives {share:.1%} of the rows, "
                "which exceeds --max-cluster-size; raise that first."
            )
        self.lapsed += [
            f"The name {name!r} has lapsed, because cluster {number} was merged into {target}."
            for number, name in self.model.given_names.items()
            if number in absorbed
        ]
        merge = [member for n in (target, *absorbed) for member in merges.pop(n, [n])]
        edits = UserEdits(
            renamed=[number for number in edits.renamed if number not in absorbed],
            merges=[*merges.values(), merge],
            splits=[pair for pair in map(map_numbers, edits.splits) if pair[0] != pair[1]],
        )
        self._regroup_model(parts, edits, target)
        self.applied.merges.append([target, *absorbed])

    def _split_cluster(self, number: int) -> None:
        """Split by the method; a cluster of several parts, as after a merge, between its parts."""
        parts, new_number = label_parts(self.model, self.fit), self.next_number
        settings, sample, sizes = self.context.settings, self.fit.sample, parts.sizes
        own_parts = np.flatnonzero((np.array(parts.numbers) == number) & (sizes > 0)).tolist()
        total_weight = sample.weight_unit * float(sample.weights.sum())
        min_share = settings.compute_min_cluster_share(total_weight)
        min_size = min_share * parts.rows.weights.sum()
        smaller = _bisect_parts(parts, own_parts)
        if smaller and sizes[smaller].sum() >= min_size:
            for part in smaller:
                parts.numbers[part] = new_number
        else:
            split = None
            if own_parts:
                part = max(own_parts, key=sizes.__getitem__)
                rows = parts.get_rows(part)
                split = fit_split(part, rows, min_size / sizes[part], self.method, self.context)
            if split is None:
                cause = "parts of --min-cluster-size" if min_size else "distinct groups of rows"
                raise InputError(f"Cluster {number} cannot be split: it has no two {cause}.")
            parts.add_split(split, new_number)
        edits = replace(
            self.model.edits,
            merges=[merge for merge in self.model.edits.merges if merge[0] != number],
            splits=[*self.model.edits.splits, [number, new_number]],
        )
        self._regroup_model(parts, edits, number)
        self.applied.splits.append([number, new_number])
        self.next_number += 1

    def _rename_clusters(self, requested: dict[int, str]) -> None:
        repeated = self.previous_request.parse_names().items()
        requested = {
            number: name
            for number, name in requested.items()
            if self._check_exists("--rename", number, (number, name) in repeated)
        }
        names = self.model.given_names | requested
        for number, name in requested.items():
            if name and (others := [n for n in names if n != number and names[n] == name]):
                raise InputError(
                    f"Clusters {others[0]} and {number} would both be named {name!r}; give each "
                    "its own name in --rename, or --merge them."
                )
        edits = replace(self.model.edits, renamed=sorted({*self.model.edits.renamed, *requested}))
        self.model = replace(self.model.with_given_names(names), edits=edits)

    def _regroup_model(self, parts: Parts, edits: UserEdits, parent: int) -> None:
        """Replace `model` with one of `parts`; a new cluster joins the groups of `parent`."""
        model = build_regrouped_model(self.fit, parts.splits, parts.numbers)
        indices = {number: index for index, number in enumerate(self.model.numbers.tolist())}
        sources = np.array([indices.get(number, indices[parent]) for number in model.numbers])
        model = copy_levels(self.model, sources, model).with_given_names(self.model.given_names)
        self.model = replace(model, edits=edits)

    def _check_exists(self, flag: str, number: int, is_repeated: bool) -> bool:
        """Return whether cluster `number` exists, or raise InputError if the request is mistaken.

        It only warns if the cluster ended in this run or the previous run had the same request,
        so that a scheduled command does not start to fail.
        """
        if number in self.model.numbers:
            return True
        if is_repeated or number in self.previous_numbers:
            self.context.progress.warn(
                f"Cluster {number} no longer exists, so its {flag} has no effect; remove it."
            )
            return False
        numbers = format_truncated_list(sorted(self.model.numbers.tolist()), MAX_LISTED_NUMBERS)
        raise InputError(
            f"{flag} names cluster {number}, which does not exist; the clusters are {numbers}."
        )


def count_clusters_after(model: Model, settings: EditSettings) -> int:
    """Return the cluster count of `model` after the edits in `settings` that are not in force."""
    absorbed = sum(number in model.numbers for merge in settings.merge for number in merge[1:])
    return model.k - absorbed + _count_pending_splits(model.edits, settings).total()


def _count_pending_splits(edits: UserEdits, settings: EditSettings) -> Counter[int]:
    """Count the requested splits that are not in force; a later merge always leaves one."""
    pending = Counter(settings.split) - Counter(split[0] for split in edits.splits)
    return pending | Counter(edits.merged_numbers.intersection(settings.split))


def format_edit_events(edits: UserEdits) -> dict[str, list[dict[str, Any]]]:
    """Return the merges and splits of `edits` in the format of the lineage's events."""
    return {
        "merged": [{"from": sorted(merge), "into": merge[0]} for merge in edits.merges],
        "split": [{"from": split[0], "into": split} for split in edits.splits],
    }


def build_edits_record(model: Model, lapsed: list[str]) -> Record:
    """Return the run.json entry `edits`; {} if no edit is in force and none has lapsed."""
    names = [
        {"cluster": number, "name": name}
        for number, name in model.given_names.items()
        if number in model.edits.renamed
    ]
    record = {"names": names, **format_edit_events(model.edits), "lapsed": lapsed}
    return {"edits": record} if any(record.values()) else {}


def _bisect_parts(parts: Parts, own_parts: list[int]) -> list[int]:
    """Join `own_parts` into two groups by Ward's criterion; return the smaller, or [] for one."""
    groups = [[part] for part in own_parts]
    sizes, centres = parts.sizes, compute_cluster_means(*parts.rows, parts.labels, len(parts.sizes))
    while len(groups) > 2:
        group_centres = np.array([np.average(centres[g], 0, sizes[g]) for g in groups])
        costs = compute_ward_costs(group_centres, np.array([sizes[g].sum() for g in groups]))
        first, second = sorted(divmod(int(costs.argmin()), len(groups)))
        groups[first] += groups.pop(second)
    return min(groups, key=lambda group: sizes[group].sum()) if len(groups) == 2 else []
