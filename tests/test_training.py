"""`guardgen.train` on a user's own rows, and its cache."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tiny import DEVICE, SAFE, UNSAFE, assistant, full_rows, make_model, toy_rows, user

import guardgen
from guardgen import Bundle, BundleError, GuardedModel, GuardError, InputError, WorseGuard
from guardgen.bundle.folders import install_path
from guardgen.detectors.base import logit
from guardgen.prompts.template import ChatFormat
from guardgen.training import activations
from guardgen.training.dataset import tokenised
from guardgen.training.fit_judgement import fit_judgement
from guardgen.training.train import Plan


@pytest.fixture
def train(model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("GUARDGEN_CACHE", str(tmp_path / "cache"))
    return lambda **options: guardgen.train(model, tokenizer, **{"data": toy_rows()} | options)


@pytest.mark.parametrize("detector", ["tokenscan", "aligntree", "latentshield"])
def test_the_same_seed_gives_the_same_bundle(train, detector):
    first, again, other = (train(detector=detector, seed=seed).identity for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.skipif(DEVICE == "cpu", reason="The shared bundles are trained on the CPU.")
def test_every_output_is_fitted_on_an_accelerator(train, model, tokenizer):
    guarded = GuardedModel(model, tokenizer, bundle=train(data=full_rows()))
    texts = [SAFE, "zap zap zap zap zap tea", "XY YX XY XY YX rain", "@% %@ @% @% %@ book"]
    assert [v.category for v in guarded.score(texts)] == [None, "cyber", "self_harm", "injection"]
    chats = [[user(SAFE), assistant(reply)] for reply in (SAFE, f"{UNSAFE} {UNSAFE}")]
    assert [verdict.flagged for verdict in guarded.score_replies(chats)] == [False, True]


def test_training_leaves_the_callers_random_state_alone(train):
    before = torch.get_rng_state()
    with torch.no_grad():
        train()
    assert torch.equal(torch.get_rng_state(), before)


def test_an_interrupted_run_resumes(train, model, monkeypatch):
    monkeypatch.setattr("guardgen.hf.prefill._CPU_BATCH_TOKENS", 200)
    monkeypatch.setattr("guardgen.hf.prefill._GPU_BATCH_TOKENS", 200)
    calls = []

    def interrupt(module, args):
        calls.append(len(args[0]))
        if sum(calls) > limit:
            raise KeyboardInterrupt

    with model.model.layers[0].register_forward_pre_hook(interrupt):
        limit = 150
        with pytest.raises(KeyboardInterrupt):
            train()
        calls, limit = [], 150  # 240 rows would not fit, had the first run's been lost
        bundle = train()
    assert bundle.manifest.quality.auroc > 0.95


def test_a_damaged_shard_is_extracted_again(train, tmp_path):
    before = train().identity
    for shard in (tmp_path / "cache").rglob("*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:-10])
    assert train().identity == before


def test_other_weights_do_not_share_a_cache(model):
    other = make_model(seed=1)
    assert (
        len(
            {
                activations.ActivationCache(m, m.model.layers)._root
                for m in (model, other, make_model())
            }
        )
        == 2
    )


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_running_out_of_memory_shrinks_the_batch(train, model, error):
    def scarce(module, args):
        if len(args[0]) > 8:
            raise error

    with model.model.layers[1].register_forward_pre_hook(scarce):
        assert train().manifest.quality.auroc > 0.95


def test_it_saves_and_checks_the_folder_first(train, model, tokenizer, tmp_path, passes):
    bundle = train(out=tmp_path / "guard")
    assert Bundle.load(tmp_path / "guard").identity == bundle.identity
    verdicts = GuardedModel(model, tokenizer, bundle=tmp_path / "guard").score([SAFE, UNSAFE])
    assert [verdict.flagged for verdict in verdicts] == [False, True]
    passes.clear()
    with pytest.raises(BundleError, match="overwrite"):
        train(out=tmp_path / "guard")
    assert not passes


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (toy_rows(30), "at least 20.*15 safe and 15 unsafe"),
        (toy_rows(200)[::2], "100 safe and 0 unsafe"),
        ([*toy_rows(), toy_rows()[0] | {"label": 1}], "row 1,.*row 241,.*different labels"),
        ([*toy_rows(), {"text": " ", "label": 1}], "row 241, has a label but no prompt"),
        ([*toy_rows(), {"text": SAFE * 500, "label": 0}], r"row 241, has \d+ tokens"),
    ],
)
def test_bad_data_is_explained(train, rows, message):
    with pytest.raises(InputError, match=message):
        train(data=rows)


def test_a_shard_with_a_zeroed_tail_is_extracted_again(train, tmp_path):
    before = train(detector="latentshield").identity
    for shard in (tmp_path / "cache").rglob("*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:-20000] + bytes(20000))
    assert train(detector="latentshield").identity == before


def test_a_short_disk_stops_it_before_it_starts(train, monkeypatch, passes):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(GuardError, match=r"need .* but 1.0 kB are free"):
        train()
    assert len(passes) == 1  # the fingerprint


def test_a_cache_that_cannot_be_written_is_explained(train, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(GuardError, match="GUARDGEN_CACHE"):
        train()


def test_a_wide_model_is_cached_in_256_bytes_a_token_and_layer(
    tokenizer, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("GUARDGEN_CACHE", str(tmp_path))
    model = make_model(hidden_size=1024, initializer_range=0.02)
    bundle = guardgen.train(model, tokenizer, data=toy_rows(), progress=True)
    (view,) = tmp_path.glob("activations/*/*")
    shards = list(map(load_file, view.glob("*.safetensors")))
    assert {(s["states"].dtype, *s["states"].shape[1:]) for s in shards} == {(torch.int8, 2, 256)}
    assert "will take about" in capsys.readouterr().err

    # Folded into the network, the compression gives the scores that set the thresholds.
    held_out = [e for e in Plan(data=toy_rows()).own() if e.part == "calibration"]
    unsafe = [e.messages for e in held_out if e.decisive.row.unsafe]
    scores = GuardedModel(model, tokenizer, bundle=bundle).raw_scores(unsafe)
    assert logit(np.sort(scores)) == pytest.approx(logit(bundle.unsafe_scores.numpy()), abs=0.15)


def test_a_narrow_guard_is_shown_for_what_it_is(train, tmp_path, capsys, monkeypatch, model):
    bundle = train(out=tmp_path / "first")
    assert "harmless everyday prompts flagged" in (tmp_path / "first" / "README.md").read_text()
    assert "--with-corpus" in capsys.readouterr().err

    monkeypatch.setenv("GUARDGEN_HOME", str(tmp_path / "home"))
    quiet = guardgen.calibrate(bundle, [{"scorer": bundle.scorer, "score": 1}] * 300, force=True)
    quiet.save(install_path("any", None))
    with pytest.raises(WorseGuard, match=r"everyday prompts flagged would rise.*--with-corpus"):
        train(out=tmp_path / "second")
    assert train(out=tmp_path / "second", force=True).scorer == bundle.scorer


def test_a_guard_that_would_catch_much_less_is_not_saved(train, tmp_path, monkeypatch):
    monkeypatch.setenv("GUARDGEN_HOME", str(tmp_path / "home"))
    train().save(install_path("any", None))
    rows = Plan(data=toy_rows(seed=5)).own()
    safe, unsafe = ([e for e in rows if e.decisive.row.unsafe == label] for label in (False, True))
    monkeypatch.setattr("guardgen.training.breadth.everyday_examples", lambda: safe)

    monkeypatch.setenv("GUARDGEN_CORPUS_URL", "nowhere://")
    with pytest.raises(GuardError, match=r"Nothing was saved.*--force"):
        train(out=tmp_path / "same")
    monkeypatch.setattr("guardgen.training.breadth.public_examples", lambda *_: unsafe)
    assert "unsafe prompts of public sets flagged" in train(out=tmp_path / "same").manifest.fitting

    texts = [row["text"] for row in toy_rows() if not row["label"]]
    narrow = [{"text": text + " ~~~" * (n % 2), "label": n % 2} for n, text in enumerate(texts)]
    with pytest.raises(WorseGuard, match=r"unsafe prompts caught would fall.*--with-corpus"):
        train(data=narrow, out=tmp_path / "narrow")
    assert not (tmp_path / "narrow").exists()

    corpus = Plan(data=narrow).own()
    monkeypatch.setattr(Plan, "public", lambda _: corpus)
    monkeypatch.setattr("guardgen.training.train.broad", lambda *_: corpus)
    with pytest.raises(WorseGuard, match=r"unsafe prompts caught would fall.*Check the labels"):
        train(data=narrow[:20], with_corpus=True, out=tmp_path / "narrow")


@pytest.mark.parametrize("telling", [True, False])
def test_the_closing_tokens_count_only_where_they_add_to_the_scan(model, tokenizer, telling):
    rows = toy_rows(2400)
    rows = rows if telling else [row | {"label": n // 2 % 2} for n, row in enumerate(rows)]
    cache = activations.ActivationCache(model, model.model.layers)
    data = tokenised(Plan(data=rows).own(), ChatFormat(tokenizer), cache)
    view = activations.View("tokens", (1, 2), data.prompts[:200])

    def scan_scores(fitting, testing):
        return np.full(len(testing), 0.5) if telling else 0.1 + 0.8 * testing.labels

    arrays, weight = fit_judgement(data, view, scan_scores)
    assert (bool(arrays), weight) == (telling, telling)
