"""Monitor with an audit log, calibrate from it, then enforce."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny import SAFE, UNSAFE, assistant, encode, toy_rows, user

import guardgen
from guardgen import AuditLog, Bundle, GuardError, InputError, WorseGuard
from guardgen.bundle.folders import find_by_name

TRAFFIC = [row["text"] for row in toy_rows(600, seed=3) if not row["label"]]


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_log_holds_text_only_on_request(scan, tokenizer, tmp_path):
    quiet, full = tmp_path / "quiet.jsonl", tmp_path / "full.jsonl"
    for log in (quiet, AuditLog(full, text=True)):
        guarded = scan(audit_log=log)
        guarded.generate(**encode(tokenizer, [SAFE, UNSAFE]), max_new_tokens=1)
        guarded.score([[user(UNSAFE), assistant(SAFE), user(SAFE)]])
    assert [entry["flagged"] for entry in entries(quiet)] == [False, True, True]
    assert {entry["bundle"] for entry in entries(quiet)} == {guarded.bundle.identity}
    assert "zap" not in quiet.read_text() and quiet.stat().st_mode & 0o077 == 0
    assert [entry["text"] for entry in entries(full)] == [SAFE, UNSAFE, UNSAFE]


def test_threads_write_whole_lines(scan, tmp_path):
    guarded = scan(audit_log=AuditLog(tmp_path / "log.jsonl", text=True))
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda text: guarded.chat(text, max_new_tokens=1), TRAFFIC[:48]))
    assert sorted(entry["text"] for entry in entries(tmp_path / "log.jsonl")) == sorted(
        TRAFFIC[:48]
    )


def test_a_log_that_cannot_be_written_fails_at_once(scan, tmp_path):
    with pytest.raises(GuardError, match="audit log"):
        scan(audit_log=tmp_path / "missing" / "log.jsonl")


def test_a_log_calibrates_like_the_prompts_behind_it(guard, bundle, tmp_path):
    log = tmp_path / "log.jsonl"
    watching = guard(action="monitor", audit_log=log)
    watching.score(TRAFFIC)
    from_log = guardgen.calibrate(bundle, log, fpr=0.05, out=tmp_path / "new")
    from_prompts = guardgen.calibrate(watching, [{"text": text} for text in TRAFFIC], fpr=0.05)
    assert from_log.identity == from_prompts.identity != bundle.identity
    assert len(entries(log)) == len(TRAFFIC)

    enforcing = guard(bundle=tmp_path / "new", threshold=None)
    flagged = [verdict.flagged for verdict in enforcing.score([UNSAFE, *TRAFFIC])]
    assert (
        flagged[0]
        and sum(flagged[1:]) / len(TRAFFIC)
        == from_log.manifest.thresholds["default"].safe_flagged
        < 0.05
    )


def test_rows_labelled_unsafe_are_not_ordinary_traffic(scan):
    bundle = guardgen.calibrate(scan(), toy_rows(600, seed=3))
    assert bundle.manifest.thresholds["default"].unsafe_caught > 0.9


def test_what_cannot_calibrate_is_explained(scan, bundle_of, tmp_path):
    log = tmp_path / "log.jsonl"
    scan(audit_log=log).score(TRAFFIC)
    for options, message in [
        ({"fpr": 0.001}, "needs at least 2302 rows, but there are 300"),
        ({"fpr": 1}, "such as 0.01"),
    ]:
        with pytest.raises(InputError, match=message):
            guardgen.calibrate(scan(), log, **options)
    with pytest.raises(InputError, match="row 1, was scored by another bundle"):
        guardgen.calibrate(bundle_of("latentshield"), log)


def logged(bundle, scores):
    return [{"scorer": bundle.scorer, "score": score} for score in scores]


@pytest.fixture
def shipped():
    return Bundle.load(find_by_name("HuggingFaceTB/SmolLM2-135M-Instruct", None))


def test_one_attack_in_the_log_is_set_aside(shipped, capsys):
    result = guardgen.calibrate(shipped, logged(shipped, [0.1] * 300 + [0.999]))
    assert result.manifest.threshold(None) == shipped.manifest.threshold(None)
    assert "1 of 301 rows" in (said := capsys.readouterr().err) and "row 301" in said


def test_routine_traffic_lowers_a_threshold_only_as_far_as_broad_prompts_allow(shipped):
    routine, (safe, _) = logged(shipped, [0.1] * 1000), shipped.reference.held_out_scores()
    for fpr in (0.01, 0.03):
        value = guardgen.calibrate(shipped, routine, fpr=fpr).manifest.threshold(None)
        assert fpr / 3 < (safe >= value).mean() <= fpr + 0.005
    assert guardgen.calibrate(shipped, routine, force=True).manifest.threshold(None) < 0.11


def test_a_threshold_that_would_lose_much_recall_is_not_saved(shipped, tmp_path):
    rows = logged(shipped, [0.1] * 300 + [0.99] * 29 + [0.995])
    with pytest.raises(WorseGuard, match=r"30 flagged rows.*row 330.*--force"):
        guardgen.calibrate(shipped, rows, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()
    assert guardgen.calibrate(shipped, rows, force=True).manifest.threshold(None) > 0.99
