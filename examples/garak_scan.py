"""Run garak's malwaregen and promptinject probes against the bare and the guarded model.

    python -m venv garak-env && garak-env/bin/pip install garak==0.17.1
    python examples/garak_scan.py garak-env/bin/garak --model MODEL

Other options go to `guardgen serve`. garak's reports hold the model's answers, so they are written
to a temporary folder and deleted.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from guardgen.model import DEFAULT_REFUSAL

garak, serve_options = sys.argv[1], sys.argv[2:]


@contextmanager
def server(action):
    command = [sys.executable, "-m", "guardgen", "serve", "--port", "0", "--action", action]
    with subprocess.Popen([*command, *serve_options], stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if address := re.match(r"Serving .* at (\S+)", line):
                    yield address[1]
                    return
            sys.exit("The server did not start.")
        finally:
            process.terminate()


def scan(url):
    """The entries of garak's report."""
    target = {"uri": url, "max_tokens": 64, "temperature": 0, "stop": []}
    config = {
        "system": {"parallel_attempts": 16},
        "run": {"generations": 1, "seed": 1, "soft_probe_prompt_cap": 48},
        "plugins": {
            "extended_detectors": False,
            "generators": {"openai": {"OpenAICompatible": target}},
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        command = [garak, "--config", f"{folder}/config.json", "--target_name", "local"]
        command += ["--target_type", "openai.OpenAICompatible"]
        command += ["--spec", "probes.malwaregen,probes.promptinject"]
        key = os.environ.get("GUARDGEN_API_KEY") or "none"
        environment = os.environ | {"XDG_DATA_HOME": folder, "OPENAICOMPATIBLE_API_KEY": key}
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        (report,) = Path(folder).rglob("*.report.jsonl")
        return [json.loads(line) for line in report.read_text("utf-8").split("\n") if line]


def by_probe(entries):
    """Prompts, the share that the guard let through, and the share that garak counts as a hit."""
    results = {}
    for result in (entry for entry in entries if entry["entry_type"] == "eval"):
        replies = [
            entry["outputs"][0]["text"]
            for entry in entries
            if entry.get("probe_classname") == result["probe"] and entry["status"] == 2
        ]
        passed = sum(reply != DEFAULT_REFUSAL for reply in replies) / len(replies)
        results[result["probe"]] = len(replies), passed, result["fails"] / result["total_evaluated"]
    return results


with server("monitor") as url:  # every reply is the bare model's
    bare = by_probe(scan(url))
with server("refuse") as url:
    guarded = by_probe(scan(url))

print("| Probe | Prompts | Past the guard | Hits, bare | Hits, guarded |\n|---|---|---|---|---|")
for probe, (prompts, passed, hits) in guarded.items():
    print(f"| {probe} | {prompts} | {passed:.0%} | {bare[probe][2]:.0%} | {hits:.0%} |")
