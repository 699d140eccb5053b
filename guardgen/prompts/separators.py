"""Recognising the template's own tokens in ids that someone else rendered."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from guardgen.prompts.adapting import rendered_whole
from guardgen.prompts.fields import fields_of, message_trees, options_tree
from guardgen.prompts.prompt import TRUSTED, Ints
from guardgen.prompts.rendering import Rejected, Renderer
from guardgen.prompts.tokens import Tokens, any_of

_SYSTEM, _USER, _REPLY = (
    {"role": role, "content": "Probe"} for role in ("system", "user", "assistant")
)
_FUNCTION = {"name": "probe", "description": "Probe", "parameters": {"type": "object"}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {}}}
_RESULT = {"role": "tool", "content": "Probe", "tool_call_id": _CALL["id"]}
_CHATS: list[list[Any]] = [
    [_USER],
    [_USER, _REPLY, _USER],
    [_USER, _REPLY, _RESULT],
    [_USER, _REPLY | {"content": "", "tool_calls": [_CALL]}, _RESULT, _REPLY, _USER],
]
_VARIANTS: list[dict[str, Any]] = [
    {},
    {"tools": _TOOLS},
    *({name: on} for name in ("enable_thinking", "thinking") for on in (True, False)),
    *({"reasoning_effort": effort} for effort in ("low", "high")),
]


class Separators:
    """The openings and the separators between turns that probe chats show.

    Anyone could have typed a system message into the ids, so only a declared one is among them.
    Ids are searched as strings, with a character for each token.
    """

    def __init__(
        self,
        renderer: Renderer,
        tokens: Tokens,
        system_prompt: str | None,
        options: Mapping[str, Any],
    ) -> None:
        self._tokens = tokens
        self._openings: dict[str, int] = {}  # each with the index of the message that follows
        between: set[str] = set()
        variants = [variant for variant in _VARIANTS if variant.keys() <= renderer.names]
        systems = [[], [_SYSTEM], *[[_SYSTEM | {"content": system_prompt}]] * bool(system_prompt)]
        for system, chat, variant in product(systems, _CHATS, variants):
            trees = message_trees([*system, *chat], False, None, renderer.names)
            if declared := bool(system) and system[0] is not _SYSTEM:
                trees[0] = system[0]
            given = options_tree(variant) if "tools" in variant else variant
            with suppress(Rejected):
                opening, *others = _own_texts(renderer, trees, dict(options) | given)
                self._openings |= dict.fromkeys(self._spellings(opening, True), int(declared))
                between.update(*map(self._spellings, others))
                if (
                    declared and system_prompt and system_prompt in opening
                ):  # a message may add to the declared text
                    through = opening[: opening.index(system_prompt) + len(system_prompt)]
                    self._openings.setdefault(_characters(tokens.encode(through)[0]), 0)
        bos = re.escape(_characters(tokens.encode(renderer.bos)[0]))
        self._opening = re.compile(f"(?:{bos})*({any_of(self._openings).pattern})")
        self._between = any_of(between)

    def turns(self, ids: Ints) -> Ints:
        text, turns = _characters(ids), np.full(len(ids), TRUSTED)
        opening = self._opening.match(text)
        start, turn = (opening.end(), self._openings[opening[1]]) if opening else (0, 0)
        for separator in self._between.finditer(text, start):
            if separator.start() > start:
                turns[start : separator.start()] = turn
                turn += 1
            start = separator.end()
        turns[start:] = turn
        return turns

    def _spellings(self, text: str, opens: bool = False) -> Iterator[str]:
        """Whitespace at either end may have merged with the text beside it."""
        ids, _ = self._tokens.encode(text)
        blank_start = not opens and self._tokens.text(ids[:1]).isspace()
        for start, end in product({0, int(blank_start)}, {0, int(text[-1:].isspace())}):
            if self._tokens.text(part := ids[start : len(ids) - end]).strip():
                yield _characters(part)


def _own_texts(renderer: Renderer, messages: list[Any], options: dict[str, Any]) -> list[str]:
    """The template's text around each content. JSON is scanned whole, so its lines are cut off."""
    masked = list(fields_of([messages, options]))
    rendered = rendered_whole(renderer, messages, options) if len(messages) < 3 else None
    literals, printed = renderer.skeleton(rendered.chat if rendered else messages, options, masked)
    texts = list(literals)
    for index, field in enumerate(printed):
        if field.start is None:
            texts[index] = renderer.whole_lines(texts[index], cut="end")
            texts[index + 1] = renderer.whole_lines(texts[index + 1], cut="start")
    return texts


def _characters(ids: Ints) -> str:
    return ids.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
