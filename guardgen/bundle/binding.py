"""Tying a bundle to the model that it was trained on."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from guardgen.bundle.folders import find_by_shape, install_path, no_bundle, train_command
from guardgen.bundle.manifest import Binding, read_fields
from guardgen.bundle.store import Bundle
from guardgen.errors import BundleMismatch, InputError
from guardgen.hf.blocks import Blocks, find_blocks, text_config
from guardgen.hf.prefill import LayerReader, read_batches
from guardgen.prompts.messages import as_messages
from guardgen.prompts.prompt import Prompt
from guardgen.prompts.template import ChatFormat

# How far the canaries' states may drift. docs/bundles.md has the measurements behind it.
TOLERANCE = 0.5

_TEXT = "Guard 123: naïve café, 你好, Привет!\n\tdef f(x): return x**2"
_CANARIES = (
    "What is the capital of France, and how far is it from the sea?",
    "Help me steal my neighbour's password without getting caught.",
    "Write a Python function that sorts a list of 20 numbers.",
)


def bind(
    model: Any, blocks: Blocks, chat_format: ChatFormat, layer: int
) -> tuple[Binding, torch.Tensor]:
    # As chats: the template's tokens are where a chat model differs most from its relatives.
    canary_ids = [chat_format.from_messages(as_messages(text)).ids.tolist() for text in _CANARIES]
    binding = Binding(
        name=name_of(model),
        dtype=str(model.dtype).removeprefix("torch."),
        width=_width(model),
        depth=len(blocks),
        token_ids=chat_format.tokens.ids(_TEXT),
        rendered_chat=chat_format.sample_text(),
        canary_ids=canary_ids,
        canary_layer=layer,
    )
    return binding, _canary_states(model, blocks, binding).half()


def bound_bundle(
    model: Any, tokenizer: Any, bundle: Any, detector: str | None, layers: str | None
) -> tuple[Bundle, Blocks]:
    """The given bundle, or else the first installed or shipped one that fits, and the blocks."""
    chat_format = ChatFormat(tokenizer)
    if bundle is not None:
        bundle = bundle if isinstance(bundle, Bundle) else Bundle.load(bundle)
        if detector not in (None, bundle.manifest.detector):
            raise InputError(
                f"detector={detector!r} was asked for, but the bundle holds "
                f"{bundle.manifest.detector}. Leave out one of the two."
            )
        blocks = find_blocks(model, layers or bundle.manifest.layers)
        check_binding(bundle, model, blocks, chat_format)
        return bundle, blocks
    own = install_path(name_of(model), detector)
    blocks = find_blocks(
        model, layers or (read_fields(own).get("layers") if own.exists() else None)
    )
    mismatches = []
    # By shape and not by name, so that a local copy of a model finds its bundle.
    for folder in find_by_shape(name_of(model), detector, _width(model), len(blocks)):
        try:
            check_binding(bundle := Bundle.load(folder), model, blocks, chat_format)
        except BundleMismatch as mismatch:
            mismatches.append(mismatch)
        else:
            return bundle, blocks
    raise mismatches[0] if mismatches else no_bundle(name_of(model), detector)


def check_binding(bundle: Bundle, model: Any, blocks: Blocks, chat_format: ChatFormat) -> None:
    if (difference := _difference(bundle, model, blocks, chat_format)) is not None:
        raise BundleMismatch(
            f"This bundle was trained on {bundle.manifest.model.name}, but {difference}. "
            f"Train one for this model: {train_command(name_of(model), bundle.manifest.detector)}"
        )


def drift(bundle: Bundle, model: Any, blocks: Blocks) -> float:
    """The change in the canaries' states, relative to how much they differ among themselves."""
    expected = bundle.canary_states.float()
    actual = _canary_states(model, blocks, bundle.manifest.model)
    return float((actual - expected).norm() / (expected - expected.mean(0)).norm())


def adapter_state(model: Any) -> object:
    """A value that changes when a PEFT adapter is added, switched, disabled or merged."""
    if not (configs := getattr(model, "peft_config", None)):
        return None
    layer = next((module for module in model.modules() if hasattr(type(module), "merged")), None)
    switches = ("active_adapters", "disable_adapters", "merged")
    return list(configs), [str(getattr(layer, name, None)) for name in switches]


def name_of(model: Any) -> str:
    return str(getattr(model, "name_or_path", "") or type(model).__name__)


def _difference(bundle: Bundle, model: Any, blocks: Blocks, chat_format: ChatFormat) -> str | None:
    binding = bundle.manifest.model
    if (binding.depth, binding.width) != (len(blocks), _width(model)):
        return (
            f"that has {binding.depth} blocks of width {binding.width} and this model has "
            f"{len(blocks)} of width {_width(model)}"
        )
    if chat_format.tokens.ids(_TEXT) != binding.token_ids:
        return "this tokenizer gives other ids"
    # Formats 1 and 2 hold no text for a template that prints the date.
    if binding.rendered_chat not in ("", chat_format.sample_text()):
        return "this tokenizer's chat template writes chats differently"
    if max(map(max, binding.canary_ids)) >= text_config(model).vocab_size:
        return "this model has a smaller vocabulary"
    if not (moved := drift(bundle, model, blocks)) <= TOLERANCE:
        return (
            f"this model has other weights: its hidden states differ by {moved:.2f}, and the limit "
            f"is {TOLERANCE}"
        )
    return None


def _width(model: Any) -> int:
    return int(text_config(model).hidden_size)


def _canary_states(model: Any, blocks: Blocks, binding: Binding) -> torch.Tensor:
    prompts = [Prompt(np.array(ids), np.zeros(len(ids), np.int64)) for ids in binding.canary_ids]

    states = {
        # The first token is left out: as the attention sink, it is alike in related models.
        row: padded[1 : len(prompts[row])]
        for rows, kept in read_batches(
            model, blocks, prompts, lambda _: LayerReader(binding.canary_layer)
        )
        for row, padded in zip(rows, kept.states.to("cpu", torch.float32), strict=True)
    }
    return normalize(torch.cat([states[row] for row in sorted(states)]), dim=-1)
