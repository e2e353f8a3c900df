"""A group that a run does not fit: it keeps its previous model, or else is one cluster."""

from collections.abc import Mapping
from dataclasses import replace

from ensemble_lib.commands.groups.group_numbers import FIRST_PROVISIONAL_NUMBER
from ensemble_lib.commands.groups.group_records import describe_group
from ensemble_lib.commands.groups.group_task import GroupFit, GroupTask, SkippedGroup
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.edit_settings import EditSettings
from ensemble_lib.model.group_keys import GroupKey
from ensemble_lib.model.grouped_model import Group

ABSENT = SkippedGroup("There are no rows.", is_small=True)


def build_unfitted_group(task: GroupTask, key: GroupKey, skipped: SkippedGroup) -> GroupFit:
    """Return the result for a group that was `skipped`."""
    previous = task.previous
    group = previous.groups.get(key) if previous else None
    new_count = int(group is None)
    if group is None or (group.packed is not None and not task.load_reusable_model(group)):
        group = Group(key, None, group.numbers[:1] if group else [FIRST_PROVISIONAL_NUMBER])
    previous_record = previous.records.get(key, {}) if previous else {}
    record = describe_group(task.encoder, group, previous_record) | skipped.entries
    effect = "all rows are one cluster" if group.packed is None else "the previous model stays"
    warning = f"Not fitted, so {effect}. {skipped.reason}"
    record |= {"skipped": skipped.reason, "warnings": [warning]}
    if previous and group.packed is not None:  # its next refit follows this run's column settings
        given = {n: v for n, v in previous.given.items() if n in vars(ColumnSettings())}
        record["pending_settings"] = previous_record.get("pending_settings", {}) | given
    if previous and (edits := previous.edits.get(key)):
        group = _apply_names(group, EditSettings.from_mapping(edits).parse_names())
        if edits["merge"] or edits["split"]:
            record["warnings"].append("--merge and --split have no effect on an unfitted group.")
    return GroupFit(group, record, new_count, is_drift_gated=bool(skipped.entries))


def _apply_names(group: Group, names: Mapping[int, str]) -> Group:
    """Return `group` with the given `names` of those of its clusters that exist."""
    names = {number: name for number, name in names.items() if number in group.numbers}
    all_names = dict(zip(group.numbers, group.names, strict=False)) | names
    edits = replace(group.edits, renamed=sorted({*group.edits.renamed, *names}))
    return replace(group, names=tuple(all_names.get(n, "") for n in group.numbers), edits=edits)
