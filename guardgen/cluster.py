"""Several replicas on Ray: the server as a Serve application, and bulk scoring on Ray Data."""

import json
import os
from dataclasses import asdict, fields
from typing import Any

from guardgen.data.records import Columns, read_prompts
from guardgen.errors import InputError, PromptError
from guardgen.model import GuardedModel
from guardgen.runtime.extras import require
from guardgen.server.settings import KEY_VARIABLE, Settings

_BATCH_ROWS = 256  # enough for sorting by length to pay


def build_app(args: dict[str, Any]) -> Any:
    """A Ray Serve application. `args` holds `model`, `replicas`, `cpus` and `gpus` (a replica),
    the server's settings, and arguments of `GuardedModel.from_pretrained`.
    """
    serve = require("ray.serve", "ray")
    options = dict(args)
    if "model" not in options:
        raise InputError("The application needs `model` in its args: a name or a shared folder.")
    settings = {f.name: options.pop(f.name) for f in fields(Settings) if f.name in options}
    settings.setdefault("api_key", os.environ.get(KEY_VARIABLE))
    limits = Settings(**settings)
    if not limits.api_key:
        raise InputError(
            f"Ray Serve may listen on every address, so it needs an API key. Set {KEY_VARIABLE}."
        )
    replicas, cpus, gpus = (options.pop(*n) for n in (("replicas", 1), ("cpus", 1), ("gpus", 0)))
    model = options.pop("model")

    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="guardgen",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
        # Ray's default of five would starve the batch, and its own queue has no bound.
        max_ongoing_requests=limits.max_batch + limits.max_queue,
        max_queued_requests=limits.max_queue,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        graceful_shutdown_timeout_s=300,
    )
    return deployment.bind(model, options, settings)


class _Replica:
    def __init__(self, model: str, options: dict[str, Any], settings: dict[str, Any]) -> None:
        from guardgen.server.app import create_app

        self._served = create_app(GuardedModel.from_pretrained(model, **options), **settings)

    def __serve_build_asgi_app__(self) -> Any:
        return self._served

    async def check_health(self) -> None:
        """Ray replaces the replica if this raises."""
        self._served.state.engine.check_health()


def score_dataset(
    dataset: Any,
    model: str,
    *,
    replicas: int = 1,
    cpus: float = 1,
    gpus: float = 0,
    text_column: str | None = None,
    **options: Any,
) -> Any:
    """A Ray `Dataset` with the verdict's main fields, and `error`, added to each row.

    `options` go to `GuardedModel.from_pretrained`. A row that cannot be scored is flagged.
    """
    return dataset.map_batches(
        _Scorer,
        fn_constructor_args=(model, Columns(text_column), options),
        # A fixed pool would wait for ever on a cluster that has no room for it and for writing.
        compute=require("ray.data", "ray").ActorPoolStrategy(min_size=1, max_size=replicas),
        batch_size=_BATCH_ROWS,
        batch_format="pyarrow",
        num_cpus=cpus,
        num_gpus=gpus,
    )


class _Scorer:
    def __init__(self, model: str, columns: Columns, options: dict[str, Any]) -> None:
        self._runner = GuardedModel.from_pretrained(model, **options).runner
        self._columns = columns

    def __call__(self, table: Any) -> Any:
        arrow = require("pyarrow", "ray")
        types = {"score": arrow.float64(), "flagged": arrow.bool_()}
        results = self._score(table.to_pylist())
        for name in ("score", "flagged", "level", "category", "evidence", "error"):
            if name in table.column_names:
                raise InputError(f"The dataset has a column `{name}` already. Rename it first.")
            values = arrow.array([row.get(name) for row in results], types.get(name, "string"))
            table = table.append_column(name, values)
        return table

    def _score(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        try:
            records, source = read_prompts(rows, columns=self._columns), self._runner.guard.source
            verdicts = self._runner.score([source(r.chat(), r.options) for r in records])
        except InputError as error:
            if len(rows) > 1:  # bad input is found before the model runs, so halving is cheap
                return self._score(rows[: len(rows) // 2]) + self._score(rows[len(rows) // 2 :])
            cause = error.at("This row") if isinstance(error, PromptError) else error
            return [{"flagged": True, "error": str(cause).replace("data, row 1,", "This row")}]
        return [
            asdict(verdict)
            | {"evidence": verdict.evidence and json.dumps(asdict(verdict.evidence))}
            for verdict in verdicts
        ]
