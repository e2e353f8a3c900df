"""Keeping the user's names, merges and splits through a refit.

The refit itself works on the clusters without edits. The edits are then matched with its result.
"""

from dataclasses import replace

import numpy as np

from ensemble_lib.core.arrays import Bools, Ints
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.fitting.refit.lineage import (
    MIN_RETAINED_SHARE,
    Lineage,
    PairedLabels,
    trace_lineage,
)
from ensemble_lib.fitting.refit.part_splits import fit_split_to_labels, track_split
from ensemble_lib.fitting.refit.regrouped_fit import Parts, build_regrouped_model, copy_levels
from ensemble_lib.model.feature_model import Baseline, Model
from ensemble_lib.model.user_edits import UserEdits
from ensemble_lib.preprocessing.features.transformer import TransformedRows
from ensemble_lib.preprocessing.sampling.sample import Sample


def inherit_regrouping(previous: Model, fit: Fit, sample: Sample, settings: FitSettings) -> Model:
    """Return the model of the unedited `fit` with the merges and splits of `previous`.

    `sample` has the columns of both models. The cluster numbers are provisional.
    """
    unedited = fit.model
    if not (previous.regrouping or previous.edits.merges or previous.edits.splits):
        return unedited
    if fit.record.get("refit") == "kept":
        model = replace(previous, assigner=unedited.assigner, settings=unedited.settings)
    else:
        parts = _match_parts(previous, unedited, sample, settings)
        model = build_regrouped_model(fit, parts.splits, parts.numbers)
    if (regrouping := model.regrouping) is None:
        return unedited
    largest_parts = np.zeros(model.k, np.intp)
    for part in np.argsort(regrouping.part_baseline.shares, kind="stable"):
        largest_parts[regrouping.clusters[part]] = part
    # Hint labels name the assigner's clusters, and the first side of a split keeps the label.
    names = zip(model.numbers[regrouping.clusters].tolist(), unedited.names, strict=False)
    model = model.with_given_names({number: name for number, name in reversed([*names]) if name})
    return copy_levels(unedited, regrouping.roots[largest_parts], model)


def inherit_edits(previous: Model, model: Model) -> tuple[Model, list[str]]:
    """Return `model`, whose numbers are final, with the names and edits that still apply.

    Also returns a sentence on each edit that has lapsed.
    """
    numbers, edits = set(model.numbers.tolist()), previous.edits
    previous_names, lapsed = previous.given_names, []
    renamed = {n: previous_names.get(n, "") for n in edits.renamed if n in numbers}
    fixed = renamed | {n: previous_names[n] for n in edits.merged_numbers & previous_names.keys()}
    labels = {
        number: label
        for number, label in model.given_names.items()
        if number not in fixed and label not in fixed.values()
    }
    names = {n: name for n, name in previous_names.items() if name not in labels.values()}
    lapsed += [
        f"The name {name!r} has lapsed, because cluster {number} no longer exists."
        for number, name in names.items()
        if number not in numbers
    ]
    lapsed += [
        f"The merge of clusters {', '.join(map(str, merge))} has lapsed, because cluster "
        f"{merge[0]} no longer exists."
        for merge in edits.merges
        if merge[0] not in numbers
    ]
    lapsed += [
        f"The split of cluster {split[0]} has lapsed, because cluster {min(ended)} no longer "
        "exists."
        for split in edits.splits
        if (ended := set(split) - numbers)
    ]
    in_force = UserEdits(
        renamed=list(renamed),
        merges=[merge for merge in edits.merges if merge[0] in numbers],
        splits=[split for split in edits.splits if set(split) <= numbers],
    )
    return replace(model.with_given_names(names | labels | renamed), edits=in_force), lapsed


def _match_parts(previous: Model, model: Model, sample: Sample, settings: FitSettings) -> Parts:
    """Return the parts of the unedited `model`, split and numbered to continue `previous`."""
    weights = sample.weights / sample.base_weight
    previous_rows = _transform_sample(previous, sample)
    previous_parts = Parts.from_model(previous, previous_rows, weights)
    is_outlier = previous.assigner.assign(*previous_rows).outlier
    parts = Parts.from_model(model, _transform_sample(model, sample), weights)
    baseline = previous.baseline
    if regrouping := previous.regrouping:
        baseline = regrouping.part_baseline
        roots = np.append(regrouping.roots, -1)[previous_parts.labels]
        if model.encoder is previous.encoder:
            lineage = _trace_parts(
                roots, previous_rows, is_outlier, regrouping.assigner_baseline, parts
            )
            _track_splits(previous_parts, parts, lineage, settings.seed)
        else:  # the borders are learned again in the new space, from where they would be today
            previous_parts.labels = _label_tracked_parts(previous_parts, roots, settings.seed)

    lineage = _trace_parts(previous_parts.labels, previous_rows, is_outlier, baseline, parts)
    identities, previous_numbers = lineage.numbers.tolist(), previous_parts.numbers
    numbers = dict(enumerate(previous_numbers))
    for event in lineage.record["split"]:
        if (number := previous_numbers[event["from"]]) in previous.edits.merged_numbers:
            numbers |= dict.fromkeys(event["into"], number)
    unused = max(previous_numbers) + 1
    parts.numbers = [numbers.get(identity, unused + identity) for identity in identities]

    split_numbers = previous.edits.split_numbers
    edited_numbers = split_numbers | previous.edits.merged_numbers
    for event in lineage.record["merged"]:
        part = identities.index(event["into"])
        for previous_part in event["from"]:
            number, target = previous_numbers[previous_part], parts.numbers[part]
            if number == target or not (number in edited_numbers or target in split_numbers):
                continue
            rows, is_second = parts.get_rows(part), previous_parts.labels == previous_part
            is_second = is_second[parts.labels == part]
            expected_size = baseline.shares[previous_part] * parts.sizes.sum()
            if rows.weights @ is_second > MIN_RETAINED_SHARE * expected_size and (
                split := fit_split_to_labels(part, rows, is_second, settings)
            ):
                parts.add_split(split, number)
    return parts


def _track_splits(previous_parts: Parts, parts: Parts, lineage: Lineage, seed: int) -> None:
    """Add to `parts` each previous split whose cluster the refit neither split nor merged.

    `lineage` is that of the assigners' clusters.
    """
    record = lineage.record
    regrouped = {event["from"] for event in record["split"]}
    regrouped |= {event["into"] for event in record["merged"]}
    identities = lineage.numbers.tolist()
    successors = {part: identities.index(part) for part in set(record["kept"]) - regrouped}
    first_new_part = len(previous_parts.numbers) - len(previous_parts.splits)
    for previous_part, split in enumerate(previous_parts.splits, first_new_part):
        if (part := successors.get(split.part)) is None or not parts.sizes[part]:
            continue
        if tracked := track_split(split, part, parts.get_rows(part), seed):
            successors[previous_part] = parts.add_split(tracked, -1)


def _label_tracked_parts(parts: Parts, roots: Ints, seed: int) -> Ints:
    """Return the labels of `parts` after moving each split with its rows."""
    tracked = Parts(parts.rows, roots, [], parts.numbers[: len(parts.numbers) - len(parts.splits)])
    for split in parts.splits:
        rows = tracked.get_rows(split.part)
        moved = track_split(split, split.part, rows, seed) if len(rows.weights) else None
        tracked.add_split(moved or split, -1)
    return tracked.labels


def _trace_parts(
    previous_labels: Ints,
    previous_rows: TransformedRows,
    is_outlier: Bools,
    baseline: Baseline,
    parts: Parts,
) -> Lineage:
    """Return the lineage from `previous_labels` to `parts`, with indices as previous numbers."""
    count = len(baseline.shares)
    rows = PairedLabels(
        previous_labels, parts.labels, is_outlier, previous_rows.points, parts.rows.weights
    )
    return trace_lineage(rows, np.arange(count), baseline, len(parts.numbers), count)


def _transform_sample(model: Model, sample: Sample) -> TransformedRows:
    return model.transformer.transform(model.encoder.encode_table(sample.rows).values)
