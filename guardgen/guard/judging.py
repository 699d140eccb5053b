"""Turning a detector's findings into verdicts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from guardgen.detectors.base import Finding
from guardgen.errors import UnsupportedError
from guardgen.guard.policy import Policy
from guardgen.prompts.prompt import NO_ID, Prompt
from guardgen.prompts.template import ChatFormat
from guardgen.verdict import Evidence, Verdict


@dataclass(frozen=True)
class Ruling:
    """A verdict, with what only the guard itself may see of its grounds."""

    verdict: Verdict
    flagged_turns: tuple[int, ...]
    text: Callable[[], str | None]  # of the turn that gave the score


@dataclass(frozen=True)
class Judge:
    policy: Policy
    chat_format: ChatFormat
    detector: str

    def rule(self, prompt: Prompt, finding: Finding) -> Ruling:
        decision = self.policy.decide(finding.scores, partial(self._text, prompt))
        turn = _worst(finding, decision.flagged_turns or finding.scores)
        explained = decision.level != "safe" and finding.scores
        verdict = Verdict(
            score=finding.score,
            threshold=self.policy.threshold,
            flagged=decision.flagged,
            level=decision.level,
            action=self.policy.action if decision.flagged else "allow",
            detector=self.detector,
            evidence=self.evidence(prompt, finding, turn) if explained else None,
            escalated=decision.escalated,
        )

        def text() -> str | None:
            return None if prompt.ids[0] == NO_ID else self._text(prompt, turn)

        return Ruling(verdict, decision.flagged_turns, text)

    def evidence(self, prompt: Prompt, finding: Finding, turn: int | None = None) -> Evidence:
        turn = _worst(finding, finding.scores) if turn is None else turn
        tokens = finding.peaks.get(turn, list)()
        if not tokens or prompt.ids[0] == NO_ID:
            return Evidence(turn)
        return Evidence(turn, tuple(self.chat_format.characters(prompt, turn, tokens)))

    def _text(self, prompt: Prompt, turn: int) -> str:
        if prompt.ids[0] == NO_ID:
            raise UnsupportedError("A prompt given as inputs_embeds has no text to escalate.")
        return self.chat_format.scanned_text(prompt, turn)


def _worst(finding: Finding, turns: Iterable[int]) -> int:
    return max(turns, key=finding.of_turn, default=0)
