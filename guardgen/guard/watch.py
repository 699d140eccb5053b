"""Following a reply as it is generated, to the verdict that the finished reply would get."""

from collections.abc import Sequence

import numpy as np

from guardgen.detectors.base import probability
from guardgen.detectors.replyscan import ReplyScan
from guardgen.guard.policy import Decided, Policy
from guardgen.guard.session import Session
from guardgen.prompts.prompt import NO_ID, Prompt
from guardgen.prompts.template import ChatFormat

# One token is a small part of a stretch, and moves its logit by less than this.
_ONE_TOKEN = 2.0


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
        self._stretch = np.zeros(0)  # the latest features, in a ring
        self._logits: Sequence[float] = ()  # of that stretch

    @property
    def tokens_read(self) -> int:
        return len(self._read)

    @property
    def is_close(self) -> bool:
        """Whether one more token could get it flagged."""
        return bool(self._logits) and self._flags(_ONE_TOKEN)

    def _flags(self, margin: float = 0) -> bool:
        scores = [probability(logit + margin) for logit in self._logits]
        return self._policy.flags(scores, enforced_only=self.decided is not None)

    def _append(self, token: int, features: np.ndarray) -> None:
        if not self._read:
            self._stretch = np.zeros((self.detector.reach, len(features)), features.dtype)
        self._stretch[len(self._read) % len(self._stretch)] = features
        self._tokens.append(token)
        self._read.append(features.copy())  # and not a view, which keeps pinned memory

    def _judge(self, logits: Sequence[float]) -> Decided | None:
        self._logits = logits
        if not self._flags():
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
    watches: Sequence[ReplySession | None], features: np.ndarray, tokens: Sequence[int]
) -> list[int]:
    """One decoding step; returns the rows that it decides. A watch that is None is passed over.

    `features` are a row's each, of the `tokens` that the model was fed.
    """
    going = {row: w for row, w in enumerate(watches) if w and (not w.decided or w.decided.allowed)}
    if not going:
        return []
    for row, watch in going.items():
        watch._append(tokens[row], features[row])
    detector = watch.detector
    lengths = np.array([min(len(watch._read), detector.reach) for watch in going.values()])
    logits = detector.latest_logits(np.array([w._stretch for w in going.values()]), lengths)
    return [row for row, own in zip(going, logits.tolist(), strict=True) if going[row]._judge(own)]
