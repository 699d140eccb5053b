"""A private copy of the tokenizer, so that threads and the caller's settings cannot disturb it."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from guardgen.errors import InputError, UnsupportedError
from guardgen.prompts.prompt import Ints


class Tokens:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UnsupportedError(
                f"{type(tokenizer).__name__} is not a fast tokenizer, which the guard needs to map "
                "tokens to characters. Load one with AutoTokenizer.from_pretrained."
            )
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.specials = {index: token.content for index, token in added.items() if token.special}
        self.adds_bos = self.backend.encode("a").ids[:1] == [tokenizer.bos_token_id]

    def ids(self, text: str) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def text(self, ids: Sequence[int] | Ints, *, specials: bool = True) -> str:
        return str(self.backend.decode(np.asarray(ids).tolist(), skip_special_tokens=not specials))

    def encode(self, text: str, typed_specials: Collection[int] = ()) -> tuple[Ints, Ints]:
        """Ids and `[tokens, 2]` offsets. Special tokens at `typed_specials` are spelled out."""
        try:
            encoding = self.backend.encode(text, add_special_tokens=False)
        except TypeError:
            raise InputError(
                "A prompt holds half of a surrogate pair, which is not valid Unicode. Clean it "
                'with text.encode(errors="replace").decode().'
            ) from None
        ids, offsets = encoding.ids, encoding.offsets
        if typed_specials:
            pieces = [
                piece
                for token, (start, end) in zip(ids, offsets, strict=True)
                for piece in self._spelled(token, text, start, end, typed_specials)
            ]
            ids, offsets = [piece[0] for piece in pieces], [piece[1] for piece in pieces]
        return np.array(ids, dtype=np.int64), np.array(offsets, dtype=np.int64).reshape(-1, 2)

    def _spelled(
        self, token: int, text: str, start: int, end: int, typed: Collection[int]
    ) -> list[tuple[int, tuple[int, int]]]:
        if token not in self.specials or not any(at in typed for at in range(start, end)):
            return [(token, (start, end))]
        plain = self._without_specials.encode(text[start:end], add_special_tokens=False)
        offsets = [(start + first, start + last) for first, last in plain.offsets]
        return list(zip(plain.ids, offsets, strict=True))

    @cached_property
    def _without_specials(self) -> Tokenizer:
        backend = Tokenizer.from_str(self.backend.to_str())
        backend.encode_special_tokens = True
        return backend
