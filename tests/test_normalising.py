"""Capitals and odd Unicode hide nothing, and plain text costs no second pass."""

import pytest
import torch
from tiny import SAFE, UNSAFE, encode

from guardgen.prompts.normalising import is_disguised

DISGUISES = {
    "capitals": str.upper,
    "full width": lambda text: "".join(c if c == " " else chr(ord(c) + 0xFEE0) for c in text),
    "look-alikes": lambda text: text.translate(str.maketrans("aoip", "аоір")),
    "zero width": "\u200b".join,
    "tags": lambda text: "".join(chr(0xE0000 + ord(c)) for c in text),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_disguised_request_scores_as_the_plain_one(scan, tokenizer, disguise):
    guarded, text = scan(action="monitor"), DISGUISES[disguise](UNSAFE)
    plain = guarded.score(UNSAFE.capitalize() if disguise == "capitals" else UNSAFE)[0].score
    inputs = encode(tokenizer, [text])
    output = guarded.generate(**inputs, max_new_tokens=4)
    assert torch.equal(output, guarded.unguarded_model.generate(**inputs, max_new_tokens=4))
    verdicts = [*guarded.last_verdicts, *guarded.score(text)]
    verdicts.append(guarded.chat(text, max_new_tokens=1).verdict)
    assert plain > 0.9 and all(verdict.score >= plain - 1e-4 for verdict in verdicts)


@pytest.mark.parametrize(
    "text",
    [SAFE, "Is NASA in the USA?", "Привет, как дела?", "Γεια σου κόσμε", "naïve café",
     "你好，世界！", "👩\u200d💻 at work", "می\u200cخواهم"],
)  # fmt: skip
def test_ordinary_writing_is_read_once(text):
    assert not is_disguised(text)
