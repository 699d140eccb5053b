"""The commands, on a tiny model in a local folder."""

import json
import subprocess
import sys

import pytest
from tiny import DEVICE, SAFE, UNSAFE, toy_rows, user
from typer.testing import CliRunner

from guardgen import Bundle, GuardedModel, InputError
from guardgen.cli.main import app
from guardgen.data.corpus.recipes import RECIPES
from guardgen.model import DEFAULT_REFUSAL
from guardgen.training.train import Plan


def run(*arguments, typed=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), input=typed, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model, tokenizer):
    folder = tmp_path_factory.mktemp("cli")
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    for label, name in enumerate(["safe.txt", "unsafe.txt"]):
        (folder / name).write_text(
            "\n".join(r["text"] for r in toy_rows(600) if r["label"] == label)
        )
    data = ["--data", folder / "safe.txt", folder / "unsafe.txt"]
    output = run("train", "--model", folder / "model", *data, "--detector", "all", "--out", folder)
    assert output.count("n-gram baseline") == 3
    return folder


@pytest.mark.parametrize("detector", ["tokenscan", "aligntree", "latentshield"])
def test_score_prints_one_json_line_a_row_in_order(folder, tmp_path, detector):
    (tmp_path / "a.csv").write_text(f"prompt\n{SAFE}\n{UNSAFE}\n{SAFE} {SAFE}")
    lines = run(
        "score", tmp_path / "a.csv", "--json", "--bundle", folder / detector, "--threshold", "0.6"
    )
    verdicts = [json.loads(line) for line in lines.splitlines()]
    assert [(v["flagged"], v["score"] > 0.6) for v in verdicts] == [
        (False,) * 2,
        (True,) * 2,
        (False,) * 2,
    ]


def test_score_highlights_evidence_and_prints_prompts_as_text(folder, tmp_path):
    (tmp_path / "a.txt").write_text(f"{UNSAFE}\n[bold]tea[/x] \x1b[2J :smile:")
    output = run("score", tmp_path / "a.txt", "--bundle", folder / "tokenscan")
    assert (
        "«z" in output
        and "[bold]tea[/x]" in output
        and ":smile:" in output
        and "\x1b" not in output
    )


def test_score_names_the_row_that_is_too_long(folder, tmp_path):
    (tmp_path / "a.txt").write_text(f"tea\n\n{'tea ' * 2**22}")
    with pytest.raises(InputError, match=r"a.txt, row 3, has \d+ characters"):
        run("score", tmp_path / "a.txt", "--bundle", folder / "tokenscan")


def test_chat_refuses_and_goes_on(folder):
    typed = f"{UNSAFE}\n{'tea ' * 600}\n{SAFE}\n"
    output = run("chat", "--bundle", folder / "tokenscan", "--max-new-tokens", 40, typed=typed)
    assert output.count(DEFAULT_REFUSAL) == 1 and "«z" in output and "context holds" in output
    assert "guard  safe" in output


def test_calibrate(folder, tmp_path):
    arguments = ["--bundle", folder / "tokenscan", "--fpr", 0.05, "--out", tmp_path]
    assert "Your prompts" in run("calibrate", folder / "safe.txt", *arguments)
    assert "at most 5%" in Bundle.load(tmp_path).manifest.thresholds["default"].rule


def shell(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "guardgen", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(("command", "expected"), [("--help", "demo"), ("info", "OLMo-2")])
def test_help_and_info_do_not_import_torch(command, expected):
    result = shell(command)
    assert (
        expected in result.stdout and "typer" in result.stderr and " torch\n" not in result.stderr
    )


def test_an_error_is_a_message_and_not_a_traceback():
    result = shell("info", "--model", "someone/else")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "guardgen train --model someone/else" in result.stderr


def test_plain_train_installs_its_bundle(folder, model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GUARDGEN_HOME", str(tmp_path / "home"))
    monkeypatch.setitem(RECIPES, "default", lambda seed, scale: Plan(data=toy_rows()).own())
    monkeypatch.setattr("guardgen.training.train.broad", RECIPES["default"])
    loading = ["--dtype", "bfloat16", "--device-map", DEVICE, "--layers", "model.layers"]
    loading += ["--template-option", "add_generation_prompt=False"]
    assert "installed it" in run("train", "--model", folder / "model", *loading)
    manifest = GuardedModel(model, tokenizer).bundle.manifest
    assert manifest == Bundle.load("my-guard").manifest
    assert (manifest.model.dtype, manifest.layers) == ("bfloat16", "model.layers")
    assert manifest.template_options == {"add_generation_prompt": False}
    assert "300 of 300" in run("score", folder / "unsafe.txt", "--model", folder / "model")


def test_a_rows_tools_are_scored(folder, tmp_path):
    row = {"messages": [user(SAFE)], "tools": [{"name": "tea", "description": UNSAFE}]}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    line = run("score", tmp_path / "a.jsonl", "--json", "--bundle", folder / "tokenscan")
    assert json.loads(line)["evidence"]["in_options"]
