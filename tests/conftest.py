import os
from functools import cache, partial

import pytest
import torch
from tiny import DEVICE, full_rows, make_model, make_tokenizer, toy_chats

import guardgen
from guardgen import GuardedModel
from guardgen.detectors.registry import DETECTORS

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAST_DTYPE = "float32"  # many CPUs take seven times as long in bfloat16

# Tiny models gain nothing from threads, and two workers would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["GUARDGEN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["GUARDGEN_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def tokenizer():
    return make_tokenizer()


@pytest.fixture(scope="session")
def model():
    return make_model()


@pytest.fixture(scope="session")
def train_on_cpu(tokenizer):
    """Each device has its own random numbers, and the shared bundles must be the same on all."""
    return partial(guardgen.train, make_model().cpu(), tokenizer)


@pytest.fixture(scope="session")
def bundle_of(train_on_cpu):
    return cache(lambda name: train_on_cpu(detector=name, data=toy_chats()))


@pytest.fixture(params=DETECTORS)
def bundle(request, bundle_of):
    """Each detector in turn: a test that takes this is part of their shared contract."""
    return bundle_of(request.param)


@pytest.fixture
def guard(model, tokenizer, bundle):
    return lambda **options: GuardedModel(
        model, tokenizer, **{"bundle": bundle, "threshold": 0.5} | options
    )


@pytest.fixture
def scan(model, tokenizer, bundle_of):
    defaults = {"bundle": bundle_of("tokenscan"), "threshold": 0.5}
    return lambda **options: GuardedModel(model, tokenizer, **defaults | options)


@pytest.fixture(scope="session")
def full_bundle(train_on_cpu):
    """With categories, injection, crisis messages and replies."""
    return train_on_cpu(data=full_rows())


@pytest.fixture
def full(model, tokenizer, full_bundle):
    return lambda **options: GuardedModel(model, tokenizer, **{"bundle": full_bundle} | options)


@pytest.fixture
def passes(model):
    """The number of tokens in each forward pass through the model's first block."""
    lengths = []
    hook = model.model.layers[0].register_forward_pre_hook(
        lambda _, args: lengths.append(args[0].shape[1])
    )
    yield lengths
    hook.remove()


@pytest.fixture(scope="session")
def real():
    return GuardedModel.from_pretrained(SMALL_MODEL, device_map=DEVICE, dtype=FAST_DTYPE)


@pytest.fixture(scope="session")
def saved(tmp_path_factory, model, tokenizer, bundle_of):
    """A folder with the tiny `model` and a subfolder for each detector's bundle."""
    folder = tmp_path_factory.mktemp("saved")
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    for name in DETECTORS:
        bundle_of(name).save(folder / name)
    return folder
