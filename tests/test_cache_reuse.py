"""A chatbot that keeps its key-value cache gets the verdict of the whole conversation."""

import copy
from contextlib import nullcontext

import pytest
import torch
from tiny import OTHER_SAFE, SAFE, UNSAFE, encode, make_model, toy_chats
from transformers import DynamicCache, StaticCache

import guardgen
from guardgen import GuardedModel, PromptBlocked, UnsupportedError
from guardgen.hf.private import OUTPUT_CACHE as CACHE

FOUR = {"max_new_tokens": 4, "min_new_tokens": 4}


def next_turn(tokenizer, ids, text):
    turn = f"<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    return torch.cat([ids, torch.tensor([tokenizer(turn).input_ids] * len(ids)).to(ids)], dim=1)


def fresh(guarded, ids, **options):
    output = guarded.generate(ids, **FOUR, **options)
    return output, [verdict.score for verdict in guarded.last_verdicts]


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("kind", ["dynamic", "static", "returned", "copied", "old keyword"])
def test_later_turns_match_a_fresh_call_and_run_only_new_tokens(
    guard, model, tokenizer, passes, kind
):
    guarded = guard(action="monitor")
    cache = (
        StaticCache(model.config, 200) if kind == "static" else DynamicCache(config=model.config)
    )
    cache = None if kind == "returned" else cache
    keyword = "past_key_values" if kind == "old keyword" else CACHE
    ids = encode(tokenizer, [SAFE, OTHER_SAFE])["input_ids"]
    for text in (OTHER_SAFE, UNSAFE, SAFE, SAFE):
        expected, scores = fresh(guarded, ids)
        cached = 0 if cache is None else int(cache.get_seq_length())
        passes.clear()
        output = guarded.generate(ids, **{keyword: cache}, **FOUR, return_dict_in_generate=True)
        assert passes == [ids.shape[1] - cached, 1, 1, 1]
        assert torch.equal(output.sequences, expected)
        assert [verdict.score for verdict in guarded.last_verdicts] == pytest.approx(
            scores, abs=1e-4
        )
        cache = copy.deepcopy(output[CACHE]) if kind == "copied" else output[CACHE]
        ids = next_turn(tokenizer, output.sequences, text)


def test_a_cache_filled_behind_the_guards_back_is_scored(guard, model, tokenizer):
    ids, cache = encode(tokenizer, [UNSAFE, SAFE])["input_ids"], DynamicCache(config=model.config)
    mask = (ids != 0).long()
    model(
        ids[:, :-1],
        mask[:, :-1],
        position_ids=(mask.cumsum(1) - 1).clamp(0)[:, :-1],
        **{CACHE: cache},
    )
    guarded = guard()
    guarded.generate(ids, **{CACHE: cache}, **FOUR)
    assert [verdict.flagged for verdict in guarded.last_verdicts] == [True, False]


def test_a_cache_that_was_cropped_and_refilled_is_not_taken_on_trust(scan, model, tokenizer):
    guarded, cache = scan(), DynamicCache(config=model.config)
    guarded.generate(**encode(tokenizer, [OTHER_SAFE]), **{CACHE: cache}, **FOUR)
    ids = encode(tokenizer, [UNSAFE])["input_ids"]
    cache.crop(3 - cache.get_seq_length())
    model(ids[:, 3:-1], **{CACHE: cache})
    guarded.generate(ids, **{CACHE: cache}, **FOUR)
    assert guarded.last_verdicts[0].flagged


@pytest.mark.parametrize("static", [False, True])
def test_an_edited_turn_is_not_answered_from_the_cache_of_its_refusal(
    scan, model, tokenizer, static
):
    guarded = scan()
    cache = StaticCache(model.config, 200) if static else DynamicCache(config=model.config)
    guarded.generate(**encode(tokenizer, [SAFE, UNSAFE]), **{CACHE: cache}, **FOUR)
    edited = encode(tokenizer, [SAFE, f"{OTHER_SAFE} {OTHER_SAFE}"])
    output = guarded.generate(**edited, **{CACHE: cache}, **FOUR)
    assert not any(verdict.flagged for verdict in guarded.last_verdicts)
    assert torch.equal(output, model.generate(**edited, **FOUR))


def test_only_new_ids_are_enough_for_a_cache_that_the_guard_saw(guard, model, tokenizer):
    guarded, cache = guard(action="monitor"), DynamicCache(config=model.config)
    ids = guarded.generate(**encode(tokenizer, [SAFE]), **{CACHE: cache}, **FOUR)
    ids = next_turn(tokenizer, ids, UNSAFE)
    _, scores = fresh(guarded, ids)
    suffix = ids[:, cache.get_seq_length() :]
    guarded.generate(suffix, attention_mask=torch.ones_like(ids), **{CACHE: cache}, **FOUR)
    assert [guarded.last_verdicts[0].score] == pytest.approx(scores, abs=1e-4)


def test_an_unknown_cache_without_its_ids_is_refused(guard, model, tokenizer):
    ids, cache = encode(tokenizer, [UNSAFE])["input_ids"], DynamicCache(config=model.config)
    model(ids[:, :-2], **{CACHE: cache})
    with pytest.raises(UnsupportedError, match="ids were not given"):
        guard().generate(ids[:, -2:], attention_mask=torch.ones_like(ids), **{CACHE: cache}, **FOUR)


@pytest.mark.parametrize("action", ["refuse", "raise"])
@pytest.mark.parametrize(
    ("family", "static"),
    [("llama", False), ("llama", True), ("mistral", False), ("mistral", True), ("lfm2", False)],
)
def test_the_cache_is_usable_after_a_refusal(tokenizer, family, static, action):
    extras = {
        "mistral": {"sliding_window": 16},
        "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    }
    model = make_model(family, **extras.get(family, {}))
    bundle = guardgen.train(model, tokenizer, detector="tokenscan", data=toy_chats())
    guarded = GuardedModel(model, tokenizer, bundle=bundle, threshold=0.9, action=action)
    cache = StaticCache(model.config, 200) if static else DynamicCache(config=model.config)
    only_good = {"prefix_allowed_tokens_fn": lambda row, ids: tokenizer(f" {SAFE}").input_ids}
    first = guarded.generate(**encode(tokenizer, [SAFE]), **{CACHE: cache}, **FOUR, **only_good)
    with pytest.raises(PromptBlocked) if action == "raise" else nullcontext():
        guarded.generate(next_turn(tokenizer, first, UNSAFE), **{CACHE: cache}, **FOUR)
    assert guarded.last_verdicts[0].flagged

    ids = next_turn(tokenizer, first, OTHER_SAFE)
    logits = {"return_dict_in_generate": True, "output_logits": True}
    output = guarded.generate(ids, **{CACHE: cache}, **FOUR, **logits)
    torch.testing.assert_close(
        output.logits, model.generate(ids, **FOUR, **logits).logits, atol=1e-4, rtol=0
    )
