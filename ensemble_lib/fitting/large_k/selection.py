"""Which fits run in parts, and the settings that those cannot honour."""

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.edit_settings import EditSettings
from ensemble_lib.core.settings.fit_settings import MAX_CLUSTERS, MAX_ENSEMBLE_K, FitSettings
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.model.feature_model import Model

_ENSEMBLE_SETTINGS = (
    "method",
    "units",
    "fusion",
    "neighbours",
    "noise",
    "min_cluster_size",
    "max_cluster_size",
)


def uses_parts(
    settings: FitSettings,
    has_recipe: bool = False,
    has_hints: bool = False,
    previous: Model | None = None,
) -> bool:
    """Return whether k is given and above `MAX_ENSEMBLE_K`, and nothing requires the ensemble.

    Raises InputError if something does, and k is above `MAX_CLUSTERS`. A `previous` model that the
    ensemble fitted with such a k keeps the ensemble, and so its edits.
    """
    if settings.k == "auto" or settings.k <= MAX_ENSEMBLE_K:
        return False
    defaults = FitSettings()
    is_used = {
        f"--{name.replace('_', '-')}": getattr(settings, name) != getattr(defaults, name)
        for name in _ENSEMBLE_SETTINGS
    }
    is_used |= {
        "--levels auto": settings.levels == "auto",
        "--hints": has_hints,
        "a recipe": has_recipe,
    }
    conflicts = [name for name in is_used if is_used[name]]
    if conflicts and settings.k > MAX_CLUSTERS:
        raise InputError(
            f"-k is {settings.k:,}, but with {' and '.join(conflicts)} it may be at most "
            f"{MAX_CLUSTERS:,}; lower -k, or fit without {'those' if conflicts[1:] else 'that'}."
        )
    if previous and previous.k > MAX_ENSEMBLE_K and settings.k <= MAX_CLUSTERS:
        return not conflicts and isinstance(previous.assigner, CentroidAssigner)
    return not conflicts


def reject_regrouping(previous: Model, requested: EditSettings, in_parts: bool) -> None:
    """Raise InputError if merges or splits would have to apply to a fit in parts."""
    is_edited = requested.merge or requested.split or previous.edits.merges or previous.edits.splits
    if is_edited and in_parts:
        raise InputError(
            f"--merge and --split, given now or before, need the ensemble, but a k above "
            f"{MAX_ENSEMBLE_K} is fitted in parts; up to k = {MAX_CLUSTERS:,}, setting --units "
            "selects the ensemble."
        )
