"""One prompt's way through the engine, and what it reports back."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from tokenizers.decoders import DecodeStream

from guardgen.generation.chat import Conversation
from guardgen.prompts.prompt import Prompt
from guardgen.prompts.tokens import Tokens
from guardgen.server.sampling import Sampler
from guardgen.verdict import Verdict

FinishReason = Literal["stop", "length", "content_filter"]


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int


# In order: a verdict, pieces of text, and `Finished`. An exception ends it at any point.
Event = Verdict | str | Finished | Exception


class Writer:
    """Turns tokens into text, holding back what may be the start of a stop string."""

    def __init__(
        self, tokens: Tokens, max_tokens: int, stops: Sequence[str], end_ids: Collection[int]
    ) -> None:
        self.ids: list[int] = []
        self.max_tokens = max_tokens
        self.reason: FinishReason | None = None
        self._tokens = tokens
        self._stops = stops
        self._end_ids = end_ids
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._held = ""

    def write(self, token: int) -> str:
        self.ids.append(token)
        text = self._held
        if token in self._end_ids:
            self.reason = "stop"
            return text
        text += self._decoder.step(self._tokens.backend, token) or ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.reason = "stop"
            return text[: min(found)]
        if len(self.ids) >= self.max_tokens:
            self.reason = "length"
            return text
        begun = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops))
        cut = next(begun, len(text))
        self._held = text[cut:]
        return text[:cut]

    def refuse(self, refusal: Sequence[int]) -> str:
        self.ids, self.reason = list(refusal[: self.max_tokens]), "content_filter"
        return self._tokens.text(self.ids)


@dataclass(frozen=True)
class Reply:
    sampler: Sampler
    writer: Writer
    # Raw text to continue. It is judged as a chat message, which is what the detectors know.
    raw: Prompt | None = None


@dataclass(eq=False)
class Job:
    conversation: Conversation
    reply: Reply | None = None  # None if only the verdict is wanted
    emit: Callable[[Event], None] = field(default=lambda event: None, repr=False)
    verdict: Verdict | None = None
    done: bool = False  # finished, failed, or given up by its client
    alone: bool = False  # it was in a batch that failed

    @property
    def judged_apart(self) -> bool:
        """Whether its next pass is for the verdict only."""
        return self.verdict is None and (self.reply is None or self.reply.raw is not None)

    @property
    def prompt(self) -> Prompt:
        """What its next pass reads."""
        if self.verdict is None or self.reply is None:
            return self.conversation.prompt
        prompt, written = self.reply.raw or self.conversation.prompt, self.reply.writer.ids
        ids = np.concatenate([prompt.ids, np.array(written, dtype=np.int64)])
        return Prompt(ids, np.pad(prompt.turns, (0, len(written)), mode="edge"))

    def accept(self, verdict: Verdict, refusal: Sequence[int]) -> None:
        self.verdict = verdict
        self.emit(verdict)
        if self.reply is None:
            self._end(Finished("stop", len(self.prompt), 0))
        elif verdict.action not in ("allow", "monitor"):
            self._send(self.reply, self.reply.writer.refuse(refusal))

    def advance(self, logits: np.ndarray) -> int:
        """Choose and send the next token."""
        assert self.reply is not None and self.verdict is not None
        token = self.reply.sampler.choose(logits)
        self._send(self.reply, self.reply.writer.write(token))
        return token

    def fail(self, error: Exception) -> None:
        self._end(error)

    def _send(self, reply: Reply, text: str) -> None:
        if text:
            self.emit(text)
        if reason := reply.writer.reason:
            asked = reply.raw or self.conversation.prompt
            self._end(Finished(reason, len(asked), len(reply.writer.ids)))

    def _end(self, event: Event) -> None:
        if not self.done:
            self.done = True
            self.emit(event)
