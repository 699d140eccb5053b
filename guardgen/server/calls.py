"""Tool calls: how each family of models writes them, and reading them from a reply."""

import json
import secrets
import string
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from guardgen.prompts.messages import Message
from guardgen.server.schemas import Json

_ID_LENGTH = 9  # letters and digits, as Mistral's templates demand


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    id: str = field(
        default_factory=lambda: "".join(
            secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH)
        )
    )


@dataclass(frozen=True)
class Writing:
    """Calls as a model writes them, for a grammar. `call` holds NAME, and then ARGUMENTS."""

    opening: str
    call: str
    between: str
    closing: str
    in_json: bool = True


@dataclass(frozen=True)
class CallForm:
    sign: str  # by which a chat template is known to teach it
    parsing: Json  # a field of transformers' response templates
    writing: Writing | None = None

    @property
    def markup(self) -> str:
        return json.dumps(self.parsing, ensure_ascii=False).replace("\\", "")


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_WHOLE = {"type": "function", "function": "{content}"}
_JSON = {"content": "json", "transform": _NAMED}
_TAGGED = Writing("<tool_call>", f"\n{_OBJECT}\n", "</tool_call>\n<tool_call>", "</tool_call>")


def _in_a_list(mark: str) -> CallForm:
    each = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
    parsing = {"open": mark, "content": "json", "transform": each, "transform_each": True}
    return CallForm(mark, parsing, Writing(f"{mark}[", _OBJECT, ", ", "]"))


_FORMS = (
    CallForm(  # Qwen3.5, Qwen3-Coder
        "<function=",
        {
            "open_pattern": rf"\s*<tool_call>\s*<function={_NAME}>",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
            },
            "transform": _NAMED,
        },
        replace(_TAGGED, call="\n<function=NAME>ARGUMENTS", in_json=False),
    ),
    CallForm(  # SmolLM3, Qwen2.5, Qwen3, Hermes
        "<tool_call>",
        {
            "open_pattern": r"\s*<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "transform": _WHOLE,
        },
        _TAGGED,
    ),
    CallForm(  # Mistral Small 3.2
        "[ARGS]",
        {
            "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            **_JSON,
        },
        Writing("[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS", "[TOOL_CALLS]", ""),
    ),
    _in_a_list("[TOOL_CALLS]"),  # earlier Mistrals
    _in_a_list("<|tool_call|>"),  # Granite 3
    CallForm(  # Llama 3, which makes one call at a time
        '"parameters": dictionary',
        {
            "open_pattern": r'\{(?:"type":\s*"function",\s*)?'
            rf'"name":\s*"{_NAME}",\s*"parameters":',
            "close_pattern": r"\}\s*\Z",
            **_JSON,
        },
        Writing('{"name":', ' "NAME", "parameters": ARGUMENTS}', "", ""),
    ),
    CallForm(  # Gemma 4
        "<|tool_call>",
        {
            "open_pattern": rf"<\|tool_call>call:{_NAME}",
            "close": "<tool_call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            **_JSON,
        },
    ),
    CallForm(  # gpt-oss
        "<|call|>",
        {
            "open_pattern": r"(?:<\|start\|>assistant)?(?:<\|channel\|>commentary)? to=functions\."
            rf"{_NAME}(?:<\|channel\|>)?[\w ]*<\|message\|>",
            **_JSON,
        },
    ),
)


def call_form(
    chat_template: str, response_template: Mapping[str, Any] | None = None
) -> CallForm | None:
    """None for a model that cannot call tools."""
    if "tools" not in chat_template:
        return None
    own = (response_template or {}).get("fields", {}).get("tool_calls")
    known = (form for form in _FORMS if form.sign in chat_template)
    return next(known, CallForm("", own) if own else None)


def with_calls_written(message: Message, writing: Writing) -> Message:
    """For a template that prints no `tool_calls`: a model imitates the calls that it is shown."""
    start, end = writing.call.split("ARGUMENTS")
    try:
        functions = [call["function"] for call in message["tool_calls"]]
        calls = writing.between.join(
            start.replace("NAME", f["name"]) + json.dumps(f["arguments"], ensure_ascii=False) + end
            for f in functions
        )
    except (KeyError, TypeError, RecursionError):
        return message
    if not calls or not writing.in_json or message["role"] != "assistant":
        return message
    said = [message["content"]] * bool(message["content"])
    content = "\n".join([*said, writing.opening + calls + writing.closing])
    return {key: value for key, value in message.items() if key != "tool_calls"} | {
        "content": content
    }


class CallReader:
    """Takes the calls out of an answer.

    They are given only at its end, so that no client acts on a reply that is then cut.
    """

    def __init__(self, form: CallForm, tools: Sequence[Json], parallel: bool = True) -> None:
        self._most = None if parallel else 1
        fields = {"content": {}, "calls": form.parsing | {"repeats": True}}
        template = {"start_anchor": "\0", "fields": fields}
        self._parser = ResponseParser(template, prefix="", tools=list(tools))
        self._unsent = ""  # as it was written
        self._after = ""  # text after the first call
        self._values: list[Any] = []
        self._calling = self._malformed = False

    def feed(self, text: str) -> str:
        self._unsent += text
        try:
            return "" if self._malformed else self._take(self._parser.feed(text))
        except (ValueError, KeyError, TypeError, RecursionError):
            self._malformed = True
            return ""

    def finish(self, complete: bool) -> tuple[str, list[ToolCall]]:
        """What is malformed or unfinished is given back as text."""
        unsent = self._unsent
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            if complete and not self._malformed:
                text = self._take(self._parser.finalize()[1])
                functions = [value["function"] for value in self._values[: self._most]]
                calls = [_call(f["name"], f.get("arguments", {})) for f in functions]
                return (text + self._after.strip(), calls) if calls else (unsent, [])
        return unsent, []

    def _take(self, events: Iterable[Json]) -> str:
        text = ""
        for event in events:
            if event["field"] == "calls":
                self._calling = True
                value = event.get("value", [])
                self._values += value if isinstance(value, list) else [value]
            elif self._calling:
                self._after += event.get("text", "")
            else:
                text += event.get("text", "")
        self._unsent = self._unsent[len(text) :]
        return text


def _call(name: Any, arguments: Any) -> ToolCall:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False))
