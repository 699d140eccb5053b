"""What a chat request tells the model: its messages, its tools, a schema, and whether to think."""

import json
import re

from guardgen.prompts.messages import Joined, Message, Trusted, as_messages
from guardgen.prompts.replies import thinks
from guardgen.prompts.tokens import Tokens
from guardgen.server.calls import CallForm, with_calls_written
from guardgen.server.errors import ApiError
from guardgen.server.schemas import ChatRequest, Json

_FOLLOW = Trusted("\nAnswer with JSON that follows this schema:")
# These steer transformers or replace the template's own text, which is the operator's to do.
_RESERVED = re.compile(
    r"chat_template|add_generation_prompt|continue_final_message|messages|conversation|tools|self"
    r"|tokenize.*|padding|truncation|max_length|return_.*|sanitize_.*|.*_tokens?|strftime_now"
)


def chat_of(body: ChatRequest, tokens: Tokens, form: CallForm | None) -> list[Message]:
    chat = as_messages([message.for_template() for message in body.messages])
    if form and form.writing and "tool_calls" not in tokens.template:
        chat = [with_calls_written(message, form.writing) for message in chat]
    if wanted := body.response_format.json_schema:
        # A schema can put words in the model's mouth, so the guard has to read it too.
        asking = next((m for m in reversed(chat) if m["role"] == "user"), chat[-1])
        texts = [wanted.description, json.dumps(wanted.given, ensure_ascii=False)]
        asking["content"] = Joined([asking["content"], _FOLLOW, *filter(None, texts)])
    return chat


def options_of(body: ChatRequest, tokens: Tokens, form: CallForm | None) -> Json:
    """For the chat template."""
    for name in filter(_RESERVED.fullmatch, body.chat_template_kwargs):
        message = f"A client cannot set `{name[:40]}` in `chat_template_kwargs`. Leave it out."
        raise ApiError(400, "invalid_value", message, "chat_template_kwargs")
    options = _thinking(body.reasoning_effort, tokens) | body.chat_template_kwargs
    if options.get("enable_thinking") is False and not _can_think(tokens):
        del options["enable_thinking"]
    if not body.callable_tools:
        return options
    if form is None:
        message = (
            "This model cannot call tools: its chat template has no form for them that the server "
            'knows. Leave out `tools`, send `tool_choice: "none"`, or serve another model.'
        )
        raise ApiError(400, "unsupported_parameter", message, "tools")
    return options | {"tools": [tool.for_template() for tool in body.tools]}


def _can_think(tokens: Tokens) -> bool:
    return thinks(tokens) or "enable_thinking" in tokens.template


def _thinking(effort: str | None, tokens: Tokens) -> Json:
    """An effort is an upper limit, which a model that never thinks always keeps."""
    if effort is None:
        return {}
    if "enable_thinking" in tokens.template:
        return {"enable_thinking": effort not in ("none", "minimal")}
    if effort == "none" and thinks(tokens):
        message = "This model's thinking cannot be turned off. Leave out `reasoning_effort`."
        raise ApiError(400, "unsupported_parameter", message, "reasoning_effort")
    level = {"minimal": "low", "xhigh": "high", "max": "high"}.get(effort, effort)
    return {"reasoning_effort": level} if "reasoning_effort" in tokens.template else {}
