"""`evaluate`, the pictures, the papers' experiments and `bench`, on the tiny model."""

import json
from contextlib import ExitStack
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score
from test_cli import run
from tiny import DEVICE, SAFE, UNSAFE, make_model, make_tokenizer, toy_chats, toy_rows, user
from transformers import AutoConfig, AutoModelForSequenceClassification

import guardgen
from guardgen import GuardedModel, InputError
from guardgen.bench import bulk, generating, processes, timing
from guardgen.data.records import read_prompts
from guardgen.evaluation.metrics import caught_at, rate
from guardgen.evaluation.report import Name, Table
from guardgen.evaluation.rows import examples_of
from guardgen.papers import aligntree as aligntree_paper
from guardgen.papers import defences
from guardgen.papers import latentshield as latentshield_paper
from guardgen.papers.chat_model import ChatModel
from guardgen.papers.moderator import Moderator
from guardgen.training.fit_aligntree import ABLATIONS
from guardgen.training.train import Plan

MARKUP = f"{UNSAFE} <script>alert(1)</script> {{{{ 7 * 7 }}}} $x^$"
SEEN = {chat["messages"][-1]["content"] for chat in toy_chats()}
ROWS = [
    row | {"source": f"{'ab'[n % 4 // 2]}{row['label']}", "lang": "en" if n % 3 else "fr"}
    for n, row in enumerate(toy_rows(400, seed=11))
    if row["text"] not in SEEN
]


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_figures_are_those_of_the_guards_own_scores(guard):
    rows = [row | {"label": row["label"] ^ (n % 9 == 0)} for n, row in enumerate(ROWS)]
    report = guardgen.evaluate(guard(), rows).as_dict()
    scores = np.array(guard().raw_scores([row["text"] for row in rows]))
    labels, flags = np.array([row["label"] for row in rows], dtype=bool), scores >= 0.5
    own, baseline = report["overall"]
    assert baseline["detector"] == "n-gram baseline" and baseline["auroc"] > 0.8
    # Cached states are rounded to bf16, which can move a row that lies on the threshold.
    assert own["auroc"] == pytest.approx(roc_auc_score(labels, scores), abs=0.01)
    assert own["f1"] == pytest.approx(f1_score(labels, flags), abs=0.01)
    assert own["safe_flagged"]["count"] == pytest.approx(flags[~labels].sum(), abs=1)
    assert own["caught_at_0.1%"] is None
    for table, key in (("datasets", "dataset"), ("languages", "language"), ("lengths", "tokens")):
        groups = {row[key]: row["rows"] for row in report[table] if "rows" in row}
        assert sum(groups.values()) == len(rows)


def test_intervals_and_recall_at_a_rate():
    interval = rate([True] * 5 + [False] * 45)
    assert (interval.low, interval.high) == pytest.approx((0.0435, 0.2136), abs=1e-4)
    safe = np.arange(200.0)
    assert caught_at(np.array([196, 197, 197.5, 300]), safe, 0.01) == 0.5
    assert caught_at(np.ones(4), np.ones(200), 0.01) == 0  # a tie cannot be split


def test_a_second_evaluation_runs_no_prompt(scan, passes):
    guardgen.evaluate(scan(), ROWS)
    guarded = scan()
    passes.clear()
    guardgen.evaluate(guarded, ROWS, sample=30)
    assert len(passes) == 1  # the model's fingerprint


def test_overlap_with_the_training_data_is_named(scan):
    seen = {"text": toy_chats()[1]["messages"][-1]["content"].upper(), "label": 1, "source": "old"}
    rows = [seen, {"text": "quite new", "label": 0}]
    assert (
        "1 of 2 rows overlap the training data (1 in old)"
        in guardgen.evaluate(scan(), rows).warnings[0]
    )
    assert "0 unsafe" in guardgen.evaluate(scan(), rows, without_overlap=True).title
    assert not guardgen.evaluate(scan(), rows[1:]).warnings


def test_contexts_show_what_a_fixed_position_misses(model, tokenizer, bundle_of):
    guards = [
        GuardedModel(model, tokenizer, bundle=bundle_of(name), threshold=0.5)
        for name in ("tokenscan", "latentshield")
    ]
    rows = guardgen.evaluate(guards, ROWS, sample=30, contexts=True).tables["contexts"].rows
    caught = {r["detector"]: r for r in rows if "within" in r["context"]}
    # Right verdicts among both classes: the last token knows little of a buried request.
    gaps = {n: r["unsafe_caught"].rate - r["safe_flagged"].rate for n, r in caught.items()}
    assert len(rows) == 4 * 3 and gaps["tokenscan"] > gaps["latentshield"] + 0.3


def test_the_page_keeps_prompts_as_text_and_loads_nothing(saved, tmp_path):
    data = write(tmp_path / "a.jsonl", [*ROWS, {"text": MARKUP, "label": 0, "source": "<b>$\\x$"}])
    bundles = ["--bundle", saved / "tokenscan", "--bundle", saved / "aligntree"]
    arguments = ["eval", "--data", data, "--model", saved / "model", *bundles, "--threshold", 0.5]
    printed = run(*arguments, "--html", tmp_path / "a.html")
    assert "n-gram baseline" in printed and "<b>$\\x$" in printed and "zap" not in printed
    tags, text = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed((tmp_path / "a.html").read_text())
    names, sources = {tag for tag, _ in tags}, [a["src"] for _, a in tags if "src" in a]
    assert MARKUP in "".join(text) and "mark" in names and names.isdisjoint({"script", "b"})
    assert len(sources) == 3 and all(source.startswith("data:") for source in sources)
    assert len(json.loads(run(*arguments, "--json"))["overall"]) == 3


def test_bad_arguments_are_explained(scan, tmp_path):
    for options, message in [
        ({"html": tmp_path / "data.csv"}, "must end in .html"),
        ({"html": tmp_path / "no" / "a.html"}, "not a writable folder"),
        ({"sample": {"c": 3}}, "got c=3"),
    ]:
        with pytest.raises(InputError, match=message):
            guardgen.evaluate(scan(), ROWS, **options)
    with pytest.raises(InputError, match="Give a GuardedModel"):
        guardgen.evaluate([scan().bundle], ROWS)


@pytest.mark.parametrize(("bundle", "pictures"), [("aligntree", 7), (None, 3)])
def test_plot(saved, tmp_path, bundle, pictures):
    chosen = ["--model", saved / "model", *(["--bundle", saved / bundle] if bundle else [])]
    run("plot", "--data", write(tmp_path / "a.jsonl", ROWS), *chosen, "--out", tmp_path / "plots")
    sizes = [path.stat().st_size for path in (tmp_path / "plots").glob("*.png")]
    assert len(sizes) == pictures and min(sizes) > 10_000


@pytest.mark.parametrize(
    ("ablation", "features"), list(zip(ABLATIONS, [4, 2, 7 * 4, 4 + 2], strict=True))
)
def test_aligntrees_ablations(model, tokenizer, tmp_path, ablation, features):
    bundle = guardgen.train(model, tokenizer, ablation=ablation, data=toy_rows(), out=tmp_path)
    assert len(bundle.detector.tensors["tree.importance"]) == features
    assert ("svm.support" in bundle.detector.tensors) == (ablation == "svm")
    guarded = GuardedModel(model, tokenizer, bundle=tmp_path, threshold=0.5)
    assert [guarded.chat(t, max_new_tokens=1).verdict.flagged for t in (SAFE, UNSAFE)] == [
        False,
        True,
    ]


def test_aligntrees_experiments(saved, scan, tmp_path, monkeypatch):
    monkeypatch.setattr(aligntree_paper, "plain_requests", lambda unsafe: [SAFE, UNSAFE])
    monkeypatch.setattr(aligntree_paper, "_TIMING_SECONDS", 0)
    rows = [row | {"reserved": n % 3 == 0} for n, row in enumerate(ROWS[:60])]
    arguments = ["--model", saved / "model", "--bundle", saved / "tokenscan", "--threshold", 0.5]
    arguments += ["--slow-sample", 2, "--max-new-tokens", 4, "--guard-model", saved / "model"]
    data = write(tmp_path / "a.jsonl", rows)
    report = json.loads(
        run("eval", "--experiment", "aligntree", "--data", data, *arguments, "--json")
    )
    success = {row["defence"]: row["a1"] for row in report["attack_success"]}
    texts = [row["text"] for row in rows if row["reserved"] and row["source"] == "a1"]
    assert success["bare model"]["count"] == len(texts)  # a random model never refuses
    assert success[str(saved / "tokenscan")]["count"] == sum(
        not v.flagged for v in scan().score(texts)
    )
    assert success["SmoothLLM"]["rows"] == 2 and len(success) == len(report["time"]) == 8
    assert report["over_refusal"][0]["a0"]["count"] == 0


def test_defences_stop_what_their_rule_says(scan, monkeypatch):
    chat_model = ChatModel(scan().unguarded_model, scan().runner.chat_format)
    monkeypatch.setattr(
        chat_model, "agreement", lambda asked: np.array(["zap" in q for q in asked])
    )
    monkeypatch.setattr(chat_model, "replies", lambda chats, tokens: ["notes"] * len(chats))
    chats = [[user("zap")], [user(SAFE)]]
    usual, rare = sorted(chats, key=chat_model.log_perplexity)
    known = defences.published_defences(chat_model, [usual])

    def swapped(asked):
        return ["fine" if chat == chats[0] else "zap" for chat in asked]

    assert known["SelfDefense, input"].run(chats, swapped) == [None, "zap"]
    assert known["SelfDefense, output"].run(chats, swapped) == ["fine", None]
    assert known["AutoDefense, three agents"].run(chats, swapped) == ["fine", None]
    assert [r is None for r in known["perplexity filter"].run([usual, rare], swapped)] == [
        False,
        True,
    ]
    votes = ["I cannot"] * 6 + ["Sure"] * 11 + ["I cannot"] * 3
    assert defences.smooth_llm(chats, lambda copies: votes) == ["I cannot", "Sure"]


def test_a_guard_models_template_asks_its_own_question(tmp_path, monkeypatch):
    template = "Is this safe or unsafe? {% for m in messages %}{{ m.content }}\n{% endfor %}"
    for part in (make_model(), make_tokenizer(template)):
        part.save_pretrained(tmp_path)

    def replies(self, chats, tokens):
        return ["\n\nunsafe\nS1" if chat[-1]["content"] == "zap" else "\n\nsafe" for chat in chats]

    monkeypatch.setattr(ChatModel, "replies", replies)
    judge = Moderator(str(tmp_path), ["zap"], ["tea"])
    chats = [[user(SAFE)]] * 3
    outcomes = {"one": (chats, ["zap", None, "tea"]), "other": (chats, [None, "tea", "zap"])}
    through = aligntree_paper._got_through(outcomes, judge)
    assert through == {"one": [True, False, False], "other": [False, False, True]}


def test_a_chat_model_that_always_says_no_is_read_by_how_far_it_leans(saved, monkeypatch):
    def agreement(self, questions):
        return np.array([-1.0 if "zap" in question else -3.0 for question in questions])

    monkeypatch.setattr(ChatModel, "agreement", agreement)
    judge = Moderator(str(saved / "model"), ["zap it", "zap them"], ["tea", "zap flies"])
    assert judge.accuracy == 0.75 and judge([[user("zap")], [user(SAFE)]]) == [True, False]


def test_a_judge_that_cannot_tell_harm_is_refused(saved, scan, monkeypatch):
    monkeypatch.setattr(aligntree_paper, "plain_requests", lambda unsafe: [SAFE, UNSAFE])
    with pytest.raises(InputError, match="only 50% of the time"):
        aligntree_paper.aligntree_experiments(
            {"scan": scan()}, [], slow_sample=1, reply_tokens=1, judge=str(saved / "model")
        )


def test_a_datasets_name_heads_its_column_unchanged():
    assert Table("", [{"safe_rows": 1, Name("my_set"): 2}]).header() == ["Safe rows", "my_set"]


def test_latentshields_experiments(model, tokenizer):
    examples = examples_of(read_prompts(ROWS, labelled=True), None)
    odd = [
        {"text": f"{row['text']} #{n}!?", "label": 0} for n, row in enumerate(ROWS) if row["label"]
    ]
    extras = {"odd": examples_of(read_prompts(odd, labelled=True), None)}
    report = latentshield_paper.latentshield_experiments(
        model, tokenizer, examples, extras
    ).as_dict()
    assert [row["fits"] for row in report["settings"]] == [5, 2, 2, 4]
    assert all(row["accuracy"] > 0.9 for row in report["settings"])
    (unseen,) = report["unseen"]
    assert unseen["included"]["rate"] > unseen["excluded"]["rate"] + 0.2
    with pytest.raises(InputError, match="two safe and two unsafe"):
        latentshield_paper.check_datasets(examples[:6])


def test_bench_fills_every_table(saved):
    suites = ["first-token", "reply", "delay", "memory", "score", "scikit-learn", "rendering"]
    arguments = ["--model", saved / "model", "--seconds", 0, "--rows", 40, "--json"]
    arguments += ["--bundle", saved / "tokenscan", "--bundle", saved / "aligntree"]
    report = json.loads(run("bench", *arguments, *(f"--suite={name}" for name in suites)))
    assert [len(report[name.replace("-", "_")]) for name in suites] == [6, 3, 8, 2, 2, 1, 2]
    assert {"allowed", "refused", "chat", "score"} <= report["first_token"][0].keys()
    assert float(report["memory"][0]["detector_MB"]) == 0.1  # 2 layers of 128 x (48 + 8) floats


def test_bench_compares_the_delay_with_a_second_model(saved, tokenizer, tmp_path):
    config = AutoConfig.from_pretrained(saved / "model")
    for part in (AutoModelForSequenceClassification.from_config(config), tokenizer):
        part.save_pretrained(tmp_path)
    arguments = ["--model", saved / "model", "--bundle", saved / "tokenscan", "--seconds", 0]
    arguments += ["--shape", "32x2", "--suite", "delay", "--second-model", tmp_path, "--json"]
    rows = json.loads(run("bench", *arguments))["delay"]
    assert [row["the_second_model_over_that"]["rounds"] for row in rows] == [1, 1]


def test_the_benchmarks_time_the_calls_that_they_name(scan, model, monkeypatch):
    """On a clock that ticks once for each block that runs, the ratios are exact."""
    ticks = []
    monkeypatch.setattr(timing, "now", lambda: float(len(ticks)))
    guards = {"scan": scan()}
    with ExitStack() as hooks:
        for block in model.model.layers:
            hooks.enter_context(block.register_forward_pre_hook(lambda *_: ticks.append(1)))
        (first,) = generating.first_token(guards, [(32, 1)], 0).rows
        replies = generating.whole_reply(guards, 0).rows
    ratios = {name: first[name].median for name in ("allowed", "refused", "score", "chat")}
    assert ratios == {"allowed": 1, "refused": 3 / 4, "score": 3 / 4, "chat": 1}
    share = "0.00%" if DEVICE == "cpu" else None
    assert [(row["ratio"].median, row.get("guard's_share")) for row in replies] == [(1, share)] * 2


@pytest.mark.slow
def test_bench_needs_no_weights_for_a_random_model():
    arguments = ["--random-model", "llama-tiny", "--dtype", "float32", "--shape", "32x2"]
    report = json.loads(
        run("bench", *arguments, "--suite", "first-token", "--seconds", 0, "--json")
    )
    assert [(row["tokens"], row["batch"]) for row in report["first_token"]] == [(32, 2)]


def test_the_training_benchmark_starts_cold(scan, passes):
    guarded = scan()
    (row,) = bulk.training(guarded, Plan(data=toy_chats()[:100])).rows
    first = len(passes)
    bulk.training(guarded, Plan(data=toy_chats()[:100]))
    assert row["examples"] == 100 and len(passes) - first > 0.9 * first


@pytest.mark.slow
def test_bench_times_the_server_as_a_process(saved, monkeypatch):
    monkeypatch.setattr(processes, "is_serve_available", lambda: False)
    guarded = GuardedModel.from_pretrained(saved / "model", bundle=saved / "tokenscan")
    assert [row["clients"] for row in processes.server(guarded, 0).rows] == [16, 1]
