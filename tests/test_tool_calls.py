"""Tool calls, as real chat templates write them."""

import json

import pytest
from real_templates import EVERY, tokenizer_of
from scripted import TOOLS
from tiny import user

from guardgen.prompts.replies import Detokenizer, joined
from guardgen.prompts.template import ChatFormat
from guardgen.server.calls import CallReader, call_form
from guardgen.server.grammar import Grammars
from guardgen.server.schemas import ChatRequest

CALL = '{"name": "get_order", "arguments": {"id": "A1"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
WRITTEN = {
    "HuggingFaceTB/SmolLM3-3B": f"<think>\nHmm.\n</think>\n{TAGGED}",
    "qwen2_5": TAGGED,
    "qwen3": f"<think>\nHmm.\n</think>\n\n{TAGGED}",
    "qwen3_5_think": "Hmm.\n</think>\n\n<tool_call>\n<function=get_order>\n<parameter=id>\nA1\n"
    "</parameter>\n</function>\n</tool_call>",
    "mistral_nemo": f"[TOOL_CALLS][{CALL}]",
    "mistral_small_3_2": '[TOOL_CALLS]get_order[ARGS]{"id": "A1"}',
    "granite3_3": f"<|tool_call|>[{CALL}]",
    "llama3_1": CALL.replace("arguments", "parameters"),
    "gemma4": '<|tool_call>call:get_order{id:<|"|>A1<|"|>}<tool_call|>',
    "gptoss": "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>commentary "
    'to=functions.get_order <|constrain|>json<|message|>{"id": "A1"}',
}


@pytest.mark.parametrize("name", [name for name in WRITTEN if name in EVERY])
def test_a_call_is_parsed_and_its_grammar_allows_it(name):
    chat_format = ChatFormat(tokenizer_of(name))
    tokens, prompt = chat_format.tokens, chat_format.from_messages([user("Hi")])
    form, ids = call_form(tokens.template), tokens.ids(WRITTEN[name])
    detokenizer, reader = Detokenizer(tokens, prompt, markup=form.markup), CallReader(form, TOOLS)
    pieces = [*map(detokenizer.step, ids), detokenizer.finish()]
    said = "".join(reader.feed(piece.text) for piece in pieces)
    rest, (call,) = reader.finish(complete=True)
    assert (said + rest, call.name, json.loads(call.arguments)) == ("", "get_order", {"id": "A1"})
    assert joined(pieces).reasoning.strip() == "Hmm." * ("Hmm." in WRITTEN[name])
    if form.writing:
        body = ChatRequest(messages=[user("Hi")], tools=TOOLS, tool_choice="required")
        grammars = Grammars(tokens, [chat_format.end_token], form.writing)
        matcher = grammars.constraint(body, prompt)._matcher
        assert matcher.validate_tokens([*ids, chat_format.end_token]) == len(ids) + 1
        wrong = tokens.ids(WRITTEN[name].replace("get_order", "get_lost"))
        assert matcher.validate_tokens(wrong) < len(wrong)


@pytest.mark.parametrize(
    "name", ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_models_that_cannot_call_tools(name):
    assert call_form(ChatFormat(tokenizer_of(name)).tokens.template) is None
