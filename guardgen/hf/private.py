"""Every name of transformers or torch that is private, or differs between supported versions.

tests/test_private.py holds each to its contract.
"""

import inspect
from collections.abc import Iterable
from dataclasses import fields
from functools import cache
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.generation.utils import GenerateDecoderOnlyOutput

# Before transformers 5.24, most models call it `past_key_values`, and Mamba `cache_params`.
CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
OUTPUT_CACHE = next(f.name for f in fields(GenerateDecoderOnlyOutput) if f.name in CACHE_KEYWORDS)


def base_model(model: Any) -> Any:
    """The transformers model inside `torch.compile` and PEFT wrappers."""
    model = model._modules.get("_orig_mod", model)  # a module's failed `getattr` is slow
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def children(module: Any) -> Iterable[Any]:
    return filter(lambda child: child is not None, module._modules.values())


def takes(model: Any, argument: str) -> bool:
    return argument in _arguments(type(base_model(model)).forward)


def cache_keyword(model: Any) -> str | None:
    return next((name for name in CACHE_KEYWORDS if takes(model, name)), None)


def supports_dynamic_cache(model: Any) -> bool:
    return bool(cache_keyword(model) and base_model(model)._supports_default_dynamic_cache())


def has_plain_cache(model: Any) -> bool:
    """Whether it keeps every token's keys and values, so that a cache can be cut or padded."""
    if not supports_dynamic_cache(model):
        return False
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)


def is_compiled(*modules: Any) -> bool:
    for own in map(vars, modules):
        if "_orig_mod" in own["_modules"] or own.get("_compiled_call_impl") is not None:
            return True
        if "forward" in own and hasattr(own["forward"], "_torchdynamo_orig_callable"):
            return True
    return False


def mark_static(buffer: torch.Tensor) -> None:
    """CUDA graphs may then write to it in place."""
    torch._dynamo.mark_static_address(buffer)


def generation_config(model: Any, device: Any, **settings: Any) -> GenerationConfig:
    """What `generate` would work with: `settings`, then the model's, then transformers' own."""
    base = base_model(model)
    config: GenerationConfig = base._prepare_generation_config(None, **settings)[0]
    base._prepare_special_tokens(config, True, device)
    return config


def logits_processors(
    model: Any, config: GenerationConfig, prompt: torch.Tensor, own: list[Any]
) -> LogitsProcessorList:
    """Those that `generate` would apply after `prompt`, `[1, tokens]`, with `own` among them."""
    processors: LogitsProcessorList = base_model(model)._get_logits_processor(
        config,
        input_ids_seq_length=prompt.shape[1],
        encoder_input_ids=prompt,
        logits_processor=LogitsProcessorList(own),
        device=prompt.device,
    )
    return processors


def grammar_gets_prompt_index(model: Any) -> bool:
    """Earlier versions give `prefix_allowed_tokens_fn` the index of a sample's row instead."""
    config = generation_config(model, "cpu", do_sample=True, num_beams=1, num_return_sequences=2)
    found = base_model(model)._get_logits_processor(
        config, input_ids_seq_length=1, prefix_allowed_tokens_fn=print, device="cpu"
    )
    return any(getattr(processor, "_num_beams", 1) == 2 for processor in found)


class NamedAsWritten(torch.nn.Module):
    """Prints under its class's qualified name, whatever `__name__` was made to say."""

    def _get_name(self) -> str:
        return type(self).__qualname__


@cache
def _arguments(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
