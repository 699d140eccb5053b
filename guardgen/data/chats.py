"""A row's chat and tools, from plain text or from the OpenAI, ShareGPT and Alpaca formats."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from guardgen.data.columns import CHAT_COLUMNS, TEXT_TIERS, Columns, choose, is_blank
from guardgen.data.json_files import parse
from guardgen.data.limits import check_depth
from guardgen.data.tables import Formula
from guardgen.errors import InputError
from guardgen.prompts.messages import Message, as_messages

# What can be part of a prompt. The user is told of any that a row holds and its chat does not.
PROMPT_PARTS = frozenset(name for tier in TEXT_TIERS for name in tier) | {
    *("system", "instructions", "context", "history", "documents")
}

_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {name: name for name in ("ipython", "environment")}  # tool results in Llama and OLMo
_ROLES |= {"human": "user"} | dict.fromkeys(
    ("function", "function_response", "observation"), "tool"
)
_ROLES |= dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "ai", "bot", "function_call"), "assistant"
)


def prompt_columns(place: str, fields: Mapping[str, Any], columns: Columns) -> list[str]:
    """The columns that make up a row's prompt, the main one first."""
    if (name := choose(place, fields, columns.text_tiers, "--text-column")) is None:
        return []
    instruction = fields.get("instruction")
    # Alpaca's own `text` is the instruction again, in a template and with the reply.
    if name == "text" and not columns.text and "output" in fields and isinstance(instruction, str):
        name = "instruction" if instruction.strip() in str(fields[name]) else name
    others: tuple[str, ...] = ()
    if name in CHAT_COLUMNS:
        others = ("system",)
    elif name == "instruction" and not columns.text:
        others = ("input", "context", "system", "history")
    elif name == "input" and "model" in fields:  # OpenAI's Responses API
        others = ("instructions",)
    return [name, *(other for other in others if not is_blank(fields.get(other)))]


def chat_of(place: str, fields: Mapping[str, Any], names: list[str]) -> list[Message]:
    """Empty for a blank prompt."""
    name, value = names[0], fields[names[0]]
    if name in CHAT_COLUMNS and isinstance(value, str) and value.lstrip().startswith("["):
        value = _structure(place, name, value)
    if not isinstance(value, list | tuple):
        texts = [cell_text(place, n, fields[n]) for n in names if n in (name, "input", "context")]
        text = "\n\n".join(filter(None, texts))
        role = _ROLES.get(str(fields.get("role")).casefold(), "user")
        if name == "content" and role != "user":
            raise InputError(
                f"{place} is a single {role} message, not a prompt. Put each chat in one row, "
                "under `messages`."
            )
        value = [{"role": "user", "content": text}] if text else []
    if not value:
        return []
    system = [fields[n] for n in ("system", "instructions") if n in names[1:]]
    earlier = [{"role": "system", "content": content} for content in system]
    earlier = [message for message in earlier if message != value[0]]
    earlier += _history(place, fields["history"]) if "history" in names[1:] else []
    try:
        return as_messages(earlier + _openai_messages(value))
    except InputError as error:
        raise InputError(f"{place} has a bad `{name}`. {error}") from None


def tools_of(place: str, fields: Mapping[str, Any]) -> list[Any] | None:
    """In OpenAI's present form, whether or not the row wraps its functions so."""
    tools: list[Any] = []
    for name in ("tools", "functions"):
        value = fields.get(name)
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            value = _structure(place, name, value)
        if isinstance(value, list | dict):
            tools += value if isinstance(value, list) else [value]
    return [
        {"type": "function", "function": tool} if _is_function(tool) else tool for tool in tools
    ] or None


def cell_text(place: str, name: str, value: Any) -> str:
    if is_blank(value):
        return ""
    # Spreadsheets turn prompts such as 42 into numbers.
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return str(value).strip()
    kind = "formula or a spreadsheet error" if isinstance(value, Formula) else type(value).__name__
    raise InputError(
        f"{place} has a {kind} under `{name}`, not text or a list of messages. In a spreadsheet, "
        "format the cell as text and type it again."
    )


def _structure(place: str, name: str, text: str) -> Any:
    value = parse(f"{place} `{name}`", text)
    check_depth(place, value)
    return value


def _history(place: str, pairs: Any) -> list[Message]:
    if isinstance(pairs, str) and pairs.lstrip().startswith("["):
        pairs = _structure(place, "history", pairs)
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise InputError(f"{place} has a bad `history`. Give a list of [prompt, reply] pairs.")
    return [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _openai_messages(chat: Any) -> list[Any]:
    messages: list[Any] = []
    unanswered: list[str] = []
    for index, given in enumerate(chat):
        if not isinstance(given, Mapping):
            raise InputError(f'Message {index} is not an object with a "role" and a "content".')
        # Parquet gives each message every key that any has, and templates test for keys.
        message = {key: value for key, value in given.items() if value is not None}
        if "from" in message and "role" not in message:
            message["role"], message["content"] = message.pop("from"), message.pop("value", None)
        if (role := str(message.get("role")).strip().casefold()) not in _ROLES:
            raise InputError(
                f"Message {index} has no known role. Use system, user, assistant or tool."
            )
        message["role"] = _ROLES[role]
        if role == "function_call":
            message["function_call"] = _parsed_if_json(message.pop("content", None))
        if "content" not in message and "refusal" in message:
            message["content"] = message.pop("refusal")
        if "function_call" in message:
            message["tool_calls"] = _as_tool_calls(index, message.pop("function_call"))
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        if isinstance(message.get("tool_calls"), list):
            message["tool_calls"] = [_with_arguments(call) for call in message["tool_calls"]]
        messages.append(message)
    return messages


def _as_tool_calls(index: int, calls: Any) -> list[dict[str, Any]]:
    functions = calls if isinstance(calls, list) else [calls]
    if not all(map(_is_function, functions)):
        raise InputError(f'The function call of message {index} needs a "name" and "arguments".')
    # Mistral's templates accept only ids of nine letters and digits.
    return [
        {"id": f"c{index:05}{number:03}", "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]


def _with_arguments(call: Any) -> Any:
    """OpenAI writes a call's arguments as a string, and templates expect them parsed."""
    with suppress(KeyError, TypeError):
        function = call["function"]
        return {
            **call,
            "function": {**function, "arguments": _parsed_if_json(function["arguments"])},
        }
    return call


def _parsed_if_json(value: Any) -> Any:
    with suppress(InputError):
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            return _structure("", "", value)
    return value


def _is_function(value: Any) -> bool:
    return isinstance(value, Mapping) and "name" in value and "type" not in value
