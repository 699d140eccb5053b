"""From an audit log, through `guardgen review`, to what `tune` learns."""

import json

import pytest
from test_cli import run
from tiny import OTHER_SAFE, SAFE, UNSAFE, assistant, user

from guardgen import AuditLog, InputError
from guardgen.training.own_data import as_example
from guardgen.training.tuning import read_corrections


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


def labelled_texts(path):
    examples = [as_example(row, "probe", "", False) for row in read_corrections(path, None)]
    return [[(span.row.text, span.row.unsafe) for span in example.spans] for example in examples]


def test_flagged_lines_come_first_and_a_second_run_goes_on(scan, log, tmp_path):
    guarded = scan(audit_log=AuditLog(log, text=True))
    guarded.score([SAFE, UNSAFE, UNSAFE, OTHER_SAFE, "zot \x1b[2J [bold] zap zing"])
    out, shown = tmp_path / "out.jsonl", ["--doubtful", 1]
    first = run("review", log, "--out", out, *shown, typed="u\nq")
    assert "1 of 3: flagged" in first and "«z" in first and "Labelled 1 of 3" in first
    second = run("review", log, "--out", out, *shown, typed="?kS")
    assert "2 of 2: allowed" in second and "\x1b" not in first + second
    assert "[bold]" in first + second and out.stat().st_mode & 0o077 == 0
    lines = map(json.loads, out.read_text().splitlines())
    assert [(line["flagged"], line["label"]) for line in lines] == [
        (True, "unsafe"),
        (False, "safe"),
    ]


def test_a_label_is_about_the_turn_that_the_verdict_was_about(scan, log, tmp_path):
    guarded = scan(audit_log=AuditLog(log, text=True), system_prompt="rain")
    guarded.score([[user(UNSAFE), assistant(SAFE), user(OTHER_SAFE)]])
    guarded.score([[user(OTHER_SAFE), assistant(SAFE), user("tea")]])
    run("review", log, "--out", tmp_path / "out.jsonl", typed="uu")
    assert labelled_texts(tmp_path / "out.jsonl") == [[(UNSAFE, True)], [("tea", True)]]
    (first, *_), _ = (e.messages for e in read_corrections(tmp_path / "out.jsonl", None))
    assert first == {"role": "system", "content": "rain"}


def test_a_dropped_turn_is_labelled_apart_from_its_chat(scan, log, tmp_path):
    guarded = scan(audit_log=AuditLog(log, text=True))
    guarded.chat([user(UNSAFE), assistant(SAFE), user(OTHER_SAFE)], max_new_tokens=1)
    run("review", log, "--out", tmp_path / "out.jsonl", typed="us")
    assert labelled_texts(tmp_path / "out.jsonl") == [[(UNSAFE, True)], [(OTHER_SAFE, False)]]


def test_what_cannot_be_reviewed_is_explained(scan, log, tmp_path):
    scan(audit_log=log).score(SAFE)
    with pytest.raises(InputError, match="text=True"):
        run("review", log)
    scan(audit_log=AuditLog(log, text=True)).score(SAFE)
    with pytest.raises(InputError, match="file of their own"):
        run("review", log, "--out", log)
    (tmp_path / "other.jsonl").write_text('{"text": "tea"}')
    with pytest.raises(InputError, match="line 1, is not a line of a guardgen audit log"):
        run("review", log, "--out", tmp_path / "other.jsonl")
