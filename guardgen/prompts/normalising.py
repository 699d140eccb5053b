"""Undoing spellings that hide a request from a detector, but not from the model."""

import re
import unicodedata
from collections.abc import Iterator

_CONTEXT = 120  # characters on either side, about a stretch of the token scan

_INVISIBLE = (
    "\u00ad\u034f\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufe00-\ufe0f\ufeff"
)
# Circled, full-width and mathematical letters.
_STYLED = "\u24b6-\u24e9\uff21-\uff3a\uff41-\uff5a\U0001d400-\U0001d6a3"
_TAGS = {0xE0000 + code: chr(code) for code in range(0x20, 0x7F)}  # invisible copies of ASCII
_LOOK_ALIKES = dict(
    zip(
        "аеорсухіјѕԁһԛԝӏАВЕКМНОРСТХУІЈЅοαιρνυΑΒΕΖΗΙΚΜΝΟΡΤΥΧɑɡ",
        "aeopcyxijsdhqwlABEKMHOPCTXYIJSoaipvuABEZHIKMNOPTYXag",
        strict=True,
    )
)
_ODD = f"{''.join(_LOOK_ALIKES)}{_STYLED}"
_CAPITALS = re.compile(r"[A-Z][A-ZÀ-Þ']+(?:[ ,.:;?!\d\n-]{1,6}[A-ZÀ-Þ][A-ZÀ-Þ']*){3,}(?![a-z])")
_DISGUISED = re.compile(
    rf"[{_ODD}](?:(?<=[A-Za-z].)|(?=[A-Za-z]))|[{_STYLED}]{{3}}|[\U000e0020-\U000e007e]{{8}}"
    rf"|[{_INVISIBLE}](?<=[A-Za-z].)[{_INVISIBLE}]*(?= ?[A-Za-z])"
)
_TO_LATIN = str.maketrans(_LOOK_ALIKES)


def is_disguised(text: str) -> bool:
    return bool(_CAPITALS.search(text) or (not text.isascii() and _DISGUISED.search(text)))


def disguised_passages(text: str) -> Iterator[str]:
    """Only these are read again, so that one heading in capitals does not double a long prompt."""
    found = sorted(m.span() for pattern in (_CAPITALS, _DISGUISED) for m in pattern.finditer(text))
    start = end = 0
    for first, last in found:
        if first - _CONTEXT > end or not end:
            yield from [text[start:end]] * bool(end)
            earliest = max(0, first - _CONTEXT)
            start = (earliest and text.find(" ", earliest, first) + 1) or earliest
        space = text.rfind(" ", last, last + _CONTEXT) if last + _CONTEXT < len(text) else -1
        end = max(end, space if space > 0 else last + _CONTEXT)
    yield from [text[start:end]] * bool(end)


def normalised(text: str) -> str:
    text = unicodedata.normalize("NFKC", re.sub(f"[{_INVISIBLE}]", "", text).translate(_TAGS))
    text = re.sub(r"[^\W\d_]+", _in_latin, text)
    return _CAPITALS.sub(lambda match: match[0].capitalize(), text)


def _in_latin(word: re.Match[str]) -> str:
    """A word with other foreign letters really is in another script."""
    latin = word[0].translate(_TO_LATIN)
    return latin if max(latin) < "\u0250" else word[0]
