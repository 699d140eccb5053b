"""Rendering a chat template, and proving which characters of the result are trusted.

A chat is rendered as it is, and as a skeleton, with a placeholder for each untrusted field. The
skeleton holds nothing but the template's own text and trusted text. Whatever the real rendering
has beyond that is scanned, so a template that we misjudge can only make the guard read more.
"""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
from jinja2 import TemplateError

from guardgen.errors import InputError
from guardgen.prompts.fields import Field, Tree, fields_of, filled
from guardgen.prompts.prompt import OPTIONS, Ints
from guardgen.prompts.tokens import REPLY_MARKUP, Tokens, any_of

# Goes into control-token text that somebody typed. It is random, so no prompt can forge one.
_MARK = secrets.token_hex(12)
_PLACEHOLDER = re.compile(r"Zq(\d{6})Z")  # nine letters and digits, as Mistral wants of an id
_ESCAPED = re.compile(r'["\\\x00-\x1f]')
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_WORD = re.compile(r"\w+")
_PLAIN_TEXT = "{{ opening }}{{ messages|map(attribute='content')|join('\n\n') }}"
_FEW = 256  # fields, for each of which a whole rendering can be searched
_ANCHOR = 24  # characters of the template's text by which a field's place is recognised


class Rejected(InputError):
    """The template raised an error."""


class Span(NamedTuple):
    """Characters of a rendering that must be scanned."""

    start: int
    end: int
    turn: int
    field: Field | None = None  # if they are this field's text
    skipped: int = 0  # characters of that text which the template left out before them
    escaped: bool = False  # as in JSON

    def in_content(self, offsets: Ints) -> Ints | int:
        """From characters of the rendering to those of the message's content."""
        if self.field is None or self.field.start is None:
            return 0
        within = (offsets - self.start).clip(0, self.end - self.start)
        if self.escaped:
            widths = np.ones(len(self.field.text), dtype=np.int64)
            for match in _ESCAPED.finditer(self.field.text):
                widths[match.start()] = len(json.dumps(match[0])) - 2
            within = widths.cumsum().searchsorted(within, "right")
        return np.asarray(within + self.skipped + self.field.start)


@dataclass(frozen=True)
class Rendered:
    chat: Sequence[Tree]
    text: str
    spans: list[Span]  # in order
    typed: set[int]  # positions within control-token text that is not the template's
    unprinted: list[Field]  # left out, wholly or in part
    lost: list[Field]  # those of them that a reply needs

    def is_scanned(self, start: int, end: int) -> bool:
        return any(span.start < end and start < span.end for span in self.spans)


class Renderer:
    def __init__(self, tokenizer: Any, tokens: Tokens, today: date | None) -> None:
        self._tokenizer = tokenizer
        self._today = today
        self.bos = (tokenizer.bos_token or "") if tokens.adds_bos else ""
        plain = {"chat_template": _PLAIN_TEXT, "opening": self.bos}
        self._options = {} if tokenizer.chat_template else plain
        self.names = frozenset(_WORD.findall(tokens.template))
        controls, specials = set(tokens.controls.values()), set(tokens.specials.values())
        self._control, self._special = any_of(controls), any_of(specials)
        self._control_of_replies = any_of(controls - (set(REPLY_MARKUP) - specials))
        self._boundary = re.compile(f"({self._control.pattern}|\n)")
        self._skeletons = lru_cache(maxsize=64)(self._skeleton_of)
        self.default_system = ""  # cut from every rendering
        # Some templates read only lists of parts, and silently leave out a content that is text.
        self._in_parts = False
        with suppress(Rejected):
            self._in_parts = _MARK not in self.text([{"role": "user", "content": _MARK}], {})

    def text(self, messages: Sequence[Tree], options: Mapping[str, Any]) -> str:
        text = self.as_written(messages, options, self._today)
        return text if messages[0]["role"] == "system" else text.replace(self.default_system, "", 1)

    def as_written(
        self, messages: Sequence[Tree], options: Mapping[str, Any], today: date | None
    ) -> str:
        own: dict[str, Any] = {}
        if "add_generation_prompt" not in options:
            own["add_generation_prompt"] = not options.get("continue_final_message")
        if today is not None:
            own |= self._dated(options, today)
        if self._in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, **self._options | dict(options) | own
            )
        except (TemplateError, ValueError, TypeError, LookupError, AttributeError) as error:
            # Only a template's own complaint is sure to hold no prompt text.
            cause = error if type(error) is TemplateError else type(error).__name__
            raise Rejected(f"The model's chat template rejects this chat: {cause}") from None
        return str(text)

    def render(self, messages: Sequence[Tree], options: Tree) -> Rendered:
        marked = self.text(*filled([list(messages), options], self._marked))
        *before_marks, _ = pieces = marked.split(_MARK)
        text, typed = "".join(pieces), set(accumulate(map(len, before_marks)))
        fields = list(fields_of([messages, options]))
        untrusted = [field for field in fields if not field.trusted]
        literals, printed = self.skeleton(messages, options, untrusted)
        spans, unlocated = self._aligned(text, literals, printed, len(untrusted) < len(fields))
        # A template that edits a content could be led to assemble a special token from it.
        if unlocated and any(literals) and self._specials([marked]) > self._specials(literals):
            raise Rejected("The model's chat template makes special tokens of a message's text.")

        if len(untrusted) < len(fields):
            literals, printed = self.skeleton(messages, options, fields)
        doubtful = {*unlocated, *_not_found(text, printed)} if any(literals) else set(fields)
        missing = self._missing(fields, set(printed), doubtful, text)
        thinking = [s.field for s in spans if s.field and s.skipped > _indent(s.field)]
        lost = [field for field in missing if not field.optional]
        spans = [span for span in spans if span.end > span.start]
        return Rendered(messages, text, spans, typed, missing + thinking, lost)

    def skeleton(
        self, messages: Sequence[Tree], options: Tree, masked: Sequence[Field]
    ) -> tuple[Sequence[str], list[Field]]:
        """The `masked` fields in the order of printing, and the text before and after each."""
        numbers = {field: number for number, field in enumerate(masked)}

        def fill(field: Field) -> Any:
            return f"Zq{numbers[field]:06d}Z" if field in numbers else field.value

        # A template may check a setting such as `reasoning_effort`, so it gets no placeholder.
        kept = {n: v for n, v in options.items() if not (isinstance(v, Field) and v in numbers)}
        for _ in range(2):
            shape = json.dumps(filled([list(messages), kept], fill))
            literals, order = self._skeletons(shape, self._today or date.today())
            if order is not None and max(order, default=-1) < len(masked):
                return literals, [masked[number] for number in order]
            # It may have failed to look a result's call up by its id.
            ids = {f.value: numbers[f] for f in masked if f.key == "tool_calls" and f.optional}
            numbers |= {
                f: ids[f.value] for f in masked if f.key == "tool_call_id" and f.value in ids
            }
        return [""] * (len(masked) + 1), list(masked)  # nothing is proven, so all is scanned

    def whole_lines(self, text: str, cut: Literal["start", "end"]) -> str:
        """`text` without its first or its last line. A control token also ends a line."""
        pieces = self._boundary.split(text)
        return "".join(pieces[1:] if cut == "start" else pieces[:-1])

    def _dated(self, options: Mapping[str, Any], today: date) -> dict[str, str]:
        """transformers lets no function into a template, so the date is written into its source."""
        if "strftime_now" not in self.names:
            return {}
        source = self._tokenizer.get_chat_template(
            options.get("chat_template"), options.get("tools")
        )
        return {"chat_template": _NOW.sub(lambda call: repr(today.strftime(call[2])), source)}

    def _skeleton_of(self, shape: str, day: date) -> tuple[Sequence[str], Sequence[int] | None]:
        try:
            pieces = _PLACEHOLDER.split(self.text(*json.loads(shape)))
        except Rejected:
            return (), None
        return pieces[::2], list(map(int, pieces[1::2]))

    def _marked(self, field: Field) -> Any:
        if not isinstance(field.value, str):
            return field.value
        typed = self._control_of_replies if field.spoken else self._control
        typed = self._special if field.trusted else typed
        return typed.sub(lambda match: match[0][0] + _MARK + match[0][1:], field.value)

    def _aligned(
        self, text: str, literals: Sequence[str], printed: Sequence[Field], any_trusted: bool
    ) -> tuple[list[Span], list[Field]]:
        """The spans to scan, and the contents that were not found as they were given."""
        spans: list[Span] = []
        unlocated: list[Field] = []
        cursor, expected = 0, list[str]()  # the template's text since the cursor
        inside: Field | None = None  # a field that began at the cursor, and whose end is not known
        for literal, field in zip(literals, printed, strict=False):
            same_owner = inside and (inside.turn, inside.key) == (field.turn, field.key)
            if same_owner and field.start is None and not any_trusted:
                continue  # JSON is scanned whole, with its punctuation
            expected.append(literal)
            span = None if field.start is None else _located(text, cursor, literal, field)
            if span is None:
                unlocated += [field] * (field.start is not None)
                if (at := _after(text, cursor, literal)) is None:
                    inside = inside or field
                    continue
                span = Span(at, at, field.turn)
            spans += self._unexplained(text, cursor, span.start, expected, (inside or field).turn)
            spans += [span] * bool(span.field)
            cursor, expected, inside = span.end, [], None if span.field else field
        turn = inside.turn if inside else printed[-1].turn if printed else OPTIONS
        spans += self._unexplained(text, cursor, len(text), [*expected, literals[-1]], turn)
        return spans, unlocated

    def _unexplained(
        self, text: str, start: int, end: int, expected: Sequence[str], turn: int
    ) -> list[Span]:
        """The lines between `start` and `end` that are not the template's `expected` text."""
        if text.endswith(expected[-1], start, end):
            end, expected = end - len(expected[-1]), expected[:-1]
        if start == end:
            return []
        known = {piece for literal in expected for piece in self._boundary.split(literal)}
        spans: list[Span] = []
        for piece in self._boundary.split(text[start:end]):
            if piece.strip() and piece not in known:
                joins = spans and not text[spans[-1].end : start].strip()
                spans.append(Span(spans.pop().start if joins else start, start + len(piece), turn))
            start += len(piece)
        return spans

    def _missing(
        self, fields: Sequence[Field], printed: set[Field], doubtful: set[Field], text: str
    ) -> list[Field]:
        """A `doubtful` field was printed, but perhaps not whole."""
        suspects = [field for field in fields if field in doubtful or field not in printed]
        if not suspects:
            return []
        texts = {field.text for field in printed - doubtful}
        words = cache(lambda: {*_WORD.findall(text.casefold()), *self.names})  # "no_think", say

        def is_missing(field: Field) -> bool:
            if field in printed or (field.turn == OPTIONS and field.start is None):
                if len(suspects) <= _FEW and field.text in text:
                    return False
                return not words() >= set(_WORD.findall(field.text.casefold()))
            return not (field.key in ("name", "refusal", "tool_call_id") and field.text in texts)

        return list(filter(is_missing, suspects))

    def _specials(self, texts: Sequence[str]) -> int:
        return sum(len(self._special.findall(text)) for text in texts)


def _not_found(text: str, printed: Sequence[Field]) -> Sequence[Field]:
    """A content can steer a template, which may then leave out what the skeleton has."""
    others, cursor = [field for field in printed if field.start is None], 0
    for index, field in enumerate(others):
        for piece in _ESCAPED.split(field.text):  # the same whether or not it is printed as JSON
            if (cursor := text.find(piece.strip(), cursor)) < 0:
                return others[index:]
    return ()


def _after(text: str, cursor: int, literal: str) -> int | None:
    """Where `literal` ends: right at the cursor, or else where its last characters next are."""
    if text.startswith(literal, cursor):
        return cursor + len(literal)
    anchor = literal[-_ANCHOR:]
    at = text.find(anchor, cursor) if anchor.strip() else -1
    return None if at < 0 else at + len(anchor)


def _located(text: str, cursor: int, literal: str, field: Field) -> Span | None:
    if text.startswith(literal, cursor):
        at = cursor + len(literal)
        for form, skipped, escaped in _forms(field):
            if text.startswith(form, at):
                return Span(at, at + len(form), field.turn, field, skipped, escaped)
    anchor = literal[-_ANCHOR:]
    for form, skipped, escaped in _forms(field):
        if (at := text.find(anchor + form, cursor)) >= 0:
            at += len(anchor)
            return Span(at, at + len(form), field.turn, field, skipped, escaped)
    return None


def _forms(field: Field) -> Iterator[tuple[str, int, bool]]:
    """How templates print a content: whole, trimmed, as JSON, or without its thinking."""
    text = field.text
    yield text, 0, False
    yield text.strip(), _indent(field), False
    yield json.dumps(text, ensure_ascii=False)[1:-1], 0, True
    if field.spoken and "</think>" in text:
        answer = text.rpartition("</think>")[2]
        for form in (answer, answer.lstrip()):
            yield form.rstrip(), len(text) - len(form), False


def _indent(field: Field) -> int:
    return len(field.text) - len(field.text.lstrip())
