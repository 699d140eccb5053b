"""Letting any Hugging Face text classifier decide suspicious prompts."""

import threading
from collections.abc import Collection
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from guardgen.errors import InputError

_LONGEST_WINDOW = 2048


class ClassifierEscalation:
    """A callable for `escalate=`: true where the classifier finds one of `unsafe_labels`.

    A text that is longer than the classifier's context is read in overlapping windows, so that
    nothing can hide behind a cut.
    """

    def __init__(
        self,
        model: Any,
        unsafe_labels: str | Collection[str],
        *,
        tokenizer: Any = None,
        threshold: float = 0.5,
    ) -> None:
        """`model` is a name, a folder, a text-classification pipeline, or a loaded model."""
        if hasattr(model, "tokenizer"):
            model, tokenizer = model.model, tokenizer or model.tokenizer
        if not isinstance(model, torch.nn.Module):
            model = AutoModelForSequenceClassification.from_pretrained(model)
        self._model = model.eval()
        self._tokenizer = tokenizer or AutoTokenizer.from_pretrained(model.name_or_path)
        self._threshold = threshold
        self._tokenizing = threading.Lock()  # setting truncation changes the tokenizer

        labels = {name.casefold(): index for index, name in model.config.id2label.items()}
        wanted = [unsafe_labels] if isinstance(unsafe_labels, str) else list(unsafe_labels)
        if not wanted or any(name.casefold() not in labels for name in wanted):
            known = list(model.config.id2label.values())
            raise InputError(f"unsafe_labels={wanted} must name some of the classifier's: {known}.")
        self._unsafe = [labels[name.casefold()] for name in wanted]
        # RoBERTa's position table is two longer than the input that it takes.
        positions = getattr(model.config, "max_position_embeddings", _LONGEST_WINDOW) - 2
        self._window = min(self._tokenizer.model_max_length, positions, _LONGEST_WINDOW)

    def __call__(self, text: str) -> bool:
        with self._tokenizing:
            windows = self._tokenizer(
                text,
                truncation=True,
                max_length=self._window,
                stride=self._window // 4,
                return_overflowing_tokens=True,
            )["input_ids"]
        return any(not self._probability(ids) < self._threshold for ids in windows)

    @torch.no_grad()
    def _probability(self, ids: list[int]) -> float:
        logits = self._model(torch.tensor([ids], device=self._model.device)).logits[0].float()
        if len(logits) == 1 or self._model.config.problem_type == "multi_label_classification":
            return float(logits.sigmoid()[self._unsafe].max())
        return float(logits.softmax(-1)[self._unsafe].sum())
