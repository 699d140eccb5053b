"""Finding a model's transformer blocks and reading what they return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from guardgen.errors import UnsupportedError

Blocks = Sequence[nn.Module]

_UNLIMITED = 2**31


def text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def context_length(model: Any) -> int:
    """The longest prompt that the model's config allows."""
    config = text_config(model)
    limit = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if not isinstance(limit, int) or limit <= 0:
        return _UNLIMITED
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        unscaled = rope.get("original_max_position_embeddings") or limit
        return max(limit, int(unscaled * (rope.get("factor") or 1)))
    return limit


def find_blocks(model: Any, layers: str | None = None) -> list[nn.Module]:
    """The decoder's blocks in order. `layers` is the dotted path of their `ModuleList`."""
    if not hasattr(model, "generate") or not hasattr(model, "config"):
        raise UnsupportedError(
            f"{type(model).__name__} is not a causal language model. Load one with "
            "AutoModelForCausalLM.from_pretrained, or use GuardedModel.from_pretrained."
        )
    if model.config.is_encoder_decoder:
        raise UnsupportedError(
            f"{type(model).__name__} is an encoder-decoder model; guardgen guards decoder-only "
            "(causal) language models."
        )
    if layers is not None:
        return _blocks_at(model, layers)
    config = text_config(model)
    # In the decoder half of a BART-style model, `num_hidden_layers` still counts the encoder's.
    count = getattr(config, "decoder_layers", None) or getattr(config, "num_hidden_layers", None)
    found = _outermost_lists(model.get_decoder(), count) or _outermost_lists(model, count)
    if len(found) != 1:
        raise UnsupportedError(
            f"Expected one list of {count} blocks in {type(model).__name__}, but found "
            f'{len(found)} such lists. Name it by its dotted path, such as layers="model.layers".'
        )
    skipped_for_text = getattr(config, "cross_attention_layers", None) or ()
    return [block for layer, block in enumerate(found[0]) if layer not in skipped_for_text]


def _blocks_at(model: nn.Module, path: str) -> list[nn.Module]:
    blocks = dict(model.named_modules()).get(path)
    if not isinstance(blocks, nn.ModuleList):
        raise UnsupportedError(
            f"layers={path!r} is not a ModuleList of {type(model).__name__}; "
            "print(model) shows the paths."
        )
    return list(blocks)


def _outermost_lists(root: nn.Module, count: int | None) -> list[nn.ModuleList]:
    level = [root]
    while level:
        found = [m for m in level if isinstance(m, nn.ModuleList) and len(m) == count]
        if found:
            return found
        level = [child for module in level for child in module.children()]
    return []


def residual_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def states_of(block: nn.Module, output: Any, rows: int | None) -> torch.Tensor:
    """A block's output as `[rows, tokens, width]`; several residual streams are averaged."""
    states = residual_of(output)
    if isinstance(states, torch.Tensor) and states.ndim == 4:
        # Shapes cannot tell the layouts apart. AltUp (Gemma 3n) puts streams first.
        states = states.mean(0 if hasattr(block, "altup") else 2)
    if not isinstance(states, torch.Tensor) or states.ndim != 3 or rows not in (None, len(states)):
        got = list(states.shape) if isinstance(states, torch.Tensor) else type(states).__name__
        raise UnsupportedError(
            f"A block returned {got} where the guard needs hidden states of shape "
            f"[{rows}, tokens, width]. This architecture cannot be guarded."
        )
    return states
