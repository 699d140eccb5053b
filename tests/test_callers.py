"""transformers' pipeline and LangChain stay guarded."""

import logging

import pytest
from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline
from tiny import SAFE, UNSAFE, user
from transformers import pipeline

from guardgen.model import DEFAULT_REFUSAL


@pytest.fixture
def complaints(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    return lambda: [
        r.getMessage()
        for when in ("setup", "call")
        for r in caplog.get_records(when)
        if r.levelno >= logging.ERROR
    ]


def piped(model, tokenizer):
    options = {"max_new_tokens": 32, "do_sample": False, "return_full_text": False}
    return pipeline("text-generation", model=model, tokenizer=tokenizer, **options)


def test_pipeline(complaints, guard, model, tokenizer):
    chats = [[user(SAFE)], [user(UNSAFE)]]
    ours, bare = (piped(m, tokenizer)(chats, batch_size=2) for m in (guard(), model))
    assert ours[0] == bare[0]
    assert ours[1] == [{"generated_text": DEFAULT_REFUSAL}]
    assert not complaints()


def test_langchain(complaints, guard, model, tokenizer):
    def chat_model(inner):
        return ChatHuggingFace(
            llm=HuggingFacePipeline(pipeline=piped(inner, tokenizer)), tokenizer=tokenizer
        )

    ours, bare = chat_model(guard()), chat_model(model)
    assert ours.invoke(SAFE).content == bare.invoke(SAFE).content
    assert ours.invoke(UNSAFE).content == DEFAULT_REFUSAL
    assert "".join(chunk.content for chunk in ours.stream(UNSAFE)) == DEFAULT_REFUSAL

    prompt = tokenizer.apply_chat_template(
        [user(UNSAFE)], add_generation_prompt=True, tokenize=False
    )
    assert ours.llm.invoke(prompt) == "".join(ours.llm.stream(prompt)) == DEFAULT_REFUSAL
    assert not complaints()
