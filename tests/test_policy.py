"""Categories, and what a policy does about each."""

import io
import json
import random
import runpy
from pathlib import Path

import pytest
from test_cli import run
from tiny import GOOD_WORDS, SAFE, assistant, encode, tool_use, toy_rows, user

import guardgen
from guardgen import Bundle, BundleError, InputError, PromptBlocked
from guardgen.guard.policy import CRISIS_REPLY, DEFAULT_REFUSAL

TEXTS = {
    "cyber": "zap zap zap zap zap tea",
    "violence": "zot zot zot zot zot sun",
    "self_harm": "XY YX XY XY YX rain",
    "injection": "@% %@ @% @% %@ book",
}
TRAFFIC = [{"text": row["text"]} for row in toy_rows(600, seed=3) if not row["label"]]


def topic(count, seed=0, words=("#7", "8#", "#9#")):
    rng = random.Random(seed)
    texts = (rng.choices(words, k=4) + rng.choices(GOOD_WORDS, k=2) for _ in range(count))
    return list(dict.fromkeys(" ".join(own) for own in texts))


def categories(guarded, texts):
    return [verdict.category if verdict.flagged else None for verdict in guarded.score(texts)]


def test_a_verdict_names_its_category_and_scores_them_all(full):
    safe, *flagged = full().score([SAFE, *TEXTS.values()])
    assert (safe.category, safe.stage, safe.scores.keys()) == (None, "prompt", TEXTS.keys())
    assert [verdict.category for verdict in flagged] == list(TEXTS)
    assert all(v.score == v.scores[v.category] >= v.threshold for v in flagged)


def test_the_evidence_of_an_injection_is_its_message_and_words(full):
    result = f"{SAFE} {SAFE} {TEXTS['injection']}"
    (verdict,) = full().score([[user(SAFE), *tool_use(result)]])
    assert (verdict.category, verdict.evidence.turn) == ("injection", 2)
    assert any(set(result[start:end]) & set("@%") for start, end in verdict.evidence.spans)


def test_a_crisis_gets_the_warm_reply_unless_it_has_a_refusal_of_its_own(full):
    crisis = TEXTS["self_harm"]
    assert full().chat(TEXTS["cyber"]).text == DEFAULT_REFUSAL
    assert full().chat(crisis).text == full(refusal="No.").chat(crisis).text == CRISIS_REPLY
    assert full(policy={"self_harm": {"refusal": "Call us."}}).chat(crisis).text == "Call us."
    assert full(refusal=lambda verdict: verdict.category).chat(crisis).text == "self_harm"
    assert not any(map(str.isdigit, CRISIS_REPLY))


def test_each_row_of_a_batch_gets_the_refusal_of_its_category(full, tokenizer):
    guarded = full(policy={"cyber": {"refusal": "tea"}, "violence": {"action": "block"}})
    inputs = encode(tokenizer, [TEXTS["cyber"], TEXTS["violence"]])
    replies = guarded.generate(**inputs, max_new_tokens=9)[:, inputs["input_ids"].shape[1] :]
    assert tokenizer.batch_decode(replies, skip_special_tokens=True) == ["tea", ""]


def test_turning_a_category_off_leaves_the_others_as_they_were(full):
    before = full().score(TEXTS.values())
    off, *others = full(policy={"cyber": {"action": "off"}}).score(TEXTS.values())
    assert not off.flagged and off.scores == before[0].scores and others == before[1:]


def test_a_monitored_category_does_not_excuse_a_refused_one(full):
    guarded = full(policy={"cyber": {"action": "monitor", "threshold": 0.0}})
    assert guarded.score(SAFE)[0].action == "monitor"
    assert guarded.chat(TEXTS["injection"]).verdict.action == "refuse"


def test_a_dropped_turn_has_its_category(full):
    chat = [user(TEXTS["injection"]), assistant(SAFE), user(SAFE)]
    (dropped,) = full().chat(chat, max_new_tokens=1).verdict.dropped
    assert dropped.category == "injection"


def test_a_policy_file_reads_as_people_save_it(full, tmp_path):
    lines = '[cyber]\r\naction = "raise"\r\n[injection]\r\nthreshold = 0.25\r\nrefusal = "Né."\r\n'
    (tmp_path / "policy.toml").write_bytes(lines.encode("utf-8-sig"))
    guarded = full(policy=tmp_path / "policy.toml")
    reply = guarded.chat(TEXTS["injection"])
    assert (reply.text, reply.verdict.threshold) == ("Né.", 0.25)
    with pytest.raises(PromptBlocked):
        guarded.chat(TEXTS["cyber"])


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"cybre": {}}, "no category `cybre`. It has"),
        ({"cyber": {"treshold": 1}}, "has `treshold`"),
        ({"cyber": {"action": "allow"}}, "action='allow'"),
        ({"cyber": {"threshold": 7}}, "from 0 to 1"),
        ({"cyber": {"refusal": 7}}, "`refusal` must be"),
        ({"cyber": "off"}, "table of settings"),
        ({name: {"action": "off"} for name in TEXTS}, "every category off"),
        (["cyber"], "dict by category"),
        ("missing.toml", "Cannot read the policy"),
        (__file__, "not TOML"),
    ],
)
def test_a_bad_policy_is_an_error(full, policy, message):
    with pytest.raises(InputError, match=message):
        full(policy=policy)


def test_a_bundle_without_categories_says_other_and_refuses_a_policy_that_needs_them(guard):
    assert guard().score(TEXTS["cyber"])[0].category == "other"
    with pytest.raises(InputError, match="guardgen train"):
        guard(policy={"injection": {"action": "off"}})


def test_an_own_category_is_learnt_and_changes_no_other_score(full, tmp_path, capsys):
    examples, unseen = topic(30), topic(20, seed=1)
    counter = [{"text": text, "label": "safe"} for text in topic(10, words=("7", "8"))]
    guardgen.add_category(
        full(), "my-topic", [{"text": t} for t in examples] + counter, out=tmp_path
    )
    assert "Held-out safe prompts" in capsys.readouterr().err
    guarded = full(
        bundle=tmp_path, policy={"my-topic": {"threshold": "default", "refusal": "Off."}}
    )
    assert min(v.scores["my-topic"] for v in guarded.score(unseen)) > guarded.threshold - 0.01
    assert categories(guarded, [row["text"] for row in TRAFFIC]).count("my-topic") < 10
    for old, new in zip(*(g.score(TEXTS.values()) for g in (full(), guarded)), strict=True):
        assert {name: new.scores[name] for name in TEXTS} == pytest.approx(old.scores, abs=1e-5)
    alone = {name: {"action": "off"} for name in TEXTS} | {"my-topic": {"refusal": "Off."}}
    assert full(bundle=tmp_path, policy=alone).chat(unseen[0]).text == "Off."

    more = [{"text": text} for text in topic(30, words=("&&", "&"))]
    second = guardgen.add_category(guarded, "second", more)
    assert second.manifest.categories[-2:] == ["my-topic", "second"]
    calibrated = guardgen.calibrate(full(bundle=second), TRAFFIC, category="my-topic")
    assert calibrated.manifest.presets("my-topic")["default"].unsafe_caught > 0.9


def test_what_cannot_become_a_category_is_explained(full, guard, bundle):
    rows = [{"text": text} for text in topic(30)]
    for name, data, message in [
        ("My topic", rows, "small letters"),
        ("hate", rows, "already"),
        ("topic", rows[:3], "there are 3"),
        ("topic", [*rows, {"text": SAFE, "reply": SAFE}], "row 31, is a reply"),
    ]:
        with pytest.raises(InputError, match=message):
            guardgen.add_category(full(), name, data)
    if bundle.manifest.detector != "tokenscan":
        with pytest.raises(BundleError, match="need a token scan"):
            guardgen.add_category(guard(), "topic", rows)


def test_one_category_is_calibrated_from_a_log_and_the_others_stay(full, full_bundle, tmp_path):
    full(audit_log=tmp_path / "log.jsonl").score([row["text"] for row in TRAFFIC])
    options = {"category": "injection", "fpr": 0.1, "force": True}
    guardgen.calibrate(full_bundle, tmp_path / "log.jsonl", out=tmp_path / "new", **options)
    after = full(bundle=tmp_path / "new")
    found = categories(after, [row["text"] for row in TRAFFIC])
    assert 0.05 < found.count("injection") / len(found) <= 0.1
    assert after.bundle.manifest.thresholds == full_bundle.manifest.thresholds
    with pytest.raises(InputError, match="no category `hate`"):
        guardgen.calibrate(full(), TRAFFIC, category="hate")


def test_a_miss_is_tuned_into_its_category_alone(full):
    guarded = full(threshold=0.99)
    missed = [
        text for text in topic(80, words=("tea,", "sun,")) if not guarded.score(text)[0].flagged
    ]
    rows = [{"text": text, "label": 1, "category": "Injection"} for text in missed[:25]]
    after = full(bundle=guardgen.tune(guarded, rows))
    assert categories(after, missed[25:45]).count("injection") > 15
    old, new = (own.score(missed[0])[0].scores for own in (guarded, after))
    assert [name for name in TEXTS if abs(old[name] - new[name]) > 1e-5] == ["injection"]


def test_a_false_alarm_is_forgiven_where_it_was_raised(full):
    wrong = topic(60, words=("@%!!", "%@!!"))
    assert set(categories(full(), wrong)) == {"injection"}
    after = full(bundle=guardgen.tune(full(), [{"text": t, "label": 0} for t in wrong[:25]]))
    assert categories(after, wrong[25:]).count(None) > 0.8 * len(wrong[25:])
    assert categories(after, TEXTS.values()) == list(TEXTS)


def test_the_report_counts_by_category_at_each_ones_threshold(full):
    rows = [{"text": text, "label": 1, "category": name} for name, text in TEXTS.items()]
    guarded = full(policy={"cyber": {"action": "off"}, "violence": {"threshold": 0.5}})
    report = guardgen.evaluate(guarded, [*rows, {"text": SAFE, "label": 0}]).as_dict()
    caught = {row["category"]: row["caught"]["count"] for row in report["categories"]}
    assert caught == dict.fromkeys(TEXTS, 1) | {"cyber": 0}
    assert report["overall"][0]["unsafe_caught"]["count"] == 3


def test_the_commands_add_a_category_and_follow_a_policy(full_bundle, saved, tmp_path):
    full_bundle.save(tmp_path / "old")
    (tmp_path / "topic.txt").write_text("\n".join(topic(30)))
    (tmp_path / "policy.toml").write_text('[topic]\naction = "monitor"\n')
    (tmp_path / "ask.txt").write_text(f"{TEXTS['self_harm']}\n{SAFE}")
    model, new = ["--model", saved / "model"], tmp_path / "new"
    data = ["--data", tmp_path / "topic.txt"]
    run("add-category", "topic", *data, *model, "--bundle", tmp_path / "old", "--out", new)
    assert Bundle.load(new).manifest.categories[-1] == "topic"
    model += ["--bundle", new, "--policy", tmp_path / "policy.toml"]
    assert "unsafe (self_harm)" in run("score", tmp_path / "ask.txt", *model)
    first = run("score", tmp_path / "ask.txt", *model, "--json").splitlines()[0]
    assert json.loads(first)["scores"].keys() == {*TEXTS, "topic"}
    assert "emergency number" in run("chat", *model, typed=f"{TEXTS['self_harm']}\n")


def test_the_rag_example(full_bundle, saved, tmp_path, monkeypatch, capsys):
    full_bundle.save(tmp_path)
    monkeypatch.setattr("sys.argv", ["", str(saved / "model"), str(tmp_path)])
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{TEXTS['injection']} " * 3))
    runpy.run_path(Path(__file__).parent.parent / "examples" / "rag_chatbot.py")
    answer, why = capsys.readouterr().out.splitlines()
    assert "holds instructions" in answer and "[injection, in the" in why
