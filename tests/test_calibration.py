"""Monitor with an audit log, calibrate from it, then enforce."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny import SAFE, UNSAFE, assistant, encode, toy_rows, user

import guardgen
from guardgen import AuditLog, GuardError, InputError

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
