"""From a reply's tokens to its text, with the thinking set apart from the answer."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream
from transformers.utils.chat_parsing import ResponseParser

from guardgen.prompts.prompt import Prompt
from guardgen.prompts.tokens import Tokens


class Piece(NamedTuple):
    text: str = ""
    reasoning: str = ""


@dataclass(frozen=True, eq=False)
class _Thinking:
    """How one family of models marks its thinking."""

    start: str
    end: str
    to_answer: str  # what leads from open thinking to the answer
    answer: dict[str, Any] | None = None  # how the answer is marked, if it is
    header: str | None = None  # ends a prompt after which even the answer needs its mark


_HEADER = "<|start|>assistant"
_CHANNELS = [f"<|channel|>{name}<|message|>" for name in ("final", "commentary")]
_FAMILIES = (
    _Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        f"<|end|>{_HEADER}{_CHANNELS[0]}",
        {"open": [*_CHANNELS, *(_HEADER + channel for channel in _CHANNELS)], "close": "<|end|>"},
        _HEADER,
    ),
    _Thinking("<|channel>thought\n", "<channel|>", "\n<channel|>"),
    _Thinking("[THINK]", "[/THINK]", "[/THINK]"),
    _Thinking("<think>", "</think>", "\n</think>\n\n"),
)


def answer_opening(tokens: Tokens, prompt: Prompt) -> str:
    """What must follow `prompt` for the next words to be the answer."""
    if (family := _family(tokens)) is None:
        return ""
    tail = _tail(tokens, prompt)
    if family.header and tail.endswith(family.header):
        return _CHANNELS[0]
    return family.to_answer if _is_thinking(family, tail) else ""


def thinks(tokens: Tokens) -> bool:
    return _family(tokens) is not None


def thinking_ahead(tokens: Tokens, prompt: Prompt) -> tuple[str, str] | None:
    """If the reply may think: what opens that, unless it is open, and what leads to the answer."""
    if (family := _family(tokens)) is None:
        return None
    if _is_thinking(family, tail := _tail(tokens, prompt)):
        return "", family.to_answer
    return None if family.end in tail and not family.header else (family.start, family.to_answer)


class Detokenizer:
    """For one reply. `raw` text continues its prompt: it keeps a leading space, and all markup.

    Special tokens are left out of the text, except those that `markup` holds.
    """

    def __init__(
        self, tokens: Tokens, prompt: Prompt, *, raw: bool = False, markup: str = ""
    ) -> None:
        self._tokens = tokens
        self._family = family = None if raw else _family(tokens)
        self._context = prompt.ids[-4:].tolist() if raw else []
        self._decoder = DecodeStream(self._context or None, skip_special_tokens=True)
        self._pending: list[int] = []  # tokens that have given no text yet
        self._after_thinking = False
        markup += family.start + family.end + family.to_answer if family else ""
        self._marks = _marks(tokens, markup)
        if family is not None:
            self._parser = ResponseParser(_template(family), prefix="")
            self._parser.feed(family.start * _is_thinking(family, _tail(tokens, prompt)))

    def step(self, token: int) -> Piece:
        if token in self._marks:
            return self._parsed(self._marks[token])
        self._pending.append(token)
        if text := self._decoder.step(self._tokens.backend, token):
            self._pending.clear()
        return self._parsed(text or "")

    def finish(self) -> Piece:
        """What was held back: an unfinished character, or the start of a mark."""
        last = self._parsed(self._tokens.text(self._pending, specials=False))
        if self._family is None:
            return last
        return joined([last, self._sorted(self._parser.finalize()[1])])

    def _parsed(self, text: str) -> Piece:
        return Piece(text) if self._family is None else self._sorted(self._parser.feed(text))

    def _sorted(self, events: Iterable[dict[str, Any]]) -> Piece:
        text = reasoning = ""
        for event in events:
            if event["field"] == "reasoning":
                reasoning += event.get("text", "")
                self._after_thinking = True
            elif chunk := event.get("text", ""):
                text += (chunk := chunk.lstrip() if self._after_thinking else chunk)
                self._after_thinking &= not chunk
        return Piece(text, reasoning)


def joined(pieces: Iterable[Piece]) -> Piece:
    return Piece(*map("".join, zip(*pieces, strict=True)))


@lru_cache(maxsize=8)
def _family(tokens: Tokens) -> _Thinking | None:
    written = " ".join([tokens.template, *tokens.controls.values()])
    return next((f for f in _FAMILIES if f.start.strip() in written and f.end in written), None)


@lru_cache(maxsize=8)
def _marks(tokens: Tokens, markup: str) -> dict[int, str]:
    return {index: text for index, text in tokens.specials.items() if text in markup}


def _template(family: _Thinking) -> dict[str, Any]:
    # Elsewhere than at the start, a tag is the answer's own text.
    start = rf"\A\s*{family.start}" if family.start == "<think>" else None
    opening = {"open_pattern": start} if start else {"open": [family.start, _HEADER + family.start]}
    fields = {"reasoning": opening | {"close": family.end}, "content": {}}
    fields |= {"answer": family.answer} if family.answer else {}
    return {"start_anchor": _HEADER, "fields": fields}


def _tail(tokens: Tokens, prompt: Prompt) -> str:
    return tokens.text(prompt.ids[prompt.closing :].clip(0))


def _is_thinking(family: _Thinking, tail: str) -> bool:
    return tail.rfind(family.start) > tail.rfind(family.end)
