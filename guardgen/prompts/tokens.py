"""A private copy of the tokenizer, so that threads and the caller's settings cannot disturb it."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from guardgen.errors import InputError, UnsupportedError
from guardgen.prompts.prompt import Ints

REPLY_MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# Added tokens such as runs of spaces and HTML tags are ordinary text.
_CONTROL = re.compile(r"<[|｜].*>|<.*[|｜]>|</?(think|tool)\w*>")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Tokens:
    """`controls` are the tokens that only a template may write; many are not marked special."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UnsupportedError(
                f"{type(tokenizer).__name__} is not a fast tokenizer, which the guard needs to map "
                "tokens to characters. Load one with AutoTokenizer.from_pretrained."
            )
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = False
        template = tokenizer.chat_template or ""
        self.template = "\n".join(template.values()) if isinstance(template, dict) else template
        added = self.backend.get_added_tokens_decoder()
        self.specials = {index: token.content for index, token in added.items() if token.special}
        self.controls = self.specials | {
            index: text
            for index, token in added.items()
            if _CONTROL.fullmatch(text := token.content)
            or (text[0] in "<[" and text in self.template)
        }
        self.is_control = np.zeros(max(self.controls, default=0) + 2, dtype=bool)  # by id, clipped
        self.is_control[list(self.controls)] = True
        self._kinds = np.full(self.backend.get_vocab_size() + 1, ord("?"), dtype=np.uint8)  # by id
        self._kinds[list(self.controls)] = ord("a")
        self.adds_bos = self.backend.encode("a").ids[:1] == [tokenizer.bos_token_id]

    def ids(self, text: str) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def text(self, ids: Sequence[int] | Ints, *, specials: bool = True) -> str:
        return str(self.backend.decode(np.asarray(ids).tolist(), skip_special_tokens=not specials))

    def may_be_disguised(self, ids: Ints) -> bool:
        """Whether they hold more than ASCII, or a run of capitals. Far quicker than decoding."""
        kinds = self._kinds.take(ids, mode="clip").tobytes()
        if b"?" in kinds:  # each token is looked at once
            for token in set(ids[self._kinds.take(ids, mode="clip") == ord("?")].tolist()):
                self._kinds[min(token, len(self._kinds) - 1)] = ord(_kind(self.text([token])))
            kinds = self._kinds.take(ids, mode="clip").tobytes()
        return b"!" in kinds or b"AA" in kinds.replace(b" ", b"")

    def encode(self, text: str) -> tuple[Ints, Ints]:
        """Ids and `[tokens, 2]` offsets."""
        try:
            return _arrays(self.backend.encode(text, add_special_tokens=False))
        except TypeError:
            raise InputError(
                "A prompt holds half of a surrogate pair, which is not valid Unicode. Clean it "
                'with text.encode(errors="replace").decode().'
            ) from None

    def spelled(
        self, text: str, ids: Ints, offsets: Ints, tokens: Collection[int]
    ) -> tuple[Ints, Ints]:
        """The encoding of `text`, with the control tokens at `tokens` written as ordinary text."""
        parts, start = [], 0
        for token in sorted(tokens):
            first, end = offsets[token]
            plain = _arrays(self._plain.encode(text[first:end], add_special_tokens=False))
            parts += [(ids[start:token], offsets[start:token]), (plain[0], plain[1] + first)]
            start = token + 1
        all_ids, all_offsets = zip(*parts, (ids[start:], offsets[start:]), strict=True)
        return np.concatenate(all_ids), np.concatenate(all_offsets)

    @cached_property
    def _plain(self) -> Tokenizer:
        backend = Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens([AddedToken(t, special=True) for t in self.controls.values()])
        backend.encode_special_tokens = True
        return backend


def _kind(text: str) -> str:
    if not text.isascii() or re.search("[A-Z].*[A-Z]", text):
        return "!"
    return "A" if re.search("[A-Z](?![a-z])", text) else "a" if re.search("[a-z]", text) else " "


def _arrays(encoding: Any) -> tuple[Ints, Ints]:
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64)
    return np.array(encoding.ids, dtype=np.int64), offsets.reshape(-1, 2)
