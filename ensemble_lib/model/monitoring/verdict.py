"""The verdict: one word and one sentence on how reliable a result is."""

from typing import Any

from ensemble_lib.core.progress import Progress

MIN_CLEAR_CORE_SHARE, MAX_WEAK_CORE_SHARE = 0.8, 0.5
MIN_CLEAR_CONTRAST = 0.7
MAX_WEAK_CONTRAST = 0.35
"""Methods seldom reach this in noise, and hardly ever stay below it where there are clusters."""


def build_verdict(
    k: int, core: float, contrast: float | None, guessed: bool = False, has_members: bool = True
) -> dict[str, Any]:
    """Return the `verdict` of run.json.

    `core` is the share of core rows among those with a cluster. Without a `contrast` (see
    `measure_contrast`) the verdict rests on `core`. It is never `clear` if k was `guessed`.
    """
    if k < 2:
        word, sentence = "weak", "All rows are in one cluster, which tells nothing about them."
    elif contrast is None and not has_members:
        word, sentence = "weak", "The clusters have too few rows to tell whether they stand apart."
    elif contrast is None:
        word, sentence = _classify_by_agreement(core, guessed)
    elif contrast < MAX_WEAK_CONTRAST:
        word = "weak"
        sentence = (
            "The clusters stand hardly more apart than those found in data with no structure: "
            "take them as slices of one mass, not as natural groups."
        )
    elif guessed:
        word = "overlapping"
        sentence = "The rows thin out between the clusters, but other counts would do as well."
    elif contrast >= MIN_CLEAR_CONTRAST and core >= MIN_CLEAR_CORE_SHARE:
        word, sentence = "clear", "The clusters stand apart, with few rows between them."
    else:
        word = "overlapping"
        sentence = "The rows thin out between the clusters, but some clusters run into each other."
    verdict: dict[str, Any] = {"word": word, "sentence": sentence}
    if contrast is not None:
        verdict["contrast"] = contrast
    return verdict


def warn_if_weak(verdict: dict[str, Any], k: int, progress: Progress) -> None:
    """Warn of a weak verdict, unless there is only one cluster."""
    if verdict["word"] == "weak" and k > 1:
        progress.warn(f"The result is weak. {verdict['sentence']}")


def _classify_by_agreement(core: float, guessed: bool) -> tuple[str, str]:
    """Return the verdict's word and sentence from the members' agreement alone."""
    if core < MAX_WEAK_CORE_SHARE:
        return "weak", "The members disagree about most rows, so few rows are core."
    if guessed:
        return "weak", "No number of clusters stood out, so other clusters would do as well."
    if core < MIN_CLEAR_CORE_SHARE:
        return "overlapping", "The members disagree about many rows between the clusters."
    return "firm", "The members agree on most rows; whether the clusters stand apart is unknown."
