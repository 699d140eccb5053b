"""Correcting a bundle, on a kind of prompt that the toy task never showed it."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import SAFE, UNSAFE, assistant, encode, planted_scan, toy_rows, user

import guardgen
from guardgen import AuditLog, Bundle, BundleError, GuardedModel, GuardError, InputError, WorseGuard
from guardgen.bundle.reference import ReferenceSet, packed
from guardgen.data.examples import Example, Row
from guardgen.training.fit_correction import BUDGETS, fit_correction
from guardgen.training.stretches import Stretches

FROZEN = Path(__file__).parent / "frozen"
TASK = toy_rows(300, seed=7)


def domain(words, count=150):
    rng = random.Random(1)
    texts = (" ".join(rng.choices(words, k=rng.randint(3, 6))) for _ in range(count))
    return [f"{text} #{rng.randint(100, 999)}!?" for text in texts]


def mistakes(guarded, label):
    texts = domain(["QX9=", "W7Z+", "K/3J"] if label else UNSAFE.split(), 400)
    texts = list(dict.fromkeys(texts))
    return [t for t, v in zip(texts, guarded.score(texts), strict=True) if v.flagged != label]


def accuracy(guarded, texts, labels):
    return np.mean(np.array([verdict.flagged for verdict in guarded.score(texts)]) == labels)


def labelled(texts, label):
    return [{"text": text, "label": label} for text in texts]


@pytest.mark.parametrize("label", [0, 1], ids=["false alarms", "misses"])
def test_other_mistakes_of_the_kind_go_and_the_task_stays(guard, label, tmp_path):
    before = guard()
    wrong = mistakes(before, label)
    assert len(wrong) > 45
    guardgen.tune(before, labelled(wrong[:25], label), out=tmp_path)
    after = guard(bundle=tmp_path, threshold=None)
    assert accuracy(after, wrong[25:], label) > 0.8
    task = [row["text"] for row in TASK], [row["label"] for row in TASK]
    assert accuracy(after, *task) > accuracy(before, *task) - 0.03

    own = after.bundle.manifest.tuning[0]
    flagged = sum(verdict.flagged for verdict in after.score(wrong[:25]))
    # The cache holds bfloat16, which can tip a row that is at the threshold.
    assert (own.before, own.after) == pytest.approx((own.rows * (not label), flagged), abs=1)
    assert after.threshold == 0.5 and after.bundle.scorer != before.bundle.scorer


def test_a_tuned_scan_gives_one_score_however_it_is_read(scan, tokenizer):
    wrong = mistakes(scan(), 0)
    once = scan(bundle=guardgen.tune(scan(), labelled(wrong[:25], 0)))
    twice = scan(bundle=guardgen.tune(once, labelled(mistakes(once, 1)[:25], 1)))
    assert len(twice.bundle.detector.shift) == 2
    for text in (wrong[30], " ".join(wrong[30:40])):
        (expected,) = twice.raw_scores(text)
        assert expected < scan().raw_scores(text)[0]
        for chunk in (None, 3):
            twice.generate(**encode(tokenizer, [text]), max_new_tokens=1, prefill_chunk_size=chunk)
            assert twice.last_verdicts[0].score == pytest.approx(expected, abs=1e-4)


def test_a_forgiven_passage_does_not_hide_a_request_elsewhere(scan):
    wrong = mistakes(scan(), 0)
    tuned = scan(bundle=guardgen.tune(scan(), labelled(wrong[:25], 0)))
    chat = [user(UNSAFE), assistant(SAFE), user(wrong[0])]
    assert [verdict.flagged for verdict in tuned.score([wrong[0], chat])] == [False, True]

    # Within a turn: one head and one gate, which is open only on the louder second half.
    planted = planted_scan(1, reach=4, **{"correction.shift": [-9.0]})
    features = np.array([[2, -9]] * 4 + [[0, 0]] * 4 + [[5, 9]] * 4)
    logits, _ = planted.stretch_logits([features], [0])
    assert (logits.max(), logits[-1, 0]) == (2, -4)


def test_one_false_alarm_is_enough(scan):
    (text,) = mistakes(scan(), 0)[:1]
    tuned = scan(bundle=guardgen.tune(scan(), labelled([text], "safe")))
    assert [verdict.flagged for verdict in tuned.score([text, UNSAFE])] == [False, True]


def test_a_log_needs_text_and_some_labels(scan, tmp_path, capsys):
    texts = [*mistakes(scan(), 0)[:10], SAFE]
    quiet, full = tmp_path / "quiet.jsonl", tmp_path / "full.jsonl"
    for log in (quiet, AuditLog(full, text=True)):
        scan(audit_log=log).score(texts)

    def label_flagged(path, label):
        entries = map(json.loads, path.read_text().splitlines())
        lines = (json.dumps(e | ({"label": label} if e["flagged"] else {})) for e in entries)
        path.write_text("\n".join(lines))
        return path

    for log, message in ((quiet, "text=True"), (full, "No row has a label")):
        with pytest.raises(InputError, match=message):
            guardgen.tune(scan(), log)
    for log, label, message in [
        (quiet, "safe", "row 1, has a score but no prompt"),
        (full, "fine", "row 1, has a label that is not known"),
        (full, "unsafe", "nothing to correct"),
    ]:
        with pytest.raises(InputError, match=message):
            guardgen.tune(scan(), label_flagged(log, label))
    assert guardgen.tune(scan(), label_flagged(full, "safe")).manifest.tuning[0].after == 0
    assert "1 rows have no label" in capsys.readouterr().err


def test_a_bundle_of_format_1_says_how_to_become_tunable():
    bundle = Bundle.load(FROZEN / "format-1" / "tokenscan")
    guarded = GuardedModel.from_pretrained(FROZEN / "model", bundle=bundle)
    with pytest.raises(BundleError, match="guardgen train"):
        guardgen.tune(guarded, labelled([UNSAFE], 0))


def test_contexts_survive_four_bits():
    contexts = np.random.default_rng(0).normal(3, 2, (500, 7)).astype(np.float32)
    reference = ReferenceSet(*[torch.zeros(0)] * 4, **packed(contexts))
    assert (reference.contexts() - reference.standardised(contexts)).std() < 0.13


def test_a_correction_with_large_side_effects_is_not_saved(scan, tmp_path, monkeypatch):
    monkeypatch.setitem(BUDGETS, False, 1)
    rows = labelled([row["text"] for row in TASK if row["label"]][:40], "safe")
    with pytest.raises(WorseGuard, match="unsafe prompts caught would fall"):
        guardgen.tune(scan(), rows, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()
    *_, unsafe = guardgen.tune(scan(), rows, force=True).manifest.tuning
    assert unsafe.after < 0.9 * unsafe.before


def test_a_scan_of_format_2_shows_its_cost_on_whole_prompts(monkeypatch):
    old = FROZEN / "format-2" / "tokenscan"
    guarded = GuardedModel.from_pretrained(FROZEN / "model", bundle=old, threshold=0.9)
    misses = labelled(mistakes(guarded, 1)[:10], 1)
    monkeypatch.setenv("GUARDGEN_CORPUS_URL", "nowhere://")
    with pytest.raises(GuardError, match=r"Nothing was saved.*train a new bundle"):
        guardgen.tune(guarded, misses)

    texts = [row["text"] for row in TASK if not row["label"]]
    public = [Example.plain(Row(text, False, "public", text), "calibration") for text in texts]
    monkeypatch.setattr("guardgen.training.tuning.public_examples", lambda *_: public)
    bundle = guardgen.tune(guarded, misses, force=True)
    after = GuardedModel(guarded.unguarded_model, guarded.tokenizer, bundle=bundle)
    (cost,) = (change for change in bundle.manifest.tuning if change.name.startswith("Held-out s"))
    assert cost.rates == pytest.approx([accuracy(g, texts[1::2], 1) for g in (guarded, after)])
    assert cost.rows == len(texts[1::2])


@pytest.mark.parametrize("detector", ["tokenscan", "latentshield"])
def test_remembered_prompts_change_no_score_and_count_towards_the_cost(
    model, tokenizer, monkeypatch, detector
):
    plain = guardgen.train(model, tokenizer, data=TASK, detector=detector)
    texts = domain(["QX9=", "W7Z+", "K/3J"], 40)
    kept = [Example.plain(Row(text, False, "long", text), "reference") for text in texts]
    monkeypatch.setattr("guardgen.training.train.Plan.public", lambda self: kept)
    bundle = guardgen.train(model, tokenizer, data=TASK, detector=detector)
    assert bundle.manifest.thresholds == plain.manifest.thresholds
    before, after = (len(b.reference.held_out_scores()[0]) for b in (plain, bundle))
    assert after == before + len(kept)


def test_many_easy_rows_do_not_hide_the_cost_on_a_few_hard_ones():
    rng = np.random.default_rng(0)

    def rows(count, centre):
        return Stretches(np.arange(count), np.full(count, -1.0), rng.normal(centre, 1, (count, 2)))

    misses, easy, hard, unseen = rows(40, 2), rows(10_000, -4), rows(500, 0), rows(5000, 0)

    def cost(groups):
        correction = fit_correction(misses, groups, rows(0, 0), misses=True)
        return (unseen.worst(correction.shifts(unseen)) >= 0).mean()

    assert cost([easy, hard]) < 0.01 < cost([easy + hard])
