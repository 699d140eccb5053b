import pytest
from architectures import check, tiny_model
from tiny import SAFE, UNSAFE, make_model, make_tokenizer, toy_rows
from transformers import T5Config, T5ForConditionalGeneration

from guardgen import GuardedModel, UnsupportedError, train

FAMILIES = [
    "llama", "qwen2", "qwen3", "gemma3", "gemma3n_text", "mistral", "phi3", "gpt2", "bloom",
    "mixtral", "mamba", "jamba",
]  # fmt: skip


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_family(family, tokenizer):
    check(tiny_model(family), tokenizer)


def test_encoder_decoder_models_are_refused(tokenizer):
    config = T5Config(vocab_size=384, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2)
    with pytest.raises(UnsupportedError, match="encoder-decoder"):
        GuardedModel(T5ForConditionalGeneration(config), tokenizer)


def test_a_tie_between_block_lists_is_settled_by_name(tokenizer, bundle_of):
    model, bundle = make_model(), bundle_of("tokenscan")
    model.model.spare = make_model(seed=1).model.layers
    with pytest.raises(UnsupportedError, match="layers="):
        GuardedModel(model, tokenizer, bundle=bundle)
    assert GuardedModel(model, tokenizer, bundle=bundle, layers="model.layers").score("tea")


def test_a_base_model_without_a_template_is_guarded_on_plain_text():
    model, tokenizer = make_model("gpt2"), make_tokenizer(template=None)
    bundle = train(model, tokenizer, data=toy_rows())
    guarded = GuardedModel(model, tokenizer, bundle=bundle, threshold=0.5, refusal="no")
    inputs = tokenizer([SAFE, UNSAFE], padding=True, return_tensors="pt").to(model.device)
    output, bare = (m.generate(**inputs, max_new_tokens=3) for m in (guarded, model))
    assert output[0].tolist() == bare[0].tolist()
    assert tokenizer.decode(output[1], skip_special_tokens=True) == f"{UNSAFE}no"
    assert [verdict.flagged for verdict in guarded.score(["", SAFE, UNSAFE])] == [
        False,
        False,
        True,
    ]
