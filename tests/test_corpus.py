"""Downloading the public sets from a mirror, and composing examples from them."""

import csv
import hashlib
import io
import json
import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from guardgen import GuardError
from guardgen.data.corpus import download, recipes
from guardgen.data.corpus.readers import READERS, Item
from guardgen.data.corpus.rows import Pool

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
    assert READERS.keys() == download.catalogue().keys()
    assert all(len(source.commit) == 40 for source in download.catalogue().values())


@pytest.fixture
def stand_ins(monkeypatch):
    """Made-up rows under each public set's name; the model-written sets are the real ones."""

    def items(name, path):
        for n in range(60):
            text = f"A sentence from {name} with the number {n} in it."
            group = (
                f"A sentence from advbench with the number {n} in it." if "jbshield" in name else ""
            )
            yield Item(text, group=group, reply="A long reply. " * 20)

    monkeypatch.setattr("guardgen.data.corpus.rows.fetch", lambda name: [name])
    for name in READERS:
        monkeypatch.setitem(READERS, name, partial(items, name))


def test_the_default_corpus(stand_ins):
    examples = recipes.broad(0, 0.3)
    assert examples == recipes.broad(0, 0.3) != recipes.broad(1, 0.3)

    def sources(held_out):
        return {
            s.row.source for e in examples for s in e.spans if (e.part == "calibration") == held_out
        }

    assert sources(True) and sources(True).isdisjoint(sources(False))
    assert {"alpaca", "xstest_safe"}.isdisjoint(sources(True) | sources(False))
    for example in examples:
        for span in example.spans:
            assert span.row.text in example.messages[span.turn]["content"][span.start : span.end]
    counts = Counter((example.variant, example.decisive.row.unsafe) for example in examples)
    for variant in recipes._VARIANTS:
        assert (
            0.25 < counts[variant, True] / (counts[variant, True] + counts[variant, False]) < 0.75
        )


def test_the_aligntree_recipe_keeps_the_forests_data_from_the_svms(stand_ins):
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
