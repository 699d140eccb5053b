"""Constrained decoding with llguidance: JSON answers, and calls that follow their tool's schema."""

import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch.nn.functional import pad

from guardgen.errors import InputError
from guardgen.prompts.prompt import Prompt
from guardgen.prompts.replies import answer_opening, thinking_ahead
from guardgen.prompts.tokens import Tokens, any_of
from guardgen.server.calls import Writing
from guardgen.server.errors import ApiError
from guardgen.server.schemas import ChatRequest, Function, Json, Tool

# Given free whitespace, a small model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_LIMITS = LLParserLimits(verbose_errors=False)


class Constraint:
    """A logits processor for one reply."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def append(self, token: int) -> None:
        self._matcher.consume_token(token)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            raise InputError("The schema is too complex to follow any further. Simplify it.")
        allowed = pad(allowed, (0, scores.shape[1] - len(allowed))).to(scores.device)
        return scores.masked_fill(allowed == 0, -torch.inf)


class Grammars:
    def __init__(self, tokens: Tokens, end_ids: Collection[int], writing: Writing | None) -> None:
        self._tokens = tokens
        self._end_ids = sorted(end_ids)
        self._writing = writing

    def constraint(self, body: ChatRequest, prompt: Prompt) -> Constraint | None:
        """None where the model may write what it likes."""
        schema, tools = body.response_format.required(), body.callable_tools
        strict = any(tool.function.strict for tool in tools)
        if tools and self._writing is None and (body.must_call or schema is not None):
            message = (
                "This model's tool calls cannot be constrained. With `tools`, leave `tool_choice` "
                'at "auto", and leave out `response_format`.'
            )
            raise ApiError(400, "unsupported_parameter", message, "tool_choice")
        if schema is None and not body.must_call and not (strict and self._writing):
            return None
        lark = _Lark(self._marks)
        answers = [] if body.must_call else ["TEXT" if schema is None else lark.json(schema)]
        if tools and self._writing:
            answers.append(_calls(lark, self._writing, tools, body, answers == ["TEXT"]))
        lead = lark.literal(answer_opening(self._tokens, prompt))
        if thinking := thinking_ahead(self._tokens, prompt):
            thought = f"{lark.literal(thinking[0])} {lark.until(thinking[1].lstrip())}"
            lead = f"({thought} | {lead})" if lead else f"({thought})?"
            lead = lead if thinking[0] else thought
        grammar = lark.grammar(f"{lead} ({' | '.join(answers)})")
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            cause = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error()).splitlines()[0][:200]
            message = f"A schema cannot be enforced ({cause}). Simplify it."
            raise ApiError(400, "invalid_value", message, "tools" if tools else "response_format")
        return Constraint(matcher)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        size = self._tokens.backend.get_vocab_size()
        ends = [token for token in self._end_ids if token < size]
        return LLTokenizer(self._tokens.backend.to_str(), eos_token=ends)

    @cached_property
    def _marks(self) -> dict[str, int]:
        """The tokens that no text of a grammar matches."""
        added = self._tokens.backend.get_added_tokens_decoder()
        return {t.content: n for n, t in added.items() if self._vocabulary.is_special_token(n)}


class _Lark:
    """Each method gives an expression of the grammar."""

    def __init__(self, marks: dict[str, int]) -> None:
        self._marks = marks
        self._mark = re.compile(f"({any_of(marks).pattern})")
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", r"TEXT: /(.|\n)*/", *self._rules])

    def json(self, schema: Json, *, lenient: bool = False) -> str:
        options = _LAYOUT | {"lenient": lenient}
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def literal(self, text: str) -> str:
        """Models differ from their templates in spacing, so that is left a little free."""
        return " ".join(
            f"<[{self._marks[part]}]>" if part in self._marks else _spaced(part)
            for part in self._mark.split(text)
            if part
        )

    def until(self, text: str) -> str:
        """Any text, and then this."""
        first = next(part for part in self._mark.split(text) if part)
        if first in self._marks:
            return f"TEXT {self.literal(text)}"
        stop = first.rstrip()
        lazy = self._rule(f"TEXT {json.dumps(stop)}", "[lazy]")
        return f"{lazy} {self.literal(text.removeprefix(stop))}"

    def _rule(self, expression: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name


def _calls(
    lark: _Lark, writing: Writing, tools: Sequence[Tool], body: ChatRequest, after_text: bool
) -> str:
    start, end = writing.call.split("ARGUMENTS")

    def call(function: Function) -> str:
        name = lark.literal(start.replace("NAME", function.name))
        if not writing.in_json:
            return name
        schema = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
        return f"{name} {lark.json(schema, lenient=not function.strict)} {lark.literal(end)}"

    one = f"({' | '.join(call(tool.function) for tool in tools)})"
    then = lark.literal if writing.in_json else lark.until
    several = writing.between and body.parallel_tool_calls and isinstance(body.tool_choice, str)
    more = f"({then(writing.between)} {one})*" if several else ""
    opening = lark.until(writing.opening) if after_text else lark.literal(writing.opening)
    return f"{opening} {one} {more} {then(writing.closing)}"


def _spaced(text: str) -> str:
    words = (re.escape(word).replace("/", r"\/") for word in re.split(r"\s+", text))
    return "/" + r"[ \n]{0,2}".join(words) + "/"
