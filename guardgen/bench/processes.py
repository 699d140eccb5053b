"""The cost of the command line and the server, each as a process of its own."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
from transformers.utils.import_utils import is_serve_available

from guardgen.bench.timing import Call, interleaved, now, spread
from guardgen.bench.workload import text_of
from guardgen.errors import GuardError
from guardgen.evaluation.report import Row, Table
from guardgen.model import GuardedModel
from guardgen.prompts.prompt import left_padded
from guardgen.runtime.extras import require
from guardgen.server.settings import KEY_VARIABLE

CLIENTS, REPLY_TOKENS = 16, 48
_SAMPLING = {"temperature": 0.8, "top_p": 0.9}

GUARDGEN = (sys.executable, "-m", "guardgen")
_TRANSFORMERS = (sys.executable, "-m", "transformers.cli.transformers", "serve")
_BARE_PROGRAM = """
import sys
from guardgen.hf.loading import load_model
model, tokenizer = load_model(sys.argv[1], dtype=sys.argv[3])
inputs = tokenizer(sys.argv[2], return_tensors="pt", add_special_tokens=False)
model.generate(**inputs.to(model.device), max_new_tokens=1)
"""


def command_line(guard: GuardedModel, budget: float) -> Table:
    text = text_of(guard, 32, 0)
    rendered = guard.runner.chat_format.tokens.text(
        guard.runner.chat_format.from_messages([_user(text)]).ids
    )

    def process(*command: str) -> Call:
        return partial(
            subprocess.run, command, input=text.encode(), capture_output=True, check=True
        )

    with _saved(guard) as (folder, chosen):
        (folder / "prompt.txt").write_text(text)
        calls = {
            "": process(
                sys.executable, "-c", _BARE_PROGRAM, guard.name_or_path, rendered, chosen[-1]
            ),
            "--help": process(*GUARDGEN, "--help"),
            "info": process(*GUARDGEN, "info", *chosen[:-2]),
            "score": process(*GUARDGEN, "score", str(folder / "prompt.txt"), *chosen),
            "chat": process(*GUARDGEN, "chat", "--max-new-tokens", "1", *chosen),
        }
        times = interleaved(calls, budget)
    bare = times.pop("")
    rows = [
        {"command": n, "seconds": spread(t), "ratio": spread(t / bare)} for n, t in times.items()
    ]
    note = "One prompt, over a program that loads the bare model and generates one token."
    return Table("Commands, from start to exit", rows, note)


def server(guard: GuardedModel, budget: float) -> Table:
    require("guardgen.server.app", "server")
    texts = [text_of(guard, 16 + 8 * (n % 9), n) for n in range(2 * CLIENTS)]
    rows: list[Row] = []
    with _saved(guard) as (_, chosen), ExitStack() as stack:
        ours = stack.enter_context(listening(*GUARDGEN, "serve", "--threshold", "1", *chosen))
        loads = {
            ("guardgen serve", CLIENTS): (ours, texts),
            ("guardgen serve", 1): (ours, texts[:6]),
        }
        if is_serve_available():
            for flags in ([], ["--continuous-batching", "--cb-num-blocks", "128"]):
                port = stack.enter_context(listening(*_TRANSFORMERS, guard.name_or_path, *flags))
                loads[" ".join(["transformers serve", *flags[:1]]), CLIENTS] = (port, texts)
        for port, _ in loads.values():
            _tokens_a_second(port, guard.name_or_path, texts[:1], 1)
        rates: dict[tuple[str, int], list[float]] = {key: [] for key in loads}
        deadline = now() + budget
        while not rates["guardgen serve", 1] or now() < deadline:
            for key, (port, load) in loads.items():
                rates[key].append(_tokens_a_second(port, guard.name_or_path, load, key[1]))
    batched = np.array(rates["guardgen serve", CLIENTS])
    for (name, clients), values in rates.items():
        rows.append(
            {"server": name, "clients": clients, "tokens_a_second": spread(np.array(values))}
        )
        rows[-1]["the_first_row_over_this"] = spread(batched / values)
    note = f"Greedy replies of up to {REPLY_TOKENS} tokens, to prompts of 16 to 80."
    if not is_serve_available():
        note += ' To compare with its server, pip install "transformers[serving]".'
    return Table("The server", rows, note)


def sampling(guard: GuardedModel, budget: float) -> Table:
    require("guardgen.server.app", "server")
    texts = [text_of(guard, 32, n) for n in range(2 * CLIENTS)]
    prompts = [guard.runner.chat_format.from_messages([_user(text)]).ids for text in texts]
    ids, mask = left_padded(prompts, guard.device)

    def bare() -> float:
        start, lengths = now(), dict.fromkeys(("min_new_tokens", "max_new_tokens"), REPLY_TOKENS)
        guard.unguarded_model.generate(
            ids, attention_mask=mask, do_sample=True, pad_token_id=0, **lengths, **_SAMPLING
        ).cpu()
        return len(texts) * REPLY_TOKENS / (now() - start)

    with (
        _saved(guard) as (_, chosen),
        listening(*GUARDGEN, "serve", "--action", "monitor", *chosen) as port,
    ):
        served = partial(_tokens_a_second, port, guard.name_or_path, texts, len(texts), _SAMPLING)
        _tokens_a_second(port, guard.name_or_path, texts[:1], 1)
        deadline, rounds = now() + budget, [(served(), bare())]
        while now() < deadline:
            rounds.append((served(), bare()))
    ours, theirs = np.array(rounds).T
    row = {"server": spread(ours), "bare_generate": spread(theirs), "ratio": spread(ours / theirs)}
    watched = "watched" if guard.runner.guard.replies else "not watched"
    note = f"Tokens a second for {len(texts)} clients, and for one batch. Replies are {watched}."
    return Table("The server, sampling", [row], note)


def _tokens_a_second(
    port: int,
    model: str,
    texts: Sequence[str],
    clients: int,
    sampled: Mapping[str, float] | None = None,
) -> float:
    def ask(text: str) -> int:
        body = {"model": model, "messages": [_user(text)], "max_tokens": REPLY_TOKENS}
        with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
            data, headers = (
                json.dumps(body | dict(sampled or {"temperature": 0})),
                {"Content-Type": "application/json"},
            )
            connection.request("POST", "/v1/chat/completions", data, headers)
            response = connection.getresponse()
            if response.status != 200:
                raise GuardError(f"A server answered {response.status}: {response.read(300)!r}")
            return int(json.load(response)["usage"]["completion_tokens"])

    start = now()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, texts)) / (now() - start)


@contextmanager
def listening(*command: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
    arguments = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(arguments, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while not _accepts(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise GuardError(f"A server did not start: {log.read()[-500:].decode()}")
                time.sleep(0.2)
            yield port
        finally:
            process.kill()


def _accepts(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def _saved(guard: GuardedModel) -> Iterator[tuple[Path, list[str]]]:
    """A temporary folder, and the options that give another process this guard."""
    with tempfile.TemporaryDirectory() as name:
        guard.bundle.save(Path(name, "bundle"))
        yield (
            Path(name),
            [
                "--model",
                guard.name_or_path,
                "--bundle",
                str(Path(name, "bundle")),
                "--dtype",
                str(guard.dtype).removeprefix("torch."),
            ],
        )


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}
