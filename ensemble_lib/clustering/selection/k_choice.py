"""The result of choosing k, from features or from labels, and its warnings."""

from typing import Any, NamedTuple

from ensemble_lib.core.progress import Progress


class KChoice(NamedTuple):
    k: int
    record: dict[str, Any]
    """The `k_choice` of run.json."""


def warn_about_k_choice(record: dict[str, Any], progress: Progress) -> None:
    """Warn if the `k_choice` record has alternatives, no clear structure or a k at the limit."""
    if alternatives := record.get("alternatives"):
        progress.warn(
            f"k = {record['k']} is a compromise: searches on resamples of the rows preferred "
            f"{' or '.join(map(str, alternatives))}. Choose one with -k."
        )
    elif not record["clear"]:
        progress.warn(
            f"The rows show no clear structure; k = {record['k']} is a segmentation, one of many "
            "ways to cut them. Choose another with -k or --min-k."
        )
    if record["at_limit"]:
        progress.warn(f"k = {record['k']} is the end of the range; try a larger max_k.")
