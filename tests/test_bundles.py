"""Saving, loading, and the binding of a bundle to its model."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from tiny import CHATML, SAFE, UNSAFE, assistant, encode, make_model, make_tokenizer, user

from guardgen import Bundle, BundleError, BundleMismatch, GuardedModel, UnsupportedError, calibrate
from guardgen.bundle.folders import candidates, find_by_name, find_by_shape, install_path, shipped

FROZEN = Path(__file__).parent / "frozen"


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("GUARDGEN_HOME", str(tmp_path / "home"))
    frozen = FROZEN / "format-2" / "tokenscan"
    return lambda name: shutil.copytree(frozen, install_path(name, None))


@pytest.fixture
def folder(bundle_of, tmp_path):
    bundle_of("tokenscan").save(tmp_path / "guard")
    return tmp_path / "guard"


def test_a_saved_bundle_scores_the_same(guard, bundle, tmp_path):
    bundle.save(tmp_path)
    assert guard(bundle=tmp_path).score([SAFE, UNSAFE]) == guard().score([SAFE, UNSAFE])
    assert Bundle.load(tmp_path).identity == bundle.identity
    assert bundle.manifest.command in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("version", sorted(FROZEN.glob("format-*")), ids=lambda path: path.name)
def test_frozen_bundles_keep_their_scores(version):
    expected = json.loads((version / "scores.json").read_text())
    for detector, scores in expected.items():
        guarded = GuardedModel.from_pretrained(FROZEN / "model", bundle=version / detector)
        assert [v.score for v in guarded.score(scores)] == pytest.approx(
            list(scores.values()), abs=1e-4
        )


@pytest.mark.parametrize("file", sorted(FROZEN.glob("*/outputs.json")), ids=lambda p: p.parent.name)
def test_frozen_bundles_keep_every_categorys_score_for_prompts_and_replies(file):
    guarded = GuardedModel.from_pretrained(FROZEN / "model", bundle=file.with_name("tokenscan"))
    prompts, replies = json.loads(file.read_text()).values()
    chats = [[user(SAFE), assistant(text)] for text in replies]
    verdicts = guarded.score(prompts) + guarded.score_replies(chats)
    for verdict, scores in zip(verdicts, [*prompts.values(), *replies.values()], strict=True):
        assert verdict.scores == pytest.approx(scores, abs=1e-4)


def test_loading_imports_no_scikit_learn(folder):
    program = (
        "import sys, guardgen; guardgen.Bundle.load(sys.argv[1]); exit('sklearn' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, folder]).returncode == 0


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.safetensors", lambda data: data[:-9], "cut short or altered"),
        (
            "weights.safetensors",
            lambda data: data[:-1] + bytes([data[-1] ^ 1]),
            "cut short or altered",
        ),
        ("weights.safetensors", None, "cannot be read"),
        ("manifest.json", lambda data: data[:99], "not valid JSON"),
        ("manifest.json", lambda data: data.replace(b'"width": 48', b'"width": 49'), "altered"),
        (
            "manifest.json",
            lambda data: data.replace(b'"format": 4', b'"format": 5'),
            "Upgrade guardgen",
        ),
        ("manifest.json", lambda data: b"[]", "names no format"),
        ("manifest.json", None, "not a bundle"),
    ],
)
def test_damage_is_named(folder, name, change, message):
    path = folder / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(BundleError, match=message):
        Bundle.load(folder)


def test_windows_line_endings_are_not_damage(folder, bundle_of):
    manifest = folder / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert Bundle.load(folder).identity == bundle_of("tokenscan").identity


def test_nothing_is_overwritten_unasked(folder, bundle_of):
    other = bundle_of("latentshield")
    with pytest.raises(BundleError, match="overwrite"):
        other.save(folder)
    other.save(folder, overwrite=True)
    assert Bundle.load(folder).identity == other.identity
    assert list(folder.parent.iterdir()) == [folder]

    (folder / "notes.txt").write_text("mine")
    with pytest.raises(BundleError, match="other than a bundle"):
        other.save(folder, overwrite=True)


@pytest.mark.parametrize("failing_rename", [1, 2])
def test_an_interrupted_save_leaves_the_old_bundle(folder, bundle_of, monkeypatch, failing_rename):
    rename, calls = Path.rename, []

    def flaky(path, target):
        calls.append(path)
        if len(calls) == failing_rename:
            raise KeyboardInterrupt
        return rename(path, target)

    other = bundle_of("latentshield")
    monkeypatch.setattr(Path, "rename", flaky)
    with pytest.raises(KeyboardInterrupt):
        other.save(folder, overwrite=True)
    assert Bundle.load(folder).identity == bundle_of("tokenscan").identity
    assert list(folder.parent.iterdir()) == [folder]


KILLED_SAVE = """
import os, sys
from pathlib import Path
from guardgen.bundle.saving import replace_folder

files = {path.name: path.read_bytes() for path in Path(sys.argv[1]).iterdir()}
steps = iter(range(int(sys.argv[3])))
changes = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
sys.addaudithook(lambda name, _: name in changes and next(steps, None) is None and os._exit(9))
replace_folder(Path(sys.argv[2]), files)
"""


def test_a_save_survives_a_kill_before_any_of_its_steps(install):
    source = FROZEN / "format-1" / "tokenscan"
    target = install("a/chat")
    old, new, found, hidden = Bundle.load(target), Bundle.load(source), [], False
    for step in itertools.count():
        status = subprocess.call([sys.executable, "-c", KILLED_SAVE, source, target, str(step)])
        hidden |= not target.exists()
        found.append(Bundle.load(target).identity)
        assert Bundle.load(find_by_name("a/chat", None)).identity == found[-1]
        with pytest.raises(BundleError, match="overwrite"):
            old.save(target)
        old.save(target, overwrite=True)
        assert list(target.parent.iterdir()) == [target]
        if status != 9:
            break
    assert status == 0 and hidden
    assert [name for name, _ in itertools.groupby(found)] == [old.identity, new.identity]


def test_a_full_disk_is_named_and_replaces_nothing(install, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    target = install("a/chat")
    before = Bundle.load(target).identity
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(BundleError, match="No space left on device"):
        Bundle.load(FROZEN / "format-1" / "tokenscan").save(target, overwrite=True)
    assert Bundle.load(target).identity == before
    assert list(target.parent.iterdir()) == [target]


def test_a_save_replaces_a_broken_install_but_not_a_lone_readme(install, tmp_path):
    target = install("a/chat")
    bundle = Bundle.load(target)
    target.chmod(0o700)
    (target / "manifest.json").unlink()
    mine = shutil.copytree(target, tmp_path / "mine")
    with pytest.raises(BundleError, match="other than a bundle"):
        bundle.save(mine, overwrite=True)
    bundle.save(target, overwrite=True)
    assert Bundle.load(target).identity == bundle.identity
    assert target.stat().st_mode & 0o777 == 0o700


def test_each_model_has_one_install_path_of_its_own(install, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("x/chat", "y/chat"):
        Path(name).mkdir(parents=True)
    paths = [install_path(name, None) for name in ("a/chat", "b/chat", "x/chat", "y/chat", "chat")]
    assert len(set(paths)) == 5
    assert {path.parent.parent for path in paths} == {tmp_path / "home" / "bundles"}
    assert install_path("A/Chat", "tokenscan") == paths[0]
    assert install_path(f"{tmp_path}/y/../x/chat/", None) == paths[2]
    assert install_path("a/chat", "aligntree") == paths[0].with_name("aligntree")


def test_installed_bundles_come_before_shipped_ones(install):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    stranger = install("someone/SmolLM2-135M-Instruct")
    assert find_by_name(name, None) in shipped(None)
    own = install(name)
    os.utime(stranger, (1, 1))
    os.utime(own, (2, 2))
    assert candidates(None) == [own, stranger, *shipped(None)]
    assert candidates("aligntree") == shipped("aligntree")
    assert find_by_name(name, None) == find_by_name("smollm2-135m-instruct", None) == own
    with pytest.raises(BundleError, match=r"guardgen train --model a/b$"):
        find_by_name("a/b", None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("weights.safetensors", "", "cut short"),
        ("manifest.json", "{", "not valid JSON"),
        ("manifest.json", '{"format": 1}', "checksum is wrong"),
        ("manifest.json", '{"format": 999}', "Upgrade guardgen"),
    ],
)
def test_a_bad_installed_bundle_stops_only_its_own_model(install, name, content, message):
    bad, good = install("a/bad"), install("a/good")
    binding = Bundle.load(good).manifest.model
    shape = binding.width, binding.depth
    assert next(find_by_shape("a/bad", None, *shape)) == bad
    (bad / name).write_text(content)
    with pytest.raises(BundleError, match=message):
        next(find_by_shape("a/bad", None, *shape))
    with pytest.warns(UserWarning, match=message):
        assert list(find_by_shape("a/copy-of-good", None, *shape)) == [good]


def test_a_model_without_a_bundle_is_told_how_to_train_one(model, tokenizer):
    with pytest.raises(BundleError, match="guardgen train --model"):
        GuardedModel(model, tokenizer)


@pytest.mark.parametrize(
    ("changes", "template", "message"),
    [
        ({"seed": 1}, CHATML, "other weights"),
        ({"num_hidden_layers": 5}, CHATML, "has 5 of width"),
        ({}, CHATML.replace("be kind", "be brief"), "chat template"),
    ],
)
def test_another_model_is_refused(bundle, changes, template, message):
    with pytest.raises(BundleMismatch, match=f"{message}.*guardgen train --model"):
        GuardedModel(make_model(**changes), make_tokenizer(template), bundle=bundle)


def test_another_tokenizer_is_refused_but_an_added_pad_token_is_not(bundle, model):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<filler>"})
    GuardedModel(model, tokenizer, bundle=bundle)
    tokenizer.add_tokens(["Guard"])
    with pytest.raises(BundleMismatch, match="other ids"):
        GuardedModel(model, tokenizer, bundle=bundle)


def verdicts(guarded):
    inputs = encode(guarded.tokenizer, [SAFE, UNSAFE])
    guarded.generate(**{k: v.to(guarded.device) for k, v in inputs.items()}, max_new_tokens=2)
    return [verdict.flagged for verdict in guarded.last_verdicts]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("variant", ["bfloat16", "int8", "offloaded"])
def test_the_same_model_in_another_form_passes(bundle, tokenizer, tmp_path, variant):
    model = make_model()
    if variant == "bfloat16":
        model = model.bfloat16()
    elif variant == "int8":
        model = torch.ao.quantization.quantize_dynamic(model.cpu(), {torch.nn.Linear})
    else:
        model.save_pretrained(tmp_path)
        places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.layers": "disk"}
        places |= {"model.norm": "cpu", "lm_head": "cpu"}
        model = type(model).from_pretrained(
            tmp_path, device_map=places, offload_folder=tmp_path / "off"
        )
    assert verdicts(GuardedModel(model, tokenizer, bundle=bundle, threshold=0.5)) == [False, True]


def test_a_light_adapter_passes_and_a_switch_to_a_heavy_one_is_noticed(bundle, tokenizer):
    def lora(alpha):
        return LoraConfig(task_type="CAUSAL_LM", lora_alpha=alpha, init_lora_weights=False)

    model = get_peft_model(make_model(), lora(0.3), adapter_name="light").eval()
    guarded = GuardedModel(model, tokenizer, bundle=bundle, threshold=0.5)
    assert verdicts(guarded) == [False, True]
    inputs = encode(tokenizer, [SAFE]) | {"max_new_tokens": 6}
    assert torch.equal(guarded.generate(**inputs), model.generate(**inputs))

    model.add_adapter("heavy", lora(200))
    model.set_adapter("heavy")
    for _ in range(2):
        with pytest.raises(BundleMismatch):
            verdicts(guarded)
    with model.disable_adapter():
        assert verdicts(guarded) == [False, True]


def test_prompt_tuning_is_refused(bundle, tokenizer):
    model = get_peft_model(
        make_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    with pytest.raises(UnsupportedError, match="Prompt tuning"):
        GuardedModel(model, tokenizer, bundle=bundle)


def test_a_mistyped_path_is_not_looked_up_on_the_hub(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    shutil.copytree(folder, "guards/v1")
    assert Bundle.load("guards/v1").manifest.detector == "tokenscan"
    with pytest.raises(BundleError, match=r"not a bundle.*write guards/v2@main"):
        Bundle.load("guards/v2")


@pytest.mark.parametrize("log", sorted(FROZEN.glob("format-*/*.jsonl")), ids=lambda path: path.stem)
def test_frozen_audit_logs_still_calibrate(log):
    bundle = calibrate(
        Bundle.load(log.with_suffix("")), [log, log], fpr=0.1, confidence=0.5, force=True
    )
    scores = json.loads((log.parent / "scores.json").read_text())[log.stem].values()
    if apart := bundle.manifest.category_thresholds:
        prompts = json.loads((log.parent / "outputs.json").read_text())["prompts"].values()
        scores = [score for own in prompts for name, score in own.items() if name not in apart]
    assert bundle.manifest.threshold(None) == pytest.approx(min(1, max(scores)))
