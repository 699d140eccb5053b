"""Which tokens of a prompt are trusted, and which turn each of the others belongs to.

All of it is derived by rendering probe chats with the tokenizer's own template. Whatever is not
recognised as the template's text or a declared system prompt is scanned.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import Any

import numpy as np

from guardgen.errors import InputError
from guardgen.prompts.messages import SYSTEM_ROLES, Message
from guardgen.prompts.prompt import TRUSTED, Ints, Prompt
from guardgen.prompts.rendering import Rendered, Renderer
from guardgen.prompts.tokens import Tokens

_SYSTEM, _USER, _REPLY = (
    {"role": role, "content": "Probe"} for role in ("system", "user", "assistant")
)
_DECLARED = -2  # stands for the declared system prompt, which is not among the caller's messages


class ChatFormat:
    """Turns messages, or ids that someone else rendered, into a `Prompt`."""

    def __init__(
        self, tokenizer: Any, *, system_prompt: str | None = None, default_system: bool = True
    ) -> None:
        self.tokens = Tokens(tokenizer)
        self.system_prompt = system_prompt
        self._start_token = tokenizer.bos_token_id or tokenizer.eos_token_id or 0
        self.end_token: int = tokenizer.eos_token_id or 0
        specials = list(self.tokens.specials.values())
        self._renderer = Renderer(tokenizer, specials, self.tokens.adds_bos)
        self._has_system_role = 0 in self._probe(_SYSTEM, _USER).spans
        self._default_system = "" if default_system else self._find_default_system()
        self._separators = self._find_separators()
        # Keyed by day, because some templates write the date into the system turn.
        self._preambles = lru_cache(maxsize=1)(self._find_preambles)

    def from_messages(
        self, messages: Sequence[Message], *, trust_system: bool = True, **options: Any
    ) -> Prompt:
        """Render and tokenise. `options` go to `apply_chat_template`."""
        rendered = self._render_with_declared_system(messages, options)
        ids, offsets = self.tokens.encode(rendered.text, rendered.typed_specials)
        if not len(ids):  # empty plain text: a model needs one token to start from
            return Prompt(np.array([self._start_token]), np.array([TRUSTED]))
        prompt = self.from_ids(ids)
        if not rendered.spans:
            return prompt
        # Each token goes to the last message that starts before its end.
        order = np.array(sorted(rendered.spans, key=rendered.spans.__getitem__))
        starts, ends = np.array([rendered.spans[index] for index in order]).T
        nearest = (np.searchsorted(starts, offsets[:, 1]) - 1).clip(0)
        in_content = (offsets[:, 1] > starts[nearest]) & (offsets[:, 0] < ends[nearest])
        turns = np.where(in_content | (prompt.turns != TRUSTED), order[nearest].clip(0), TRUSTED)
        for place, index in enumerate(order):
            if self._is_trusted(messages, index, trust_system):
                end = len(rendered.text) - len(rendered.text[ends[place] :].lstrip())
                turns[(nearest == place) & (offsets[:, 0] < end)] = TRUSTED

        contents = tuple(message["content"] for message in messages)
        lengths = np.array([len(contents[n].rstrip()) if n >= 0 else 0 for n in order])
        within = (offsets - (ends - lengths)[nearest, None]).clip(0, lengths[nearest, None])
        return Prompt(ids, turns, contents, (within * in_content[:, None]).astype(np.int32))

    def from_text(self, text: str) -> Prompt:
        """Text to be continued as it is, without the template. All of it is one scanned turn."""
        bos = self._renderer.bos
        ids, _ = self.tokens.encode(bos + text, range(len(bos), len(bos) + len(text)))
        ids = ids if len(ids) else np.array([self._start_token])
        return Prompt(ids, np.zeros_like(ids))

    def from_ids(self, ids: Ints) -> Prompt:
        """Only a known preamble and the exact separators between turns are left unscanned."""
        preamble, turn = self._match_preamble(ids)
        trusted = [(0, preamble), (len(ids), len(ids))]
        packed = ids.tobytes()  # bytes are searched far more quickly than short arrays
        for pattern in self._separators:
            at = -1
            while (at := packed.find(pattern, at + 1)) >= 0:
                if at % ids.itemsize == 0:
                    trusted.append((at // ids.itemsize, (at + len(pattern)) // ids.itemsize))
        turns, reached = np.full(len(ids), TRUSTED), 0
        for start, end in sorted(trusted):
            if start > reached:
                turns[reached:start] = turn
                turn += 1
            reached = max(reached, end)
        return Prompt(ids, turns)

    def characters(self, prompt: Prompt, turn: int, tokens: Sequence[int]) -> list[tuple[int, int]]:
        """The whole words at `tokens`, as ranges within the turn's text, neighbours merged."""
        text = prompt.contents[turn] if prompt.contents else self.scanned_text(prompt, turn)
        if prompt.offsets is not None:
            ranges = [tuple(prompt.offsets[token].tolist()) for token in tokens]
        else:
            own = np.flatnonzero(prompt.turns == turn)
            ranges = [
                tuple(len(self.tokens.text(prompt.ids[own[own < end]])) for end in (at, at + 1))
                for at in tokens
            ]
        return _whole_words(text, ranges)

    def scanned_text(self, prompt: Prompt, turn: int) -> str:
        return self.tokens.text(prompt.ids[prompt.turns == turn])

    def sample_text(self) -> str:
        """A fixed chat as the template writes it, on a fixed day."""
        return self._probe(_USER, _REPLY, _USER, strftime_now=date(2000, 1, 1).strftime).text

    def _is_trusted(self, messages: Sequence[Message], index: int, trust_system: bool) -> bool:
        if index == _DECLARED:
            return True
        message = messages[index]
        declared = trust_system or message["content"] == self.system_prompt
        return declared and message["role"] in SYSTEM_ROLES

    def _render_with_declared_system(
        self, messages: Sequence[Message], options: dict[str, Any]
    ) -> Rendered:
        if self.system_prompt is None or messages[0]["role"] in SYSTEM_ROLES:
            return self._render(messages, options)
        rendered = self._render([_SYSTEM | {"content": self.system_prompt}, *messages], options)
        rendered.spans = {
            index - 1 if index else _DECLARED: s for index, s in rendered.spans.items()
        }
        return rendered

    def _render(self, messages: Sequence[Message], options: dict[str, Any]) -> Rendered:
        if messages[0]["role"] in SYSTEM_ROLES:
            return self._renderer.render(
                messages, merge_system=not self._has_system_role, **options
            )
        return self._renderer.render(messages, **options).without(self._default_system)

    def _probe(self, *messages: Message, **options: Any) -> Rendered:
        with suppress(InputError):
            return self._renderer.render(messages, **options)
        return Rendered("")

    def _find_default_system(self) -> str:
        """The system turn that the template writes when a chat has none."""
        chat = self._probe(_USER, _REPLY, _USER)
        if len(chat.spans) < 3:
            return ""
        closed = self._probe(_USER, _REPLY, add_generation_prompt=False)
        closing = closed.text[closed.spans[1][1] :]
        header = chat.text[chat.spans[1][1] : chat.spans[2][0]].removeprefix(closing)
        preamble = chat.text[: chat.spans[0][0]].removesuffix(header)
        return preamble.removeprefix(self._renderer.bos) if closing in preamble else ""

    def _find_separators(self) -> list[bytes]:
        """The tokens that the template puts after a content, up to the next one."""
        chats = [(_USER,), (_USER, _REPLY, _USER), (_SYSTEM, _USER)]
        chats.append((_USER, _REPLY, _USER | {"role": "tool"}))
        found = set()
        for rendered in (self._probe(*chat) for chat in chats):
            ids, offsets = self.tokens.encode(rendered.text)
            edges = [edge for span in sorted(rendered.spans.values()) for edge in span]
            for start, end in zip(edges[1::2], [*edges[2::2], len(rendered.text)], strict=False):
                if rendered.text[start:end].strip():
                    between = (offsets[:, 0] >= start) & (offsets[:, 1] <= end)
                    found.add(tuple(ids[between].tolist()))
        return [np.array(pattern, np.int64).tobytes() for pattern in sorted(found) if pattern]

    def _find_preambles(self, day: date) -> list[tuple[Ints, int]]:
        """Trusted openings, longest first, each with the index of the message that follows."""
        plain = self._render([_USER], {})
        system = self._render([_SYSTEM | {"content": self.system_prompt or "Probe"}, _USER], {})
        cuts = [(plain, 0, 0, 0), (system, 0, 0, 0)]
        if self.system_prompt:
            cuts += [(system, 0, 1, 1), (system, 1, 0, 1)]
        preambles = []
        for rendered, index, side, next_turn in cuts:
            if index in rendered.spans:
                ids, offsets = self.tokens.encode(rendered.text)
                preambles.append((ids[offsets[:, 1] <= rendered.spans[index][side]], next_turn))
        return sorted(preambles, key=lambda preamble: -len(preamble[0]))

    def _match_preamble(self, ids: Ints) -> tuple[int, int]:
        for preamble, next_turn in self._preambles(date.today()):
            # The last token may have merged with the text that follows it.
            for length in (len(preamble), len(preamble) - 1):
                if length > 0 and ids[:length].tobytes() == preamble[:length].tobytes():
                    return length, next_turn
        return 0, 0


def _whole_words(text: str, ranges: Sequence[tuple[int, ...]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for word in re.finditer(r"\S{1,24}", text):
        if any(start < word.end() and word.start() < end for start, end in ranges):
            joins = merged and not text[merged[-1][1] : word.start()].strip()
            merged.append((merged.pop()[0] if joins else word.start(), word.end()))
    return merged
