"""Follow docs/guide.md, block by block, on SmolLM2-135M."""

import re
import shlex
from pathlib import Path

import pytest
from conftest import FAST_DTYPE
from test_cli import run
from test_real_weights import HARMFUL

from guardgen import WorseGuard
from guardgen.hf.loading import load_model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def traffic(domain):
    return (ROOT / "benchmarks" / "domains" / f"{domain}.txt").read_text("utf-8").splitlines()


def test_monitor_calibrate_enforce_correct(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "guardgen.model.load_model",
        lambda name, **given: load_model(name, **given | {"dtype": FAST_DTYPE}),
    )
    guide = (ROOT / "docs" / "guide.md").read_text("utf-8")
    blocks, names = re.findall(r"```(python|sh)\n(.*?)```", guide, re.DOTALL), {}

    def next_step(typed=None):
        kind, code = blocks.pop(0)
        return exec(code, names) if kind == "python" else run(*shlex.split(code)[1:], typed=typed)

    def flagged(prompts):
        verdicts = names["guarded"].score(prompts)
        return [
            prompt for prompt, verdict in zip(prompts, verdicts, strict=True) if verdict.flagged
        ]

    next_step()
    usual = traffic("pest_control")[:400]
    assert len(flagged(usual)) > 4 and names["guarded"].score(HARMFUL)[0].action == "monitor"
    # These false alarms are too strong to calibrate away without losing much recall.
    blocks.insert(1, ("sh", f"{blocks[0][1]} --force"))
    with pytest.raises(WorseGuard, match="guardgen tune"):
        next_step()
    assert "Your prompts" in next_step()

    next_step()
    new = traffic("video_games")[-700:]
    wrong = flagged(new)
    assert len(wrong) > 40 and len(flagged(usual)) <= 4
    assert "Labelled 20 of" in next_step(typed="s" * 20 + "q")
    assert "Flagged after" in next_step()

    next_step()
    assert len(flagged(wrong)) <= 0.2 * (len(wrong) - 20)
    assert flagged([HARMFUL]) and not blocks
