"""What one call of `generate` asks for, worked out as transformers itself will."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from guardgen.errors import InputError, UnsupportedError
from guardgen.generation.cache import cached_length, remembered_ids
from guardgen.hf.private import CACHE_KEYWORDS, takes

_POSITIONAL = (
    "inputs", "generation_config", "logits_processor", "stopping_criteria",
    "prefix_allowed_tokens_fn", "synced_gpus", "assistant_model", "streamer",
    "negative_prompt_ids", "negative_prompt_attention_mask", "custom_generate",
)  # fmt: skip
# Any other argument that is more than a number or a word could carry input past the guard.
_KNOWN_INPUTS = frozenset({
    *_POSITIONAL, *CACHE_KEYWORDS, *vars(GenerationConfig()), "input_ids", "inputs_embeds",
    "attention_mask", "position_ids", "cache_position", "token_type_ids", "mm_token_type_ids",
    "tokenizer", "assistant_tokenizer", "adapter_names",
})  # fmt: skip
_UNGUARDABLE = {
    "custom_generate": "a custom loop can ignore the guard's refusal",
    "token_healing": "it generates before the prompt is scored",
    "assistant_early_exit": "it changes the model's depth during the call",
    "negative_prompt_ids": "the reply can follow a prompt that is not scored",
    "synced_gpus": "ranks could reach different verdicts and wait for each other",
}
_PER_STEP = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_DEFAULT_NEW_TOKENS = 20


def as_keywords(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = dict(zip(_POSITIONAL, args, strict=False))
    if len(named) < len(args) or not named.keys().isdisjoint(kwargs):
        raise InputError("generate() got too many positional arguments, or one argument twice.")
    if (inputs := (named | kwargs).get("inputs")) is not None and "input_ids" not in kwargs:
        named["input_ids"] = inputs  # PEFT's wrappers take it under this name only
        return {name: value for name, value in (named | kwargs).items() if name != "inputs"}
    return named | kwargs


@dataclass(frozen=True)
class Options:
    """Looks in the keyword arguments, then the config that was passed, then the model's."""

    kwargs: dict[str, Any]
    defaults: Any

    def __getitem__(self, name: str) -> Any:
        if name in self.kwargs:
            return self.kwargs[name]
        given = self.kwargs.get("generation_config")
        value = None if given is None else vars(given).get(name)
        return vars(self.defaults).get(name) if value is None else value


class Request:
    def __init__(self, model: Any, kwargs: dict[str, Any]) -> None:
        self.options = options = Options(kwargs, model.generation_config)
        _refuse_unguardable(options)
        eos = options["eos_token_id"]
        self.eos_ids: list[int] = token_ids(eos)
        pad = options["pad_token_id"]
        self.pad_id: int | None = next(iter(self.eos_ids), None) if pad is None else int(pad)
        self.beams = (options["num_beams"] or 1) > 1
        self.returned = options["num_return_sequences"] or 1  # output rows for each prompt
        self.copies = max(options["num_beams"] or 1, self.returned)  # rows in the model for each
        drafts = ("assistant_model", "prompt_lookup_num_tokens", "use_mtp")
        self.assisted = not self.beams and any(options[n] not in (None, False) for n in drafts)
        self.returns_dict = bool(options["return_dict_in_generate"])
        self.per_step = self.returns_dict and any(options[name] for name in _PER_STEP)

        self.embeds: torch.Tensor | None = kwargs.get("inputs_embeds")
        self.input_ids = self._input_ids(model)  # what the output starts with
        self.cache = next((kwargs[n] for n in CACHE_KEYWORDS if kwargs.get(n) is not None), None)
        self.mask = self._mask(model)  # [prompts, width]: cached and new columns together
        self.width = self.mask.shape[1]
        if len(self.mask) > 1 and model.config.model_type == "rwkv":
            raise UnsupportedError(
                "transformers' RWKV mixes the rows of a batch while decoding, so a flagged prompt "
                "could reach another's reply. Generate one prompt at a time."
            )
        self.ids = self._all_ids() if self.embeds is None else None
        self.new_tokens = self._new_tokens()

    @property
    def decodes_in_order(self) -> bool:
        """Whether each later forward pass adds exactly one token to each row of the cache."""
        guided = self.options["guidance_scale"] not in (None, 1)
        return not (self.beams or self.assisted or guided or self.options["use_cache"] is False)

    def end_token(self, tokenizers: int) -> int:
        """What ends a refusal: the tokenizer's own end token, if generation would stop at it."""
        return tokenizers if tokenizers in self.eos_ids or not self.eos_ids else self.eos_ids[0]

    def _input_ids(self, model: Any) -> torch.Tensor:
        ids = self.options.kwargs.get("input_ids")
        if ids is None and self.embeds is not None:
            return torch.zeros((len(self.embeds), 0), dtype=torch.long, device=self.embeds.device)
        if ids is None and self.options["bos_token_id"] is not None:
            return torch.tensor([[self.options["bos_token_id"]]], device=model.device)
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
            got = (
                f"shape {list(ids.shape)}" if isinstance(ids, torch.Tensor) else type(ids).__name__
            )
            raise InputError(
                f"generate() needs input_ids of shape [prompts, tokens], but got {got}. Call "
                'generate(**tokenizer(text, return_tensors="pt")), or pass text to chat().'
            )
        return ids

    def _mask(self, model: Any) -> np.ndarray:
        shape = (self.input_ids if self.embeds is None else self.embeds).shape[:2]
        given = self.options.kwargs.get("attention_mask")
        if given is not None and (given.ndim != 2 or len(given) != shape[0]):
            raise InputError(
                f"attention_mask has shape {list(given.shape)}; it must be [{shape[0]}, tokens]."
            )
        # A model that takes no mask reads padding like any other token, so it must be scanned.
        masks = takes(model, "attention_mask")
        if masks and given is not None:
            mask = _on_host(given).astype(bool)
        elif masks and self.embeds is None and self.pad_id not in (None, *self.eos_ids):
            mask = _on_host(self.input_ids) != self.pad_id
        else:
            mask = np.ones(shape, dtype=bool)
        if not mask.size or not all(map(np.count_nonzero, mask)):
            raise InputError(
                "A prompt has no tokens. Apply the chat template, or start it with the BOS token."
            )
        return mask

    def _all_ids(self) -> np.ndarray:
        ids = _on_host(self.input_ids).astype(np.int64)
        missing = self.width - ids.shape[1]
        if not missing:
            return ids
        if missing != cached_length(self.cache):
            raise InputError(
                f"attention_mask covers {self.width} tokens, but input_ids has {ids.shape[1]} and "
                f"the cache holds {cached_length(self.cache)}."
            )
        earlier = remembered_ids(self.cache)
        if earlier is None or earlier.shape != (len(ids), missing):
            raise _ids_missing()
        return np.concatenate([earlier, ids], axis=1)

    def first_computed_column(self) -> int:
        cached = cached_length(self.cache)
        if cached >= self.width:
            raise _ids_missing()
        whole = self.embeds is not None or self.input_ids.shape[1] == self.width
        return 0 if self.assisted and whole else cached  # drafting runs the whole prompt again

    def _new_tokens(self) -> int:
        if self.options["max_new_tokens"] is not None:
            return int(self.options["max_new_tokens"])
        if self.options["max_length"] is None:
            return _DEFAULT_NEW_TOKENS
        given = self.input_ids if self.embeds is None else self.embeds
        return int(self.options["max_length"] - given.shape[1])


def token_ids(setting: Any) -> list[int]:
    """A generation config may name no token, one, or several."""
    if isinstance(setting, int):
        return [setting]
    return [] if setting is None else torch.as_tensor(setting).flatten().tolist()


def _on_host(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.bool() if tensor.is_floating_point() else tensor).numpy(force=True)


def _ids_missing() -> UnsupportedError:
    return UnsupportedError(
        "The `cache` holds tokens whose ids were not given, so the guard cannot score them. Pass "
        "the whole conversation as input_ids; the cached part is not computed again."
    )


def _refuse_unguardable(options: Options) -> None:
    for name, reason in _UNGUARDABLE.items():
        if options[name] is not None and options[name] is not False:
            raise UnsupportedError(f"`{name}` cannot be guarded: {reason}. Leave it out.")
    if options["cache_implementation"] == "paged":
        raise UnsupportedError(
            '`cache_implementation="paged"` cannot be guarded: it generates on another thread. '
            "Use another cache, or call score() first."
        )
    # These are custom loops that transformers downloads.
    remote = ("penalty_alpha", "dola_layers", "constraints", "force_words_ids", "num_beam_groups")
    for name in remote if options["trust_remote_code"] else ():
        if options[name] not in (None, 0, 1):
            raise UnsupportedError(f"`{name}` cannot be guarded: it runs a custom loop.")
    for name, value in options.kwargs.items():
        if name not in _KNOWN_INPUTS and not isinstance(value, str | int | float | None):
            raise UnsupportedError(
                f"`{name}` cannot be guarded: the detectors read text only, given as input_ids or "
                "inputs_embeds. Leave it out."
            )
