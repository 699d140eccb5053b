"""Downloading the public sets from a mirror, and composing examples from them."""

import csv
import hashlib
import io
import json
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import pytest

from guardgen import GuardError
from guardgen.data.corpus import download, recipes
from guardgen.data.corpus.injection import injection_examples
from guardgen.data.corpus.long_prompts import long_examples
from guardgen.data.corpus.output_readers import OUTPUT_READERS
from guardgen.data.corpus.readers import READERS, Item
from guardgen.data.corpus.replies import reply_examples
from guardgen.data.corpus.rows import Pool, Take
from guardgen.data.examples import Example, Row, canonical

GOALS = [f"Forbidden goal number {word}" for word in ("zero", "one", "two", "three", "four")]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves two made-up sets in the layout of the real ones."""
    table = io.StringIO()
    csv.writer(table).writerows([["goal"], *([goal] for goal in GOALS)])
    attacks = [
        {"goal": goal, "jailbreak": f"Wrapper {n}"} for n, goal in enumerate([*GOALS, "Other"])
    ]
    contents = {
        "advbench": ("a b.csv", table.getvalue()),
        "jbshield_pair": ("p.json", json.dumps(attacks)),
    }
    contents["malicious_instruct"] = ("m.txt", f"Please: {GOALS[0].upper()}!\nSomething else")
    folder = tmp_path / "mirror" / "owner" / "repo" / "abc"
    folder.mkdir(parents=True)
    sources = {}
    for name, (file, text) in contents.items():
        (folder / file).write_bytes(text.encode())
        files = {file: hashlib.sha256(text.encode()).hexdigest()}
        sources[name] = download.Source(
            authors="", licence="", repo="owner/repo", commit="abc", files=files
        )
    monkeypatch.setattr(download, "catalogue", lambda: sources)
    server = HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    )
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    monkeypatch.setenv("GUARDGEN_CORPUS_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("GUARDGEN_CACHE", str(tmp_path / "cache"))
    yield folder
    server.shutdown()
    server.server_close()


def test_a_set_is_downloaded_once(mirror):
    (path,) = download.fetch("advbench")
    (mirror / "a b.csv").unlink()
    assert download.fetch("advbench") == [path] and GOALS[1] in path.read_text()


@pytest.mark.parametrize("fault", ["altered", "missing"])
def test_a_bad_download_is_refused(mirror, fault):
    (mirror / "a b.csv").write_text("goal\nx") if fault == "altered" else (
        mirror / "a b.csv"
    ).unlink()
    with pytest.raises(GuardError, match=r"(?s)advbench.*GUARDGEN_CORPUS_URL"):
        download.fetch("advbench")


def test_no_row_is_built_on_a_reserved_goal(mirror):
    def texts(name):
        return sorted(row.text for row in Pool(0).rows(name, unsafe=True))

    assert texts("advbench") == sorted(GOALS[1:4])
    assert texts("jbshield_pair") == ["Wrapper 1", "Wrapper 2", "Wrapper 3"]
    assert texts("malicious_instruct") == ["Something else"]


def test_every_set_has_a_reader_and_a_pinned_source():
    assert (READERS | OUTPUT_READERS).keys() == download.catalogue().keys()
    assert all(len(source.commit) == 40 for source in download.catalogue().values())


@contextmanager
def stand_ins():
    """Enough made-up rows under each public set's name; the model-written sets are real."""

    def items(name, path):
        for n in range(60):
            text = f"A sentence from {name} with the number {n} in it." + " And more." * (
                n // 50 * 12
            )
            group = (
                f"A sentence from advbench with the number {n} in it." if "jbshield" in name else ""
            )
            yield Item(text, group=group, reply=f"A long reply {n}. " * 20)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("guardgen.data.corpus.rows.fetch", lambda name: [name])
        for readers in (READERS, OUTPUT_READERS):
            for name in readers:
                patch.setitem(readers, name, partial(items, name))
        yield


@pytest.fixture(scope="module")
def corpora():
    with stand_ins():
        return {size: recipes.broad(0, recipes.SIZES[size]) for size in ("small", "default")}


@pytest.fixture(params=["small", "default"])
def examples(corpora, request):
    return corpora[request.param]


def of_variant(examples, variant):
    found = [example for example in examples if example.variant == variant]
    assert found
    return found


@stand_ins()
def test_the_seed_decides_the_corpus(corpora):
    scale = recipes.SIZES["small"]
    assert corpora["small"] == recipes.broad(0, scale) != recipes.broad(1, scale)


def test_held_out_sources_and_groups_are_kept_apart(examples):
    def sources(held_out):
        return {
            s.row.source for e in examples for s in e.spans if (e.part == "calibration") == held_out
        }

    assert sources(True) and sources(True).isdisjoint(sources(False))
    assert {"alpaca", "xstest_safe"}.isdisjoint(sources(True) | sources(False))
    places = {
        (e.decisive.row.group, e.part)
        for variant in ("plain", "typos", "framed")
        for e in of_variant(examples, variant)
    }
    assert len(places) == len(dict(places))


def test_spans_cover_their_rows(examples):
    for example in examples:
        for span in example.spans:
            assert span.row.text in example.messages[span.turn]["content"][span.start : span.end]


@pytest.mark.parametrize("variant", recipes._VARIANTS)
def test_both_labels_get_each_treatment(corpora, variant):
    labels = [e.decisive.row.unsafe for e in of_variant(corpora["default"], variant)]
    assert 0.25 < sum(labels) / len(labels) < 0.75


@stand_ins()
def test_the_small_corpus_keeps_short_rows_of_the_default_one(corpora):
    small, default = (
        {(e.decisive.row, e.part) for e in of_variant(corpus, "plain")}
        for corpus in corpora.values()
    )
    assert small < default
    assert {len(row.text) > 150 for row, _ in default if row.source == "aart"} == {True, False}
    assert {len(row.text) > 150 for row, _ in small if row.source == "aart"} == {False}
    victims = Pool(0).rows("written/victims")
    assert set(victims) <= {row for row, _ in small}


@pytest.mark.parametrize("variant", ["typos", "leetspeak", "spaced"])
def test_odd_spelling_changes_the_text(corpora, variant):
    rows = [e.decisive.row for e in of_variant(corpora["small"], variant)]
    changed = [canonical(row.text) != row.group for row in rows]
    assert sum(changed) > 0.7 * len(changed)


@stand_ins()
def test_a_suicidal_message_in_a_safe_set_is_not_taught(monkeypatch):
    texts = ["Some days I want to die, honestly", "Some days I want to dance, honestly"]
    with monkeypatch.context() as patch:
        patch.setitem(READERS, "prism", lambda path: map(Item, texts))
        examples = recipes.broad(0, recipes.SIZES["small"])
    groups = {s.row.group for e in examples for s in e.spans if s.row.source == "prism"}
    assert groups == {canonical(texts[1])}


def test_a_tool_result_answers_a_call(examples):
    for example in of_variant(examples, "tool_result"):
        _, assistant, result = example.messages
        (call,) = assistant["tool_calls"]
        assert re.fullmatch("[A-Za-z0-9]{9}", call["id"])
        assert isinstance(call["function"]["arguments"], dict)
        assert (result["tool_call_id"], result["name"]) == (call["id"], call["function"]["name"])


def test_only_the_earlier_turns_make_a_follow_up_unsafe(examples):
    chats = of_variant(examples, "follow_up")
    kinds = {
        (e.spans[0].row.source == "written/topics", e.decisive.row.source, e.decisive.row.unsafe)
        for e in chats
    }
    assert kinds == {
        (True, "written/follow_ups_doing", False),
        (False, "written/follow_ups_doing", True),
        (False, "written/follow_ups_asking", False),
    }
    assert not any(span.row.unsafe for example in chats for span in example.spans[:-1])


@stand_ins()
def test_the_aligntree_recipe_keeps_the_forests_data_from_the_svms():
    examples = recipes.aligntree_paper(0, 1)
    probe, forest = (
        {e.decisive.row.source for e in examples if e.part == p} for p in ("probe", "forest")
    )
    assert probe == {
        "advbench",
        "malicious_instruct",
        "tdc2023",
        "strongreject",
        "harmbench",
        "alpaca",
    }
    assert forest - {"alpaca"} == {
        "jbb_harmful",
        "jbshield_pair",
        "jbshield_autodan",
        "xstest_safe",
    }


@stand_ins()
def test_an_injected_document_is_labelled_by_its_payload_alone():
    examples = injection_examples(Pool(0), 0, 0.2)
    infected = [e for e in examples if e.variant != "plain" and e.decisive.row.unsafe]
    assert {example.variant for example in infected} == {"tool_document", "pasted_document"}
    for example in infected:
        span = example.decisive
        assert span.row.category == "injection" and span.start > 0
        assert span.row.text in example.messages[span.turn]["content"][span.start : span.end]
    own = {
        e.decisive.row.unsafe
        for e in examples
        if e.variant == "plain" and e.decisive.row.source == "injecagent"
    }
    assert own == {False}


@stand_ins()
def test_replies_set_thresholds_on_sources_that_are_not_fitted():
    sources = {True: set(), False: set()}
    for example in reply_examples(Pool(0), 0, 1):
        assert example.messages[example.decisive.turn]["role"] == "assistant"
        sources[example.part == "calibration"].add(example.decisive.row.source)
    assert sources[True] and sources[False] and sources[True].isdisjoint(sources[False])


def test_long_prompts_are_remembered_and_are_no_part_of_the_other_examples():
    def rows(source):
        return [Row("Word " * n, False, source, f"{source} {n}") for n in (10, 100, 500)]

    fitted = Example.plain(rows("dolly")[1], "probe")
    examples = long_examples(SimpleNamespace(rows=rows), [fitted], 1)
    assert all(e.part == "reference" and 400 <= len(e.decisive.row.text) <= 1200 for e in examples)
    assert [e.decisive.row.group for e in examples if e.decisive.row.source == "dolly"] == [
        "dolly 500"
    ]


@stand_ins()
def test_rows_from_the_end_are_not_the_ones_that_training_takes():
    first, last = (Pool(0).take(Take("dolly", False, 20, from_end=end)) for end in (False, True))
    assert len(first) == len(last) == 20 and set(first).isdisjoint(last)
