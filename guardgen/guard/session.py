"""One sequence's way to a verdict. A session knows nothing of padding, hooks or HTTP."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from guardgen.detectors.base import Detector, Scores
from guardgen.errors import UnsupportedError
from guardgen.guard.policy import Decided, Policy
from guardgen.prompts.messages import SYSTEM_ROLES, Message
from guardgen.prompts.prompt import NO_ID, OPTIONS, Prompt
from guardgen.prompts.template import ChatFormat
from guardgen.verdict import Dropped, Evidence, Verdict

MAX_PREFILLS = 3  # of a chat that is to be answered


class ReadAgain:
    """The session's `prompt` has changed, and needs a pass of its own."""


Event = Decided | ReadAgain


@dataclass(frozen=True)
class Source:
    """What the caller gave, for the audit log and for rendering a chat again."""

    messages: Sequence[Message] | None = None  # None for ids
    options: Mapping[str, Any] = field(default_factory=dict)
    trust_system: bool = False
    request_id: str | None = None


class _Read(NamedTuple):
    """One pass over a turn."""

    by_output: Sequence[float]
    prompt: Prompt
    scores: Scores


class Session:
    """Feed it the states of `prompt` at `positions`, in order, until it returns an event.

    It reads `prompts` one after another. If it `answers`, the model goes on from the last.
    """

    def __init__(
        self,
        detector: Detector,
        policy: Policy,
        chat_format: ChatFormat,
        prompts: Sequence[Prompt],
        source: Source,
        *,
        answers: bool,
    ) -> None:
        self.detector = detector
        self.source = source
        self.decided: Decided | None = None
        self._policy = policy
        self._format = chat_format
        self._answers = answers
        self._unread = list(prompts)
        self._prefills = 0
        self._reads: dict[int, list[_Read]] = {}  # by turn
        self._dropped: list[Dropped] = []
        self._without: set[int] = set()
        self._begin(self._unread.pop(0))

    @property
    def in_prefill(self) -> bool:
        """Whether the next pass is the one that a reply follows. Others can stop early."""
        return self._answers and not self._unread

    @property
    def unread(self) -> list[Prompt]:
        return [self.prompt, *self._unread]

    def feed(self, states: Sequence[torch.Tensor]) -> Event | None:
        """One `[tokens, width]` for each of the detector's layers."""
        return feed([self], states, [len(states[0])])[0]

    def resume(self, features: torch.Tensor) -> None:
        """In place of the first states, take the `features` that an earlier session made."""
        self.features.append(features)
        self.fed += len(features)

    def rewind(self) -> None:
        """Forget the states of a pass that failed."""
        self._begin(self.prompt)

    @property
    def verdict(self) -> Verdict:
        assert self.decided is not None
        return self.decided.verdict

    @property
    def request_id(self) -> str:
        """The caller's, or else one that is made when it is first wanted."""
        if self.source.request_id is None:
            self.source = replace(self.source, request_id=uuid.uuid4().hex)
        return str(self.source.request_id)

    def text(self) -> str | None:
        """Of the turn that was flagged; otherwise of the latest, which a label would be about."""
        if self.prompt.ids[-1] == NO_ID or not self._reads:
            return None
        flagged = self.decided and self.decided.verdict.flagged
        if flagged and self._turn is not None:
            return self._text(self._turn, self._category)
        return self._text(max(self._reads))

    def evidence(self) -> Evidence:
        """For the verdict's score, even if that is low."""
        return Evidence(0) if self._turn is None else self._evidence(self._turn, self._category)

    def with_reply(self, tokens: Sequence[int]) -> tuple[Prompt, Source]:
        """What a verdict on this prompt's generated reply is about."""
        messages, text = self.source.messages, self._format.tokens.text(tokens)
        turn = len(messages) if messages else int(self.prompt.turns.max(initial=-1)) + 1
        chat = messages and [*messages, {"role": "assistant", "content": text}]
        return self.prompt.with_reply(np.array(tokens, np.int64), turn), replace(
            self.source, messages=chat
        )

    def _begin(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.positions = self.detector.positions(prompt)
        self.features: list[torch.Tensor] = []
        self.fed = 0

    def _settle(self, scores: Scores) -> Event:
        self._prefills += self.in_prefill
        earlier = self._reads
        self._reads = earlier | {
            turn: [*earlier.get(turn, ()), _Read(scores.of_turn(turn), self.prompt, scores)]
            for turn in scores.by_turn
        }
        if self._unread:
            self._begin(self._unread.pop(0))
            return ReadAgain()
        by_turn = {turn: _highest([r.by_output for r in own]) for turn, own in self._reads.items()}
        level, category, turn, action, refused, escalated = self._policy.judge(by_turn, self._text)
        if dropped := self._to_drop(list(refused)):
            self._dropped += [
                Dropped(self._worst(n, name)[0], self._evidence(n, name), name)
                for n, name in sorted(refused.items())
                if n in dropped
            ]
            self._without |= dropped
            self._reads = {n: reads for n, reads in earlier.items() if n not in self._without}
            self._begin(self._rendered_again())
            return ReadAgain()
        self._turn, self._category, outputs = turn, category, self.detector.outputs
        highest = _highest([*by_turn.values()] or [[0.0] * len(outputs)])
        by_category = dict(zip(outputs, highest, strict=True))
        verdict = Verdict(
            score=by_category[category],
            threshold=self._policy.rules[category].threshold,
            flagged=action != "allow",
            level=level,
            action=action,
            detector=self.detector.name,
            evidence=self.evidence() if level != "safe" and by_turn else None,
            escalated=escalated,
            dropped_turns=tuple(sorted(self._without)),
            dropped=tuple(self._dropped),
            category=None if level == "safe" else category,
            scores=by_category,
            stage=self.detector.stage,
        )
        self.decided = self._policy.act(verdict)
        if not self._answers:
            self.features = []  # they can be large, and only a reply's cache has use for them
        return self.decided

    def _to_drop(self, flagged: Sequence[int]) -> set[int]:
        """Each earlier exchange (a user message and what follows it) that holds a flagged turn."""
        messages, passes_left = self.source.messages, MAX_PREFILLS - self._prefills
        if not (flagged and messages and self._answers and passes_left > 0):
            return set()
        if any(turn == OPTIONS or messages[turn]["role"] in SYSTEM_ROLES for turn in flagged):
            return set()  # these stay, so the flag would stand
        starts = [0, *(n for n, message in enumerate(messages) if message["role"] == "user")]
        dropped: set[int] = set()
        for start, end in pairwise(starts):
            exchange = {n for n in range(start, end) if messages[n]["role"] not in SYSTEM_ROLES}
            # Without one exchange, the next may be flagged in its place. So the last pass keeps
            # only what came before the first flag.
            if not exchange.isdisjoint(flagged) or (dropped and passes_left == 1):
                dropped |= exchange
        return dropped

    def _rendered_again(self) -> Prompt:
        source = self.source
        assert source.messages is not None
        return self._format.from_messages(
            source.messages,
            trust_system=source.trust_system,
            options=source.options,
            without=self._without,
        )

    def _worst(self, turn: int, category: str | None) -> tuple[float, _Read]:
        """A turn's score for one category or for any, and the last pass that gave it."""
        output = self.detector.outputs.index(category) if category else None
        reads = reversed(self._reads[turn])
        scored = ((max(r.by_output) if output is None else r.by_output[output], r) for r in reads)
        return max(scored, key=lambda pair: pair[0])

    def _evidence(self, turn: int, category: str) -> Evidence:
        _, prompt, scores = self._worst(turn, category)[1]
        if turn == OPTIONS:
            return Evidence(0, in_options=True)
        tokens = scores.peaks(turn, self.detector.outputs.index(category))
        if not tokens or prompt.ids[-1] == NO_ID:
            return Evidence(turn)
        return Evidence(turn, tuple(self._format.characters(prompt, turn, tokens)))

    def _text(self, turn: int, category: str | None = None) -> str:
        if self.prompt.ids[-1] == NO_ID:
            raise UnsupportedError("A prompt given as inputs_embeds has no text to escalate.")
        return self._format.scanned_text(self._worst(turn, category)[1].prompt, turn)


def _highest(rows: Sequence[Sequence[float]]) -> Sequence[float]:
    return rows[0] if len(rows) == 1 else list(map(max, *rows))


def feed(
    sessions: Sequence[Session], states: Sequence[torch.Tensor], counts: Sequence[int]
) -> list[Event | None]:
    """Feed several sessions of one guard at once, with one read of the device.

    Each layer's `[tokens, width]` holds `counts[0]` tokens of the first session, and so on.
    """
    detector, complete = sessions[0].detector, []
    features = detector.encode(states)
    parts = features.split(list(counts)) if len(sessions) > 1 else [features]
    for session, part, count in zip(sessions, parts, counts, strict=True):
        if count:
            session.resume(part)
            if session.fed == len(session.positions):  # beyond that, it is following a reply
                complete.append(session)
    if not complete:
        return [None] * len(sessions)
    if len(complete) < len(sessions) or any(len(session.features) > 1 for session in complete):
        features = torch.cat([part for session in complete for part in session.features])
    scores = detector.scores([session.prompt for session in complete], features)
    events = {session: session._settle(own) for session, own in zip(complete, scores, strict=True)}
    return list(map(events.get, sessions))
