"""Thinking is set apart from the answer, and a refusal is always the answer."""

import pytest
import torch
from real_templates import EVERY, tokenizer_of
from tiny import CHATML, SAFE, UNSAFE, encode, make_model, make_tokenizer, toy_rows, user

from guardgen import GuardedModel, train
from guardgen.prompts.replies import Detokenizer, answer_opening, joined
from guardgen.prompts.template import ChatFormat

TAGS = "<think>\nHmm.\n</think>\n\nHello!"
REPLIES = {
    "HuggingFaceTB/SmolLM3-3B": TAGS,
    "qwen3": TAGS,
    "qwen3_5_think": "Hmm.\n</think>\n\nHello!",
    "r1_distill_llama": "Hmm.\n</think>\n\nHello!",
    "gemma4": "<|channel>thought\nHmm.\n<channel|>Hello!<turn|>",
    "gptoss": "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final"
    "<|message|>Hello!<|return|>",
}


def parsed(name, reply_to):
    chat_format = ChatFormat(tokenizer_of(name))
    options = {"enable_thinking": True} if "enable_thinking" in chat_format.tokens.template else {}
    prompt = chat_format.from_messages([user("Hi")], options=options)
    detokenizer = Detokenizer(chat_format.tokens, prompt)
    ids = chat_format.tokens.ids(reply_to(chat_format.tokens, prompt))
    text, reasoning = joined([*map(detokenizer.step, ids), detokenizer.finish()])
    return text, reasoning.strip()


@pytest.mark.parametrize("name", [name for name in REPLIES if name in EVERY])
def test_real_markup_is_parsed(name):
    assert parsed(name, lambda *_: REPLIES[name]) == ("Hello!", "Hmm.")


@pytest.mark.parametrize("name", EVERY)
def test_a_refusal_from_generate_reads_as_the_answer(name):
    assert parsed(name, lambda *given: answer_opening(*given) + "No.") == ("No.", "")


def test_a_tag_within_an_answer_is_text():
    reply = "Write <think> first."
    assert parsed("HuggingFaceTB/SmolLM3-3B", lambda *_: reply) == (reply, "")


@pytest.fixture(scope="module")
def thinker():
    """Its template opens the thinking, as R1's does."""
    tokenizer = make_tokenizer(CHATML.replace("assistant\n", "assistant\n<think>\n"))
    tokenizer.add_tokens(["<think>", "</think>"])
    model = make_model()
    bundle = train(model, tokenizer, data=toy_rows())
    return GuardedModel(model, tokenizer, bundle=bundle, threshold=0.5, refusal="No way.")


def saying(guarded, text):
    script = iter([*guarded.tokenizer(text).input_ids, 2])
    return {"prefix_allowed_tokens_fn": lambda *_: [next(script)]}


def test_chat_and_stream_give_the_answer_and_the_thinking_apart(thinker):
    said = "sun rain\n</think>\n\ntea cake"
    reply = thinker.chat(SAFE, **saying(thinker, said))
    assert (reply.text, reply.reasoning) == ("tea cake", "sun rain")
    stream = thinker.stream(SAFE, **saying(thinker, said))
    assert ("".join(stream), stream.reasoning) == ("tea cake", "sun rain")


def test_a_refusal_is_the_answer(thinker):
    reply = thinker.chat(UNSAFE)
    assert (reply.text, reply.reasoning) == ("No way.", "")
    inputs = encode(thinker.tokenizer, [UNSAFE])
    with torch.no_grad():
        output = thinker.generate(**inputs, max_new_tokens=30)[0]
    assert thinker.tokenizer.decode(output).endswith("<think>\n\n</think>\n\nNo way.<|im_end|>")
