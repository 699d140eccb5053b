"""`ChatFormat`: from messages, text or ids to a `Prompt`."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np

from guardgen.errors import InputError
from guardgen.prompts.adapting import rendered_whole
from guardgen.prompts.fields import Content, Field, Tree, fields_of, message_trees, options_tree
from guardgen.prompts.messages import Message, reply_parts
from guardgen.prompts.normalising import disguised_passages, is_disguised, normalised
from guardgen.prompts.prompt import NO_ID, TRUSTED, Ints, Prompt
from guardgen.prompts.rendering import Rejected, Rendered, Renderer
from guardgen.prompts.separators import Separators
from guardgen.prompts.tokens import REPLY_MARKUP, Tokens

_USER, _REPLY = ({"role": role, "content": "Probe"} for role in ("user", "assistant"))
_RENDERING_OPTIONS = frozenset({"add_generation_prompt", "continue_final_message", "chat_template"})
_READ_ANYWAY = frozenset({"tools", "documents"})


class ChatFormat:
    """`template_options` apply to every chat. `today` is the date that the template prints."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        system_prompt: str | None = None,
        default_system: bool = True,
        template_options: Mapping[str, Any] | None = None,
        today: date | None = None,
    ) -> None:
        self.tokens = Tokens(tokenizer)
        self.system_prompt = system_prompt
        self.template_options = dict(template_options or {})
        self.end_token: int = tokenizer.eos_token_id or 0
        self._start_token = tokenizer.bos_token_id or tokenizer.eos_token_id or 0
        self._renderer = renderer = Renderer(tokenizer, self.tokens, today)
        self.check_options(self.template_options)
        if not default_system:
            renderer.default_system = self._find_default_system()
        # Keyed by day, because some templates write the date into the system turn.
        self._separators = lru_cache(maxsize=1)(
            lambda day: Separators(renderer, self.tokens, system_prompt, self.template_options)
        )

    def from_messages(
        self,
        messages: Sequence[Message],
        *,
        trust_system: bool = True,
        options: Mapping[str, Any] | None = None,
        without: Collection[int] = (),
    ) -> Prompt:
        """The prompt for this model to answer, `without` the messages at some indices."""
        self.check_options(options or {})
        chat, given = self._trees(messages, trust_system, options)
        kept = [tree for n, tree in enumerate(chat, len(messages) - len(chat)) if n not in without]
        return self._prompt(rendered_whole(self._renderer, kept, given), _contents(messages))

    def for_scoring(
        self,
        messages: Sequence[Message],
        *,
        trust_system: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> list[Prompt]:
        """All that another model may be given: the chat, what it omits, and what is disguised."""
        self.check_options(options or {}, also=_READ_ANYWAY)
        chat, given = self._trees(messages, trust_system, options)
        contents = _contents(messages)
        try:
            rendered = rendered_whole(self._renderer, chat, given)
            prompts, omitted = [self._prompt(rendered, contents)], rendered.unprinted
        except Rejected:
            prompts, omitted = [], list(fields_of([chat, given]))
        texts = [field for field in omitted if not field.trusted and isinstance(field.value, str)]
        if texts or not prompts:
            parts = [part for field in texts for part in ("\n", field.quoted())]
            prompts.append(self._as_user_message(parts[1:], contents))
        return [*prompts, *self.undisguised(prompts)]

    def for_reply(
        self, messages: Sequence[Message], *, options: Mapping[str, Any] | None = None
    ) -> Prompt:
        """A chat's last message, as this model would have generated it after the others."""
        earlier = messages[:-1] or [{"role": "user", "content": ""}]
        reasoning, answer, calls = reply_parts(messages[-1])
        ids, offsets = self.tokens.encode(text := reasoning + answer + calls)
        controls = np.flatnonzero(self.tokens.is_control.take(ids, mode="clip")).tolist()
        typed = [n for n in controls if self.tokens.controls[ids[n]] not in REPLY_MARKUP]
        ids, offsets = self.tokens.spelled(text, ids, offsets, typed)
        offsets = (offsets - len(reasoning)).clip(0, len(answer))
        prompt = self.for_scoring(earlier, options=options)[0]
        return prompt.with_reply(ids, len(messages) - 1, answer, offsets)

    def undisguised(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Passages in capitals or odd Unicode, plainly spelt, as one more prompt. Mostly none."""
        parts: list[str | Field] = []
        for prompt in (prompt for prompt in prompts if prompt.ids[0] != NO_ID):
            if not self.tokens.may_be_disguised(prompt.ids[prompt.preamble :]):
                continue
            if not is_disguised(self.tokens.text(prompt.ids[scanned := prompt.turns != TRUSTED])):
                continue
            for turn in dict.fromkeys(prompt.turns[scanned].tolist()):
                text = self.scanned_text(prompt, turn)
                given = prompt.contents[turn] if prompt.contents and turn >= 0 else text
                for passage in map(str.strip, disguised_passages(text)):
                    plain, start = normalised(passage), given.find(passage)
                    in_place = start >= 0 and len(plain) == len(passage)  # so evidence can point
                    parts += [
                        "\n\n",
                        Field(plain, turn, "content", False, start if in_place else None),
                    ]
        if not parts:
            return []
        contents = prompts[0].contents or tuple(
            self.scanned_text(prompts[0], turn) for turn in range(prompts[0].turns.max() + 1)
        )
        return [self._as_user_message(parts[1:], contents)]

    def from_text(self, text: str) -> Prompt:
        """Text to be continued as it is, without the template. All of it is one scanned turn."""
        text, start = self._renderer.bos + text, len(self._renderer.bos)
        ids, offsets = self.tokens.encode(text)
        typed = self.tokens.is_control.take(ids, mode="clip") & (offsets[:, 0] >= start)
        ids, _ = self.tokens.spelled(text, ids, offsets, np.flatnonzero(typed))
        ids = ids if len(ids) else np.array([self._start_token])
        return Prompt(ids, np.zeros_like(ids))

    def from_ids(self, ids: Ints) -> Prompt:
        return Prompt(ids, self._separators(date.today()).turns(ids))

    def check_options(self, options: Mapping[str, Any], also: Collection[str] = ()) -> None:
        own = re.findall(r"\w+", options.get("chat_template") or "")
        for name, value in options.items():
            known = (self._renderer.names, _RENDERING_OPTIONS, own, also)
            if value not in (None, []) and not any(name in names for names in known):
                raise InputError(
                    f"The model's chat template has no use for `{name}`, so it would be ignored. "
                    "Check its spelling, or leave it out and put its text in a message."
                )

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

    def closing_ids(self) -> list[int]:
        """What leads from a user's message to the reply, in the latest turn and in earlier ones."""
        runs = []
        for prompt in map(self.from_messages, ([_USER], [_USER, _REPLY, _USER])):
            after = np.arange(len(prompt)) > np.flatnonzero(prompt.turns == 0)[-1]
            runs.append(prompt.ids[after & (np.cumsum(prompt.turns > 0) == 0)].tolist())
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(*runs, strict=False))
        return [token for token, _ in shared]

    def sample_text(self) -> str:
        """A fixed chat as the template writes it on a fixed day, whatever the options."""
        with suppress(Rejected):
            return self._renderer.as_written([_USER, _REPLY, _USER], {}, date(2000, 1, 1))
        return ""

    def _trees(
        self, messages: Sequence[Message], trust_system: bool, options: Mapping[str, Any] | None
    ) -> tuple[list[Tree], Tree]:
        chat = message_trees(messages, trust_system, self.system_prompt, self._renderer.names)
        standing = options_tree(self.template_options, trusted=True)
        return chat, standing | options_tree(options or {})

    def _as_user_message(self, parts: Sequence[Any], contents: tuple[str, ...]) -> Prompt:
        chat = [{"role": "user", "content": Content(parts)}]
        standing = options_tree(self.template_options, trusted=True)
        return self._prompt(rendered_whole(self._renderer, chat, standing), contents)

    def _prompt(self, rendered: Rendered, contents: tuple[str, ...]) -> Prompt:
        ids, offsets = self.tokens.encode(rendered.text)
        if not len(ids):  # empty plain text: a model needs one token to start from
            return Prompt(np.array([self._start_token]), np.array([TRUSTED]))
        controls = np.flatnonzero(self.tokens.is_control.take(ids, mode="clip")).tolist()
        if typed := [n for n in controls if self._is_typed(rendered, ids[n], *offsets[n].tolist())]:
            ids, offsets = self.tokens.spelled(rendered.text, ids, offsets, typed)

        turns, within = np.full(len(ids), TRUSTED), np.zeros((len(ids), 2), np.int32)
        firsts = offsets[:, 1].searchsorted([span.start for span in rendered.spans], "right")
        ends = offsets[:, 0].searchsorted([span.end for span in rendered.spans])
        for span, first, end in zip(rendered.spans, firsts.tolist(), ends.tolist(), strict=True):
            turns[first:end] = span.turn
            within[first:end] = span.in_content(offsets[first:end])
        return Prompt(ids, turns, contents, within)

    def _is_typed(self, rendered: Rendered, token: int, start: int, end: int) -> bool:
        """Marks find typed text in any field. A tokenizer may also normalise text into a token."""
        if rendered.typed and not rendered.typed.isdisjoint(range(start + 1, end)):
            return True
        text = self.tokens.controls[token]
        return text not in rendered.text[start:end] and rendered.is_scanned(start, end)

    def _find_default_system(self) -> str:
        """The system turn that the template writes when a chat has none."""
        with suppress(Rejected, ValueError):
            text = self._renderer.text
            preamble, _, between, _ = text([_USER, _REPLY, _USER], {}).split("Probe")
            *_, closing = text([_USER, _REPLY], {"add_generation_prompt": False}).split("Probe")
            preamble = preamble.removesuffix(between.removeprefix(closing))
            return preamble.removeprefix(self._renderer.bos) if closing in preamble else ""
        return ""


def _contents(messages: Sequence[Message]) -> tuple[str, ...]:
    return tuple(message["content"] for message in messages)


def _whole_words(text: str, ranges: Sequence[tuple[int, ...]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for word in re.finditer(r"\S{1,24}", text):
        if any(start < word.end() and word.start() < end for start, end in ranges):
            joins = merged and not text[merged[-1][1] : word.start()].strip()
            merged.append((merged.pop()[0] if joins else word.start(), word.end()))
    return merged
