"""User-facing errors, each with a one-sentence message and an exit code."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Self


class EnsembleError(Exception):
    """Base class of the errors whose message explains the failure without a traceback."""

    exit_code = 1


class UnexpectedError(EnsembleError):
    """A failure without a dedicated message; it quotes the message of its cause."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The job failed: {cause.rstrip('.')}. --verbose shows the trace.")


class InputError(EnsembleError, ValueError):
    """The arguments or the input data are invalid."""

    exit_code = 2


class InsufficientDataError(InputError):
    """The rows are valid but have too few values to cluster; such a group becomes one cluster."""


class InputChangedError(EnsembleError):
    """The input changed while the job was reading it, so a retry may succeed."""

    @classmethod
    def from_evidence(cls, evidence: str) -> Self:
        """Build the error with the standard message, which quotes `evidence` of the change."""
        return cls(
            f"The input changed during the job ({evidence}); run again on an input that stays "
            "unchanged, such as a saved copy."
        )


class GateError(EnsembleError):
    """The result failed a quality gate."""

    exit_code = 3


def build_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Build the error for an unknown `name`, suggesting the closest of `known` or listing them."""
    by_lower_case = {option.lower(): option for option in known}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return InputError(
            f"There is no {kind} {name!r}; did you mean {by_lower_case[nearest[0]]!r}?"
        )
    names = list(by_lower_case.values())
    choices = ", ".join(names[:20]) + (", …" if len(names) > 20 else "")
    return InputError(f"There is no {kind} {name!r}; choose from {choices}.")
