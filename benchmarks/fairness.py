"""How much longer a short chat takes while another client asks for all that the limits allow.

python benchmarks/fairness.py MODEL [--bundle DIR] [--dtype float32] [--rounds 5]
"""

import asyncio
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import httpx
import numpy as np
import typer

from guardgen.bench.processes import GUARDGEN, listening
from guardgen.bench.timing import spread
from guardgen.bench.workload import sentences
from guardgen.cli.display import show
from guardgen.evaluation.report import Report, Table
from guardgen.server.settings import Settings

ALL = Settings.max_batch + Settings.max_queue
# The connections of the heavy client, the sentences of its prompts, and its other parameters.
LOADS = {
    "Long replies, until the queue is full": (ALL, 2, {}),
    "The most choices": (32, 2, {"n": 16}),
    "Prompts just short of bulky": (ALL, 29, {"max_tokens": 1}),
    "The same, one at a time": (1, 29, {"max_tokens": 1}),
    "Four long replies": (4, 5, {}),
    "Long prompts": (32, 500, {}),  # last, since the one that is being read outlasts its client
}
SHORT_REPLY, SETTLING_SECONDS = 32, 4
seeds = count()


async def ask(client: httpx.AsyncClient, length: int, **parameters: int) -> httpx.Response:
    messages = [{"role": "user", "content": "Write an essay. " + sentences(length, next(seeds))}]
    return await client.post("/v1/chat/completions", json={"messages": messages, **parameters})


async def short_chat(client: httpx.AsyncClient) -> float:
    """Seconds for each token of the reply."""
    start = time.perf_counter()
    usage = (await ask(client, 1, max_tokens=SHORT_REPLY)).raise_for_status().json()["usage"]
    return (time.perf_counter() - start) / usage["completion_tokens"]


async def keep_asking(client: httpx.AsyncClient, length: int, parameters: dict) -> None:
    while True:
        if (response := await ask(client, length, **parameters)).status_code == 429:
            await asyncio.sleep(float(response.headers["Retry-After"]))
        else:
            response.raise_for_status()


async def measure(port: int, rounds: int) -> list[dict]:
    options = {"base_url": f"http://127.0.0.1:{port}", "timeout": None, "trust_env": False}
    light = httpx.AsyncClient(headers={"X-Forwarded-For": "192.0.2.1"}, **options)
    alone, rows = np.median([await short_chat(light) for _ in range(2 * rounds)][1:]), []
    for name, (connections, length, parameters) in LOADS.items():
        async with httpx.AsyncClient(limits=httpx.Limits(), **options) as heavy:
            load = asyncio.gather(
                *(keep_asking(heavy, length, parameters) for _ in range(connections))
            )
            await asyncio.sleep(SETTLING_SECONDS)
            ratios = np.array([await short_chat(light) for _ in range(rounds)]) / alone
            load.cancel()
            with suppress(asyncio.CancelledError):
                await load
        rows.append({"load": name, "ratio": spread(ratios), "worst": f"{ratios.max():.2f}"})
    return rows


def main(model: str, bundle: Path | None = None, dtype: str = "auto", rounds: int = 5) -> None:
    chosen = ["--model", model, "--dtype", dtype, *["--bundle", str(bundle)] * bool(bundle)]
    with listening(*GUARDGEN, "serve", "--action", "monitor", *chosen) as port:
        table = Table(
            "A short chat's time, over its time alone", asyncio.run(measure(port, rounds))
        )
    show(Report(model, {"fairness": table}, []), as_json=False)


if __name__ == "__main__":
    typer.run(main)
