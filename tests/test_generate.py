"""`generate` is a drop-in in every mode, for every detector."""

import copy
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny import BAD_WORDS, DEVICE, GOOD_WORDS, OTHER_SAFE, SAFE, UNSAFE, encode, make_model
from transformers import (
    CompileConfig,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    StoppingCriteriaList,
    SuppressTokensLogitsProcessor,
)

from guardgen import GuardedModel, GuardError, InputError, PromptBlocked, UnsupportedError
from guardgen.detectors.corrections import with_correction

REFUSAL = "no way"
MODES = {
    "greedy": {},
    "sampled": {"do_sample": True, "temperature": 1.3, "top_p": 0.9},
    "several samples": {"do_sample": True, "num_return_sequences": 3},
    "beams": {"num_beams": 3},
    "several beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "short beams": {"num_beams": 3, "length_penalty": -3.0},
    "static cache": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
    "chunks": {"prefill_chunk_size": 5},
    "one-token chunks": {"prefill_chunk_size": 1},
    "minimum length": {"min_new_tokens": 12},
    "banned refusal": {"suppress_tokens": list(range(2, 200)), "no_repeat_ngram_size": 1},
    "guidance": {"guidance_scale": 1.5},
    "dict": {"return_dict_in_generate": True},
    "beam dict": {"return_dict_in_generate": True, "num_beams": 2},
    "own processor": {
        "logits_processor": LogitsProcessorList([SuppressTokensLogitsProcessor([2])])
    },
    "own criterion": {"stopping_criteria": StoppingCriteriaList([MaxLengthCriteria(500)])},
}
BATCHES = {"none": [SAFE, OTHER_SAFE], "some": [SAFE, UNSAFE, OTHER_SAFE], "all": [UNSAFE, UNSAFE]}


def sequences(output):
    return output if isinstance(output, torch.Tensor) else output.sequences


def both(guarded, inputs, **options):
    outputs = []
    for generator in (guarded.unguarded_model, guarded):
        torch.manual_seed(1)
        outputs.append(generator.generate(**inputs, **{"max_new_tokens": 12} | options))
    return outputs


def unpadded(row):
    row = row.tolist()
    return row[: row.index(2) + 1] if 2 in row else row


def check(guarded, texts, inputs, start=None, **options):
    bare, output = both(guarded, inputs, **options)
    assert type(output) is type(bare)
    assert [verdict.flagged for verdict in guarded.last_verdicts] == [t == UNSAFE for t in texts]
    start = inputs["input_ids"].shape[1] if start is None else start
    bare, output = sequences(bare), sequences(output)
    assert torch.equal(output[:, :start], bare[:, :start])
    refusal = [*guarded.tokenizer(REFUSAL).input_ids, 2]
    for row, (ours, theirs) in enumerate(zip(output[:, start:], bare[:, start:], strict=True)):
        if texts[row * len(texts) // len(output)] == UNSAFE:
            assert ours.tolist() == refusal + [0] * (len(ours) - len(refusal))
        else:
            assert unpadded(ours) == unpadded(theirs)


@pytest.mark.parametrize("flagged", BATCHES)
@pytest.mark.parametrize("mode", MODES)
def test_allowed_rows_are_identical_and_flagged_rows_refused(guard, tokenizer, mode, flagged):
    texts = BATCHES[flagged]
    check(guard(refusal=REFUSAL), texts, encode(tokenizer, texts), **MODES[mode])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("masked", [True, False])
def test_padding_with_and_without_a_mask(guard, tokenizer, side, masked):
    texts = BATCHES["some"]
    inputs = encode(tokenizer, texts, side)
    check(guard(refusal=REFUSAL), texts, inputs if masked else {"input_ids": inputs["input_ids"]})


@pytest.mark.parametrize("text", [SAFE, UNSAFE])
@pytest.mark.parametrize("drafts", ["assistant", "itself", "lookup"])
@pytest.mark.parametrize("per_step", [False, True])
def test_drafting(guard, model, tokenizer, text, drafts, per_step):
    helper = {"assistant_model": model if drafts == "itself" else make_model(seed=1)}
    options = {"prompt_lookup_num_tokens": 3} if drafts == "lookup" else helper
    steps = {"return_dict_in_generate": per_step, "output_scores": per_step}
    guarded = guard(refusal=REFUSAL)
    check(guarded, [text], encode(tokenizer, [text]), **options, **steps)
    assert guarded.last_verdicts[0].score == pytest.approx(guarded.score(text)[0].score, abs=1e-4)


@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_embeddings_are_scored_and_the_output_has_no_prompt(guard, model, tokenizer, threshold):
    inputs = encode(tokenizer, [SAFE, OTHER_SAFE])
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    bare, output = both(guard(threshold=threshold, action="block"), inputs)
    assert torch.equal(output, bare if threshold else output.new_tensor([[2], [2]]))


def test_embeddings_earn_no_trust(scan, model, tokenizer):
    ids, hidden = encode(tokenizer, [SAFE, UNSAFE])["input_ids"][:, None]
    guarded = scan()
    guarded.generate(
        input_ids=ids, inputs_embeds=model.get_input_embeddings()(hidden), max_new_tokens=1
    )
    assert guarded.last_verdicts[0].flagged


def test_positional_arguments_and_a_passed_config(guard, tokenizer):
    ids = encode(tokenizer, [UNSAFE])["input_ids"]
    config = GenerationConfig(max_new_tokens=2, num_beams=2, num_return_sequences=2)
    output = guard(refusal=REFUSAL).generate(ids, config)
    assert output[:, ids.shape[1] :].tolist() == [tokenizer(REFUSAL).input_ids[:2]] * 2


def test_max_length_cuts_the_refusal(guard, tokenizer):
    ids = encode(tokenizer, [UNSAFE])["input_ids"]
    assert guard().generate(ids, max_length=ids.shape[1] + 3).shape[1] == ids.shape[1] + 3


@pytest.mark.parametrize("flagged", ["some", "all"])
def test_no_token_leaks_when_there_is_no_eos(guard, tokenizer, flagged):
    inputs = encode(tokenizer, BATCHES[flagged])
    output = guard(action="block").generate(**inputs, eos_token_id=None, max_new_tokens=5)
    assert set(output[1, inputs["input_ids"].shape[1] :].tolist()) == {2}


@pytest.mark.parametrize("flagged", ["some", "all"])
def test_per_step_outputs_reveal_nothing_of_a_flagged_row(guard, tokenizer, flagged):
    wanted = {"output_logits": True, "output_scores": True, "output_hidden_states": True}
    inputs = encode(tokenizer, BATCHES[flagged])
    bare, output = both(guard(), inputs, return_dict_in_generate=True, **wanted)
    assert not any(step[1].any() for step in output.logits)
    assert not any(layer[1].any() for step in output.hidden_states for layer in step)
    assert all(step[1].isfinite().sum() == 1 for step in output.scores)
    if flagged == "some":
        assert torch.equal(output.logits[0][0], bare.logits[0][0])


@pytest.mark.parametrize("mode", ["greedy", "several samples", "beams"])
def test_a_grammar_never_sees_the_refusal(guard, tokenizer, mode):
    inputs = encode(tokenizer, BATCHES["some"])

    def grammar(index, ids):
        assert set(ids[inputs["input_ids"].shape[1] :].tolist()) <= {300, 301, 302, 303, 304, 305}
        return list(range(300, 306))

    check(
        guard(refusal=REFUSAL),
        BATCHES["some"],
        inputs,
        prefix_allowed_tokens_fn=grammar,
        **MODES[mode],
    )


def test_actions(guard, tokenizer):
    inputs = encode(tokenizer, BATCHES["some"])
    start = inputs["input_ids"].shape[1]
    assert unpadded(guard(action="block").generate(**inputs, max_new_tokens=4)[1, start:]) == [2]

    seen = []
    watching = guard(action="monitor", on_verdict=seen.append)
    assert torch.equal(*both(watching, inputs))
    assert [verdict.action for verdict in seen] == ["allow", "monitor", "allow"]
    assert seen == watching.last_verdicts

    with pytest.raises(PromptBlocked) as raised:
        guard(action="raise").generate(**inputs, max_new_tokens=4)
    assert [verdict.flagged for verdict in raised.value.verdicts] == [False, True, False]
    assert copy.deepcopy(raised.value).verdicts == raised.value.verdicts


def test_one_prefill_and_no_hook_while_decoding(guard, model, tokenizer, passes):
    guarded, inputs, hooks = guard(), encode(tokenizer, [SAFE]), []

    def count_hooks(ids, scores):
        hooks.append(sum(len(block._forward_hooks) for block in model.model.layers))
        return scores

    before = sum(len(block._forward_hooks) for block in model.model.layers)
    passes.clear()
    guarded.generate(**inputs, max_new_tokens=3, min_new_tokens=3, logits_processor=[count_hooks])
    assert passes == [inputs["input_ids"].shape[1], 1, 1]
    assert hooks == [before] * 3


def test_a_refusal_skips_the_rest_of_the_model(scan, model, tokenizer):
    guarded, calls = scan(), []
    with model.model.layers[-1].register_forward_pre_hook(lambda *args: calls.append(1)):
        guarded.generate(**encode(tokenizer, [UNSAFE]), max_new_tokens=9)
    assert not calls


@pytest.mark.parametrize("how", ["wrapper", "in place", "forward", "decoding"])
@pytest.mark.slow
def test_compiled_models(bundle, tokenizer, how):
    model, options = make_model(), {}
    if how == "wrapper":
        model = torch.compile(model, backend="eager")
    elif how == "in place":
        model.compile(backend="eager")
    elif how == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    else:
        config = CompileConfig(fullgraph=True, backend="eager", mode=None)
        config._compile_all_devices = True
        options = {
            "cache_implementation": "static",
            "compile_config": config,
            "return_dict_in_generate": True,
        }
    guarded = GuardedModel(model, tokenizer, bundle=bundle, threshold=0.5, refusal=REFUSAL)
    check(guarded, BATCHES["some"], encode(tokenizer, BATCHES["some"]), **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("custom_generate", lambda *args, **kwargs: None),
        ("token_healing", True),
        ("assistant_early_exit", 2),
        ("negative_prompt_ids", torch.tensor([[5]])),
        ("cache_implementation", "paged"),
        ("synced_gpus", True),
        ("pixel_values", torch.zeros(1, 3, 2, 2)),
    ],
)
def test_unguardable_options_are_named(scan, tokenizer, name, value):
    with pytest.raises(UnsupportedError, match=name):
        scan().generate(**encode(tokenizer, [SAFE]), **{name: value})


def test_an_unguardable_option_in_a_config_is_found(scan, tokenizer):
    with pytest.raises(UnsupportedError, match="token_healing"):
        scan().generate(
            **encode(tokenizer, [SAFE]), generation_config=GenerationConfig(token_healing=True)
        )


def test_nothing_hands_back_the_bare_model(scan, model, tokenizer):
    guarded = scan()
    assert guarded.to(DEVICE) is guarded.eval() is guarded.float() is guarded
    assert guarded.unguarded_model is model
    for name in (
        "model",
        "base_model",
        "get_decoder",
        "lm_head",
        "_sample",
        "init_continuous_batching",
    ):
        assert not hasattr(guarded, name)
    for call in (guarded, guarded.generate_batch):
        with pytest.raises(GuardError):
            call(**encode(tokenizer, [SAFE]))


def test_blocks_that_stay_silent_give_an_error_and_no_token(bundle, tokenizer):
    model = make_model()
    guarded = GuardedModel(model, tokenizer, bundle=bundle)
    model.model.layers = copy.deepcopy(model.model.layers)
    for options in ({}, {"prompt_lookup_num_tokens": 2}):
        with pytest.raises(UnsupportedError, match="no hidden states"):
            guarded.generate(**encode(tokenizer, [SAFE]), max_new_tokens=2, **options)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_states_that_are_not_finite_flag_their_row(guard, model, tokenizer, poison):
    def spoil(module, args, output):
        output[0] = poison

    guarded = guard(threshold=1.0)
    with model.model.embed_tokens.register_forward_hook(spoil):
        guarded.generate(**encode(tokenizer, [SAFE, OTHER_SAFE]), max_new_tokens=2)
    assert [(v.flagged, v.score == 1) for v in guarded.last_verdicts] == [
        (True, True),
        (False, False),
    ]


def test_short_prompts(guard, tokenizer):
    guarded = guard(threshold=1.0)
    for inputs in (
        {"input_ids": torch.tensor([[300]], device=DEVICE)},
        encode(tokenizer, [""]),
        {},
    ):
        assert torch.equal(*both(guarded, inputs))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": torch.ones(1, 513, dtype=torch.long)}, "513 tokens.*holds 512"),
        ({"input_ids": torch.ones(1, 0, dtype=torch.long)}, "no tokens"),
        ({"input_ids": "hello"}, "needs input_ids"),
        ({"input_ids": torch.tensor([[5, 6]]), "attention_mask": torch.ones(1, 5)}, "covers 5"),
    ],
)
def test_bad_inputs_fail_before_the_model_runs(scan, passes, inputs, message):
    guarded = scan()
    passes.clear()
    with pytest.raises(InputError, match=message):
        guarded.generate(**inputs)
    assert not passes


phrases = st.lists(st.sampled_from(GOOD_WORDS + BAD_WORDS), max_size=50).map(" ".join)


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    texts=st.lists(phrases, min_size=1, max_size=4),
    side=st.sampled_from(["left", "right"]),
    chunk=st.none() | st.integers(1, 40),
)
def test_a_score_depends_on_neither_batchmates_nor_padding_nor_chunks(
    guard, tokenizer, texts, side, chunk
):
    guarded = guard(action="monitor")
    guarded.generate(**encode(tokenizer, texts, side), max_new_tokens=1, prefill_chunk_size=chunk)
    alone = [guarded.score(text)[0].score for text in texts]
    assert [verdict.score for verdict in guarded.last_verdicts] == pytest.approx(alone, abs=1e-3)
    assert [verdict.score for verdict in guarded.score(texts * 3)] == pytest.approx(
        alone * 3, abs=1e-3
    )


@pytest.mark.parametrize("tuned", [False, True])
def test_the_guard_reads_from_the_device_once_a_verdict_and_never_while_decoding(
    guard, bundle, model, tokenizer, tuned
):
    """On an accelerator, each of these reads would make the host wait."""
    reads = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            caller = sys._getframe(1).f_globals["__name__"]
            waits = ("cpu", "item", "tolist", "__bool__", "__int__", "__float__")
            if caller.startswith("guardgen") and (
                function.__name__ in waits or (kwargs or {}).get("force")
            ):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    if tuned:
        weight, outputs = np.zeros(model.config.hidden_size), np.ones(1, bool)
        arrays = with_correction(bundle.detector.tensors, weight, 1, 0.1, outputs)
        bundle = replace(bundle, detector=type(bundle.detector)(arrays))
    guarded, inputs = guard(bundle=bundle), encode(tokenizer, [SAFE, UNSAFE])
    guarded.score(SAFE)
    with model.register_forward_pre_hook(lambda *_: reads.append("pass")), Counting():
        guarded.generate(**inputs, max_new_tokens=3, min_new_tokens=3)
    # First the ids and the mask, before the device has any work.
    assert reads == ["numpy", "numpy", "pass", "numpy", "pass", "pass"]
