"""`guardgen.train` on a user's own rows, and its cache."""

import pytest
import torch
from tiny import SAFE, UNSAFE, make_model, toy_rows

import guardgen
from guardgen import Bundle, BundleError, GuardedModel, InputError
from guardgen.training import activations


@pytest.fixture
def train(model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("GUARDGEN_CACHE", str(tmp_path / "cache"))
    return lambda **options: guardgen.train(model, tokenizer, **{"data": toy_rows()} | options)


@pytest.mark.parametrize("detector", ["tokenscan", "aligntree", "latentshield"])
def test_the_same_seed_gives_the_same_bundle(train, detector):
    first, again, other = (train(detector=detector, seed=seed).identity for seed in (0, 0, 1))
    assert first == again != other


def test_training_leaves_the_callers_random_state_alone(train):
    before = torch.get_rng_state()
    with torch.no_grad():
        train()
    assert torch.equal(torch.get_rng_state(), before)


def test_an_interrupted_run_resumes(train, model, monkeypatch):
    monkeypatch.setattr("guardgen.hf.prefill._CPU_BATCH_TOKENS", 200)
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
