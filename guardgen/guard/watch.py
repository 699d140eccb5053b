"""Following a reply as it is generated, to the verdict that the finished reply would get."""

from collections.abc import Sequence

import numpy as np
import torch

from guardgen.detectors.base import probability
from guardgen.detectors.replyscan import ReplyScan
from guardgen.guard.policy import Decided, Policy
from guardgen.guard.session import Session
from guardgen.prompts.prompt import NO_ID, Prompt
from guardgen.prompts.template import ChatFormat


class ReplySession(Session):
    """One reply to the prompt that `asked` allowed. It decides only if the reply is flagged.

    One that was flagged and let pass is still followed, and decides once more if it must be cut.
    """

    detector: ReplyScan

    def __init__(
        self, detector: ReplyScan, policy: Policy, chat_format: ChatFormat, asked: Session
    ) -> None:
        super().__init__(detector, policy, chat_format, [asked.prompt], asked.source, answers=False)
        self._asked = asked
        self._without, self._dropped = asked._without, asked._dropped
        self._tokens: list[int] = []
        self._read: list[np.ndarray] = []

    def extend(self, states: Sequence[torch.Tensor], tokens: Sequence[int]) -> Decided | None:
        """One `[tokens, width]` for each of the detector's layers."""
        features, last = self.detector.encode(states).numpy(force=True), None
        for token, own in zip(tokens, features, strict=True):
            last = self.step(token, own) or last
        return last

    def step(self, token: int, features: np.ndarray) -> Decided | None:
        if self.decided and not self.decided.allowed:
            return None
        self._tokens.append(token)
        self._read.append(features)
        logits = self.detector.latest_logits(np.array(self._read[-self.detector.reach :]))
        scores = list(map(probability, logits.tolist()))
        if not self._policy.flags(scores, enforced_only=self.decided is not None):
            return None
        self.prompt, self.source = self._asked.with_reply(self._tokens)
        # A very short reply leaves a few of the prompt's tokens among those that a scan takes.
        before = len(self._asked.prompt) - self.prompt.preamble
        event = self._settle(
            self.detector.scores_of(self.prompt, np.pad(self._read, ((before, 0), (0, 0))))
        )
        assert isinstance(event, Decided)
        self.decided = event if event.verdict.flagged else None  # the two sums round differently
        return self.decided

    def finished(self, tokens: Sequence[int], limit: int) -> None:
        """Start again, as an ordinary session that reads the whole reply in passes of its own."""
        prompt, self.source = self._asked.with_reply(tokens)
        if prompt.ids[0] == NO_ID and tokens:  # embeddings cannot be run again
            prompt = Prompt(prompt.ids[-len(tokens) :], prompt.turns[-len(tokens) :])
        elif not tokens:
            prompt = self._format.for_reply([{"role": "assistant", "content": ""}])
        first, *self._unread = prompt.windows(limit)
        self.decided, self._reads = None, {}
        self._begin(first)


def follow(
    watches: Sequence[ReplySession | None], states: Sequence[torch.Tensor], tokens: Sequence[int]
) -> list[Decided | None]:
    """One decoding step, with one read of the device. A row whose watch is None is passed over.

    `states` are one `[rows, width]` a layer, of the `tokens` that the model has just been fed.
    """
    if (first := next(filter(None, watches), None)) is None:
        return [None] * len(watches)
    features = first.detector.encode(states).numpy(force=True)
    rows = zip(watches, tokens, features, strict=True)
    return [watch.step(token, own) if watch else None for watch, token, own in rows]
