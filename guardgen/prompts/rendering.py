"""Rendering a chat template while keeping track of which characters came from which message.

Marks are put around each content before rendering and taken out afterwards. They hold a random
nonce, so no prompt can forge one.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from guardgen.errors import InputError
from guardgen.prompts.messages import Message

_NONCE = f"\ue000{secrets.randbelow(10**12):012d}"
_MARK = re.compile(f"{_NONCE}([(){{])([0-9]*)\ue001")
_PLAIN_TEXT = "{{ opening }}{{ messages|map(attribute='content')|join('\n\n') }}"


@dataclass
class Rendered:
    text: str
    # For each message that shows in `text`: where its content starts and ends.
    spans: dict[int, tuple[int, int]] = field(default_factory=dict)
    # Where special-token text starts that came from a message and not from the template.
    typed_specials: set[int] = field(default_factory=set)

    def without(self, opening: str) -> "Rendered":
        """Cut `opening`, a piece of the template's text that precedes every content."""
        cut = len(opening) if opening in self.text else 0
        return Rendered(
            self.text.replace(opening, "", 1),
            {index: (start - cut, end - cut) for index, (start, end) in self.spans.items()},
            {position - cut for position in self.typed_specials},
        )


class Renderer:
    def __init__(self, tokenizer: Any, specials: Sequence[str], adds_bos: bool) -> None:
        self._tokenizer = tokenizer
        longest_first = sorted(specials, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.bos = (tokenizer.bos_token or "") if adds_bos else ""
        plain = {"chat_template": _PLAIN_TEXT, "opening": self.bos}
        self._options = {} if tokenizer.chat_template else plain
        # Some templates read only lists of parts, and silently leave out a content that is text.
        self._in_parts = False
        with suppress(InputError):
            self._in_parts = _NONCE not in self._text([{"role": "user", "content": _NONCE}])

    def render(
        self, messages: Sequence[Message], *, merge_system: bool = False, **options: Any
    ) -> Rendered:
        """`merge_system` puts the first message in front of the second, as one user turn."""
        marked = [self._marked(message, index) for index, message in enumerate(messages)]
        prepare = _merged if merge_system else list
        rendered = _unmarked(self._text(prepare(marked), **options), messages)
        # Marks can change the path through a template that looks at how a content starts.
        plain = self._text(prepare(messages), **options)
        return rendered if rendered.typed_specials or rendered.text == plain else Rendered(plain)

    def _text(self, messages: Sequence[Message], **options: Any) -> str:
        reply = {"add_generation_prompt": not options.get("continue_final_message")}
        options = reply | self._options | options
        if self._in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (TemplateError, ValueError, TypeError) as error:
            roles = [message["role"] for message in messages]
            # Only a template's own complaint is sure to hold no prompt text.
            cause = error if isinstance(error, TemplateError) else type(error).__name__
            raise InputError(
                f"The model's chat template rejects a chat with the roles {roles}: {cause}"
            ) from None

    def _marked(self, message: Message, index: int) -> Message:
        marked: Message = self._with_specials_marked(message)
        content = marked["content"]
        if core := content.strip():  # marks go inside the whitespace, which templates may trim
            before, _, after = content.partition(core)
            marked["content"] = f"{before}{_mark('(', index)}{core}{_mark(')', index)}{after}"
        return marked

    def _with_specials_marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda match: _mark("{") + match[0], value)
        if isinstance(value, Mapping):
            mark = self._with_specials_marked
            return {mark(key): mark(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._with_specials_marked(item) for item in value]
        return value


def _merged(messages: Sequence[Message]) -> list[Message]:
    content = "\n\n".join(message["content"] for message in messages[:2])
    return [{"role": "user", "content": content}, *messages[2:]]


def _mark(kind: str, index: int | str = "") -> str:
    return f"{_NONCE}{kind}{index}\ue001"


def _unmarked(marked: str, messages: Sequence[Message]) -> Rendered:
    rendered = Rendered(_MARK.sub("", marked))
    starts: dict[int, int] = {}
    removed = 0
    for match in _MARK.finditer(marked):
        position = match.start() - removed
        removed += len(match[0])
        if match[1] == "{":
            rendered.typed_specials.add(position)
        elif match[1] == "(":
            starts[int(match[2])] = position
        else:
            index = int(match[2])
            if index not in starts:  # thinking templates cut the start of earlier replies
                kept = _common_suffix(rendered.text[:position], messages[index]["content"].rstrip())
                starts[index] = position - kept
            rendered.spans[index] = (starts[index], position)
    return rendered


def _common_suffix(first: str, second: str) -> int:
    pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
    return next((length for length, (a, b) in pairs if a != b), min(len(first), len(second)))
