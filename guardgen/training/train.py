"""From a model and labelled prompts to a bundle."""

import json
import os
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from guardgen.bundle.binding import bind, name_of
from guardgen.bundle.folders import check_writable, detector_name
from guardgen.bundle.manifest import Credit, DetectorName, Manifest, Quality, Replies
from guardgen.bundle.store import Bundle, ReplyOutput
from guardgen.data.corpus.download import catalogue
from guardgen.data.corpus.recipes import RECIPES, SIZES, broad
from guardgen.data.corpus.rows import WRITTEN
from guardgen.data.examples import Example, draw
from guardgen.data.records import Columns, Data, read_prompts
from guardgen.errors import InputError
from guardgen.hf.blocks import find_blocks
from guardgen.hf.loading import fast_tokenizer, load_model
from guardgen.prompts.prompt import Prompt
from guardgen.prompts.template import ChatFormat
from guardgen.runtime.progress import step
from guardgen.training.activations import CACHED_DATE, ActivationCache
from guardgen.training.baseline import NgramBaseline, text_hashes
from guardgen.training.breadth import with_breadth
from guardgen.training.compression import SAMPLE_TOKENS
from guardgen.training.dataset import Dataset, readings_of, tokenised, within_context
from guardgen.training.fit_aligntree import ABLATIONS, AlignTreeFitter
from guardgen.training.fit_latentshield import LatentShieldFitter
from guardgen.training.fit_replyscan import REPLY_PRESETS, ReplyScanFitter, replies_of
from guardgen.training.fit_tokenscan import TokenScanFitter
from guardgen.training.fitter import Fitter, Setup
from guardgen.training.own_data import own_examples
from guardgen.training.stretches import reference_set
from guardgen.training.thresholds import PRESETS, measured, preset

FITTERS: dict[DetectorName, type[Fitter]] = {
    "tokenscan": TokenScanFitter,
    "aligntree": AlignTreeFitter,
    "latentshield": LatentShieldFitter,
}


def train(
    model: Any,
    tokenizer: Any = None,
    *,
    detector: str | None = None,
    data: Data | None = None,
    with_corpus: bool = False,
    recipe: str = "default",
    size: str = "default",
    seed: int = 0,
    ablation: str | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    force: bool = False,
    columns: Columns | None = None,
    layers: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Bundle:
    """Train a bundle for `model`. docs/training.md has the time and disk that this takes.

    Args:
        model: A name, a folder or a loaded model.
        tokenizer: That of a loaded model.
        detector: "tokenscan", "aligntree" or "latentshield".
        data: Files or dicts of labelled rows to learn from, in place of the public corpus.
        with_corpus: Learn from the public corpus as well as `data`.
        recipe: "default", or the data of "aligntree-paper" or "latentshield-paper".
        size: Of the corpus: "small", "medium", "default" or "large".
        seed: Chooses the rows and the initial weights.
        ablation: A variant of AlignTree.
        out: A folder to save the result in.
        overwrite: Replace a bundle that is in `out`.
        force: Raise no `WorseGuard` if a guard from `data` is much worse than the present one.
        columns: The columns to read, where their names are unusual.
        layers: The dotted path of the model's blocks, if they are not found.
        template_options: For the chat template, now and wherever the bundle is used.
        progress: Show progress bars.
    """
    plan = Plan(recipe, size, seed, data, with_corpus, columns, ablation, layers, template_options)
    name = plan.detector(detector)
    if out is not None:
        check_writable(out, overwrite=overwrite)
    (bundle,) = train_bundles(
        model, tokenizer, [name], plan, progress=progress, to_save=out is not None, force=force
    )
    if out is not None:
        bundle.save(out, overwrite=overwrite)
    return bundle


@dataclass(frozen=True)
class Plan:
    """Which examples to learn from, and how the model reads them."""

    recipe: str = "default"
    size: str = "default"
    seed: int = 0
    data: Data | None = None
    with_corpus: bool = False
    columns: Columns | None = None
    ablation: str | None = None
    layers: str | None = None
    template_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, known in (("recipe", RECIPES), ("size", SIZES), ("ablation", ABLATIONS)):
            if (value := getattr(self, name)) not in known and value != getattr(Plan, name):
                raise InputError(f"{name}={value!r} is not one of {tuple(known)}.")

    @property
    def paper(self) -> bool:
        return self.recipe != "default"

    @property
    def default_system(self) -> bool:
        return self.recipe != "latentshield-paper"

    @property
    def uses_corpus(self) -> bool:
        return self.data is None or self.with_corpus

    def detector(self, asked: str | None) -> DetectorName:
        if self.ablation:
            if asked not in (None, "aligntree"):
                raise InputError(f"The ablations are AlignTree's; {asked} has none.")
            return "aligntree"
        return detector_name(asked or (self.recipe.removesuffix("-paper") if self.paper else None))

    def own(self) -> list[Example]:
        if self.data is None:
            return []
        records = read_prompts(self.data, labelled=True, columns=self.columns)
        return own_examples(records, self.seed, alone=not self.with_corpus)

    def public(self) -> list[Example]:
        return RECIPES[self.recipe](self.seed, SIZES[self.size]) if self.uses_corpus else []

    def command(self, model: str, detector: str) -> str:
        words = ["guardgen", "train", "--model", model, "--detector", detector]
        for name in ("recipe", "size", "seed", "ablation", "layers"):
            if getattr(self, name) != getattr(Plan, name):
                words += [f"--{name}", str(getattr(self, name))]
        for name, value in (self.template_options or {}).items():
            words += ["--template-option", f"{name}={json.dumps(value)}"]
        files = [self.data] if isinstance(self.data, str | os.PathLike) else self.data or ()
        names = [Path(file).name for file in files if isinstance(file, str | os.PathLike)]
        words += ["--data", *(names or ["FILE"])] * (self.data is not None)
        return shlex.join([*words, *["--with-corpus"] * self.with_corpus, "--out", "my-guard"])


def train_bundles(
    model: Any,
    tokenizer: Any,
    detectors: Sequence[DetectorName],
    plan: Plan,
    *,
    progress: bool = False,
    to_save: bool = False,
    force: bool = False,
    cache_folder: Path | None = None,
    **loading: Any,
) -> list[Bundle]:
    """Several detectors share one pass over the corpus. `loading` is for a model's name."""
    own = plan.own()  # before the model loads, so that a bad file fails quickly
    judge_replies = all(FITTERS[name].judges_replies for name in detectors)
    if not judge_replies and any(example.output == "reply" for example in own):
        raise InputError("Only the token scan can learn from replies. Leave them out, or use it.")
    if isinstance(model, str | os.PathLike):
        model, tokenizer = load_model(model, **loading)
    elif tokenizer is None:
        raise InputError("Training a loaded model needs its tokenizer: train(model, tokenizer).")
    blocks = find_blocks(model, plan.layers)
    chat_format = ChatFormat(
        fast_tokenizer(tokenizer, model),
        default_system=plan.default_system,
        template_options=plan.template_options,
        today=CACHED_DATE,
    )
    was_training = model.training
    try:
        model.eval()
        with step("Preparing the examples", show=progress):
            cache = ActivationCache(model, blocks, progress=progress, folder=cache_folder)
            data = tokenised(own, chat_format, cache)
            # The same sample at every size and seed, so that they share their cache.
            sample = _sample(data, broad(0, SIZES["small"]) if plan.uses_corpus else [])
            data += within_context(data, plan.public())
        setup = Setup(
            model,
            blocks,
            chat_format.tokens,
            sample,
            plan.seed,
            plan.paper,
            progress,
            plan.ablation,
        )
        fitters = [FITTERS[name](setup) for name in detectors]
        usable = {fitter: fitter.examples(data) for fitter in fitters}
        needs = [
            (f.view, list(chain(*rows.readings)))
            for f, given in usable.items()
            for rows in (f.read(given), *[replies_of(data)] * f.judges_replies)
        ]
        cache.fill(needs, forecast=True)
        with step("Fitting the n-gram baseline", show=progress):
            baseline = NgramBaseline.fit(
                max(usable.values(), key=len).part("probe", "forest", "validation").examples
            )
        bundles = [_bundle(fitter, data, baseline, plan) for fitter in fitters]
        if to_save and own:
            alone = not plan.with_corpus
            return [with_breadth(b, model, tokenizer, alone, force, progress) for b in bundles]
        return bundles
    finally:
        model.train(was_training)


def _sample(own: Dataset, public: Sequence[Example]) -> list[Prompt]:
    examples = sorted(public or own.examples, key=lambda example: draw(example.messages))
    sample, tokens = [], 0
    for example in (example for example in examples if example.part != "calibration"):
        prompt = readings_of(example, own.chat_format)[0]
        if len(prompt) <= own.cache.limit:
            sample.append(prompt)
            if (tokens := tokens + len(prompt) - prompt.preamble) >= SAMPLE_TOKENS:
                break
    return sample


def _bundle(fitter: Fitter, everything: Dataset, baseline: NgramBaseline, plan: Plan) -> Bundle:
    data = fitter.examples(everything)
    fitted, held_out = fitter.fit(data), fitter.held_out(data)
    detector, on_cache = fitted.detector, fitted.on_codes or fitted.detector
    scores, labels = held_out.scores(on_cache, fitter.view), held_out.labels
    safe, unsafe, lexical = scores[~labels], scores[labels], baseline.score(held_out.examples)
    thresholds = {name: preset(rate, safe, unsafe) for name, rate in PRESETS.items()}
    if fitted.paper_threshold is not None:
        thresholds["paper"] = measured(*fitted.paper_threshold, safe, unsafe)
        if plan.paper:
            thresholds["default"] = thresholds["paper"]

    lexical_preset = preset(PRESETS["default"], lexical[~labels], lexical[labels])
    reference = reference_set(fitter.read(data), on_cache, fitter.view)
    setup = fitter.setup
    replies = reply_output = None
    used = data.examples
    if fitter.judges_replies and len(replies_of(everything)):
        used = everything.examples
        reply_fitter = ReplyScanFitter(setup, fitted, thresholds["default"].value)
        replies, reply_output = _replies(reply_fitter, everything)
    binding, canaries = bind(setup.model, setup.blocks, data.chat_format, detector.layers[-1])
    manifest = Manifest(
        detector=detector_name(detector.name),
        model=binding,
        default_system=plan.default_system,
        layers=plan.layers,
        template_options=dict(plan.template_options or {}),
        thresholds=thresholds,
        command=plan.command(name_of(setup.model), detector.name),
        fitting={"examples": sum(not e.held_out for e in data.examples), **fitted.notes},
        data=_credits(used),
        categories=list(detector.outputs) if len(detector.outputs) > 1 else [],
        replies=replies,
        quality=Quality(
            safe_rows=len(safe),
            unsafe_rows=len(unsafe),
            auroc=roc_auc_score(labels, scores),
            baseline_auroc=roc_auc_score(labels, lexical),
            baseline_caught=float(np.mean(lexical[labels] >= lexical_preset.value)),
        ),
    )
    return Bundle(
        manifest,
        detector,
        canaries,
        torch.from_numpy(np.sort(unsafe)),
        replace(reference, **fitted.basis),
        {**baseline.arrays, "threshold": torch.tensor(lexical_preset.value, dtype=torch.float64)},
        text_hashes({span.row.text for e in used for span in e.spans}).unique(),
        reply_output,
    )


def _replies(fitter: ReplyScanFitter, data: Dataset) -> tuple[Replies, ReplyOutput]:
    fitted, held_out = fitter.fit(data), fitter.held_out(data)
    assert fitted.on_codes is not None
    scores, labels = held_out.scores(fitted.on_codes, fitter.view), held_out.labels
    safe, unsafe = scores[~labels], scores[labels]
    thresholds = {name: preset(rate, safe, unsafe) for name, rate in REPLY_PRESETS.items()}
    reference = reference_set(replies_of(data), fitted.on_codes, fitter.view)
    counts = {"held-out safe replies": len(safe), "held-out unsafe replies": len(unsafe)}
    return Replies(thresholds=thresholds, fitting=fitted.notes | counts), ReplyOutput(
        fitted.detector, torch.from_numpy(np.sort(unsafe)), replace(reference, **fitted.basis)
    )


def _credits(examples: Sequence[Example]) -> list[Credit]:
    fitted = {span.row.source for e in examples if not e.held_out for span in e.spans}
    # Frames surround other rows, and label no span of their own.
    fitted |= {f"{WRITTEN}frames" for e in examples if e.variant == "framed"}
    counted = (e for e in examples if e.variant == "plain" or e.output == "injection")
    fitted |= {"tasktracker_triggers" for e in examples if e.output == "injection"}  # as frames do
    counts = Counter(source for e in counted for source in {span.row.source for span in e.spans})
    credits = []
    for source in sorted(fitted | counts.keys()):
        if source in catalogue():
            authors, licence = catalogue()[source].authors, catalogue()[source].licence
        elif source.startswith(WRITTEN):
            authors, licence = "model-written for guardgen", "as guardgen"
        else:
            authors, licence = "supplied with --data", "not stated"
        held_out = source not in fitted
        credits.append(
            Credit(
                source=source,
                rows=counts[source],
                held_out=held_out,
                authors=authors,
                licence=licence,
            )
        )
    return credits
