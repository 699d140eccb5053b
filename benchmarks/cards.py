"""Write the evaluation sets' figures into a model's shipped bundles, after retraining them.

python benchmarks/cards.py MODEL FOLDER [--detector NAME] [--dtype NAME]
"""

from dataclasses import replace
from pathlib import Path

import typer
from sets import UNSAFE, headline_rows

from guardgen import GuardedModel
from guardgen.bundle.folders import shipped
from guardgen.detectors.registry import DETECTORS
from guardgen.evaluation.rows import by_dataset
from guardgen.evaluation.scoring import Scorer
from guardgen.hf.loading import load_model


def main(
    model_name: str, folder: Path, detector: list[str] | None = None, dtype: str = "auto"
) -> None:
    loaded, examples = load_model(model_name, dtype=dtype), headline_rows(folder)
    own = model_name.rpartition("/")[2]
    folders = {
        name: f for name in detector or DETECTORS for f in shipped(name) if f.parent.name == own
    }
    guards = {name: GuardedModel(*loaded, bundle=path) for name, path in folders.items()}
    results = Scorer(guards, progress=True)(examples)
    for kind, guard in guards.items():
        flags = results[kind].flags
        counts = {
            f"{'unsafe' if name in UNSAFE else 'real traffic'}: {name}": (
                len(n),
                int(flags[n].sum()),
            )
            for name, n in by_dataset(examples).items()
        }
        manifest = guard.bundle.manifest.model_copy(update={"evaluation": counts})
        bundle = replace(guard.bundle, manifest=manifest)
        bundle.save(folders[kind], overwrite=True)


if __name__ == "__main__":
    typer.run(main)
