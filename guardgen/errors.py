"""Every error that guardgen raises. None of them holds prompt text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from guardgen.verdict import Verdict


class GuardError(Exception):
    """Base of all guardgen errors."""


class InputError(GuardError, ValueError):
    """A prompt, a data file or an argument cannot be used."""


class PromptError(InputError):
    """The prompt at `index` of a call cannot be used."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index = index
        self.problem = problem

    def __str__(self) -> str:
        return f"Prompt {self.index} {self.problem}"

    def at(self, place: str) -> InputError:
        """The same error, for a prompt that came from a file."""
        return InputError(f"{place} {self.problem}")


@contextmanager
def naming_rows(rows: Sequence[Any]) -> Iterator[None]:
    """An error about a prompt names the `place` of its row instead."""
    try:
        yield
    except PromptError as error:
        raise error.at(rows[error.index].place) from None


class TooLong(PromptError):
    """A prompt is beyond a limit of length."""


class MediaError(InputError):
    """A message holds an image, a sound or a file that the guard cannot read."""


class WorseGuard(InputError):
    """The data would make a guard much worse than it was."""


class UnsupportedError(GuardError):
    """A model or a way of generating cannot be guarded."""


class BundleError(GuardError):
    """A bundle is missing, damaged or in a format that this release cannot read."""


class BundleMismatch(BundleError):
    """A bundle was trained on another model."""


class PromptBlocked(GuardError):
    """Raised under `action="raise"`. `verdicts` has one entry a prompt, allowed ones included."""

    def __init__(self, verdicts: Sequence[Verdict]) -> None:
        super().__init__(verdicts)
        self.verdicts = list(verdicts)

    def __str__(self) -> str:
        flagged = [index for index, verdict in enumerate(self.verdicts) if verdict.flagged]
        return f"The guard flagged {len(flagged)} of {len(self.verdicts)} prompts (rows {flagged})."
