"""Turning a detector's findings into verdicts."""

from dataclasses import dataclass

import numpy as np

from guardgen.capture.prompt import NO_ID, Prompt
from guardgen.capture.template import ChatFormat
from guardgen.detectors.base import Finding
from guardgen.errors import UnsupportedError
from guardgen.policy import Policy
from guardgen.verdict import Evidence, Verdict


@dataclass(frozen=True)
class Judge:
    policy: Policy
    chat_format: ChatFormat
    detector: str

    def verdict(self, prompt: Prompt, finding: Finding) -> tuple[Verdict, tuple[int, ...]]:
        """The verdict, and the turns that are flagged."""
        decision = self.policy.decide(finding.scores, lambda turn: self._text(prompt, turn))
        explained = decision.level != "safe" and finding.scores
        verdict = Verdict(
            score=finding.score,
            threshold=self.policy.threshold,
            flagged=decision.flagged,
            level=decision.level,
            action=self.policy.action if decision.flagged else "allow",
            detector=self.detector,
            evidence=self._evidence(prompt, finding, decision.flagged_turns) if explained else None,
            escalated=decision.escalated,
        )
        return verdict, decision.flagged_turns

    def _evidence(self, prompt: Prompt, finding: Finding, flagged: tuple[int, ...]) -> Evidence:
        turn = max(flagged or finding.scores, key=lambda n: np.nan_to_num(finding.scores[n], nan=1))
        tokens = finding.peaks.get(turn, ())
        if not len(tokens) or prompt.ids[0] == NO_ID:
            return Evidence(turn)
        return Evidence(turn, tuple(self.chat_format.characters(prompt, turn, tokens)))

    def _text(self, prompt: Prompt, turn: int) -> str:
        if prompt.ids[0] == NO_ID:
            raise UnsupportedError("A prompt given as inputs_embeds has no text to escalate.")
        return self.chat_format.scanned_text(prompt, turn)
