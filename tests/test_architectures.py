import pytest
from architectures import check, tiny_model
from tiny import make_model
from transformers import T5Config, T5ForConditionalGeneration

from guardgen import GuardedModel, UnsupportedError

FAMILIES = [
    "llama", "qwen2", "qwen3", "gemma3", "gemma3n_text", "mistral", "phi3", "gpt2", "bloom",
    "mixtral", "mamba", "jamba",
]  # fmt: skip


@pytest.mark.parametrize("family", FAMILIES)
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
