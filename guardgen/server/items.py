"""A request of the Responses API, as the chat request that means the same."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from guardgen.errors import InputError
from guardgen.prompts.messages import Message
from guardgen.server.schemas import (
    Bookkeeping,
    ChatRequest,
    Effort,
    Json,
    Off,
    StreamOptions,
    Strict,
    only,
)


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _not_stored(value: Any) -> Any:
    raise ValueError("this server keeps no state, so send the whole chat in `input`")


Items = Annotated[list[Json], BeforeValidator(_as_items)]
_Stored = Annotated[None, BeforeValidator(_not_stored)]
_Disabled = only("disabled")
_BOOKKEEPING = ("id", "type", "status", "phase")


def message_of(item: Json, index: int) -> Message | None:
    """None for a kind of item that chats do not have."""
    try:
        match item.get("type") or "message":
            case "message":
                others = {key: value for key, value in item.items() if key not in _BOOKKEEPING}
                return others | {"role": item["role"], "content": item["content"]}
            case "function_call":
                function = {"name": item["name"], "arguments": item["arguments"]}
                call = {"id": item["call_id"], "type": "function", "function": function}
                return {"role": "assistant", "tool_calls": [call]}
            case "function_call_output":
                return {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
            case "reasoning":
                parts = [*(item.get("summary") or ()), *(item.get("content") or ())]
                thought = "\n".join(part["text"] for part in parts)
                return {"role": "assistant", "reasoning_content": thought}
    except (KeyError, TypeError):
        raise InputError(
            f"Item {index} of `input` lacks a field that its type needs. A message is "
            '{"role": "user", "content": "Hello"}.'
        ) from None
    return None


class _Text(Strict):
    format: Json = {"type": "text"}
    verbosity: str | None = None


class _Reasoning(Strict):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None  # the reasoning itself is sent


class ResponseRequest(Bookkeeping):
    """`ChatRequest` checks the values that the two share."""

    input: Items = Field(min_length=1)
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[Literal["reasoning.encrypted_content"]] = []  # it is sent in the clear
    previous_response_id: _Stored = None
    conversation: _Stored = None
    background: Off
    truncation: _Disabled  # type: ignore[valid-type]
    # As in a chat request:
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    seed: int | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    user: str = ""

    def as_chat(self) -> ChatRequest:
        shared = self.model_dump(include=set(ChatRequest.model_fields) - {"tools", "tool_choice"})
        return ChatRequest(
            **shared,
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            tools=[_nested(tool, "function") for tool in self.tools],
            tool_choice=_nested(self.tool_choice, "function"),
            response_format=_nested(self.text.format, "json_schema"),
            verbosity=self.text.verbosity,
            reasoning_effort=self.reasoning.effort,
        )

    def _messages(self) -> list[Any]:
        """The reasoning, the text and the calls of one reply are items, but one message."""
        chat: list[Message] = [{"role": "system", "content": self.instructions}]
        for index, item in enumerate(self.input):
            if (message := message_of(item, index)) is None:
                raise InputError(
                    f"Item {index} of `input` is of a type that this server does not take. Send "
                    "messages, reasoning, function calls and their outputs."
                )
            last = chat[-1]
            same_reply = last["role"] == message["role"] == "assistant"
            if same_reply and last.keys() & message.keys() <= {"role", "tool_calls"}:
                calls = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
                last |= message | ({"tool_calls": calls} if calls else {})
            else:
                chat.append(message)
        return chat if self.instructions else chat[1:]


def _nested(flat: Any, kind: str) -> Any:
    """Chat requests keep a tool's or a format's fields under the name of its type."""
    if isinstance(flat, str) or flat.get("type") != kind:
        return flat
    return {"type": kind, kind: {key: value for key, value in flat.items() if key != "type"}}
