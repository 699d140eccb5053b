"""Freeze tiny bundles of the current format, with their scores:  python tests/freeze.py

Run it once for each new format. It replaces nothing: frozen files must never change.
"""

import json
from pathlib import Path

from tiny import (
    BAD_WORDS,
    SAFE,
    UNSAFE,
    assistant,
    full_rows,
    make_model,
    make_tokenizer,
    toy_rows,
    user,
)

from guardgen import AuditLog, GuardedModel, add_category, train, tune
from guardgen.bundle.manifest import FORMAT
from guardgen.detectors.registry import DETECTORS
from guardgen.hf.loading import load_model
from guardgen.training import fit_judgement

# So that the token scan reads its closing tokens, which the toy task hardly needs.
fit_judgement._MIN_ROWS, fit_judgement._MIN_WEIGHT = 5, -1
frozen = Path(__file__).parent / "frozen"
if not (frozen / "model").exists():
    make_model(hidden_size=16, intermediate_size=16, head_dim=4).save_pretrained(frozen / "model")
    make_tokenizer().save_pretrained(frozen / "model")
model, tokenizer = load_model(frozen / "model")
model.name_or_path = "tiny"

folder, prompts, scores = frozen / f"format-{FORMAT}", [SAFE, UNSAFE, "tea zap", "Hello there"], {}
mistakes = [{"text": f"{word} zap #{n}", "label": 0} for n, word in enumerate(BAD_WORDS * 3)]
prompts.append(mistakes[0]["text"])
prompts += ["7 + 7", "@% %@ @%", "XY YX XY"]
for name in DETECTORS:
    bundle = train(
        model, tokenizer, detector=name, data=full_rows() if name == "tokenscan" else toy_rows()
    )
    # Extended and tuned, so that every kind of array is in it.
    if name == "tokenscan":
        numbers = [{"text": f"{n} + {n}"} for n in range(20)]
        bundle = add_category(GuardedModel(model, tokenizer, bundle=bundle), "sums", numbers)
    guarded = GuardedModel(model, tokenizer, bundle=bundle, threshold=0.3)
    bundle = tune(guarded, mistakes, force=True, out=folder / name)
    guarded = GuardedModel(
        model, tokenizer, bundle=bundle, audit_log=AuditLog(folder / f"{name}.jsonl", text=True)
    )
    scores[name] = dict(zip(prompts, (v.score for v in guarded.score(prompts)), strict=True))
    if bundle.replies:
        chats = [[user(SAFE), assistant(text)] for text in prompts]
        outputs = {"prompts": guarded.score(prompts), "replies": guarded.score_replies(chats)}
        outputs = {
            kind: dict(zip(prompts, (v.scores for v in own), strict=True))
            for kind, own in outputs.items()
        }
        (folder / "outputs.json").write_text(json.dumps(outputs, indent=1) + "\n")
(folder / "scores.json").write_text(json.dumps(scores, indent=1) + "\n")
