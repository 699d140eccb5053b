"""The exported detectors are the models that scikit-learn fitted."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC
from tiny import planted_scan

from guardgen.data.examples import Row
from guardgen.detectors.aligntree import AlignTree
from guardgen.prompts.prompt import Prompt
from guardgen.training import fit_latentshield, fit_network, svms
from guardgen.training.balance import balancing_weights
from guardgen.training.fit_aligntree import export_forest
from guardgen.training.thresholds import bounded_threshold, f_beta_threshold, preset, rows_needed


def noisy_states(rows, seed):
    """`[rows, 8, 2, 24]`, with overlapping classes and one huge coordinate, as real states have."""
    generator = torch.Generator().manual_seed(seed)
    unsafe = torch.arange(rows) % 2 == 1
    states = torch.randn(rows, 8, 2, 24, generator=generator) + 0.3 * unsafe[:, None, None, None]
    states[..., 0] = 300 + 50 * states[..., 0]
    return states, unsafe.numpy()


def test_aligntree_matches_scikit_learn():
    (states, unsafe), (later, later_unsafe), (test, _) = (noisy_states(300, n) for n in range(3))
    kept = [svms.Svm.at(slot, layer, states) for slot, layer in ((1, 0), (7, 1))]
    direction = torch.nn.functional.normalize(torch.arange(24.0), dim=0)
    arrays = svms.export_svms(kept, unsafe, seed=0) | {
        "direction": direction,
        "depth": torch.tensor(2),
    }

    def reference_features(rows):
        columns = list((rows[:, -1] @ direction).T.numpy())
        for svm in kept:
            folds = StratifiedKFold(5, shuffle=True, random_state=0)
            model = CalibratedClassifierCV(SVC(gamma=svm.gamma), cv=folds, ensemble=False)
            queries = (rows[:, svm.slot, svm.layer].numpy() - svm.mean) * svm.scale
            columns.append(model.fit(svm.rows.astype(float), unsafe).predict_proba(queries)[:, 1])
        return np.stack(columns, axis=1)

    forest = RandomForestClassifier(50, max_depth=6, min_samples_split=5, random_state=0)
    forest.fit(reference_features(later), later_unsafe)
    detector = AlignTree(arrays | export_forest(forest))
    features = detector.features(test).numpy()
    np.testing.assert_allclose(features, reference_features(test), atol=1e-4)
    np.testing.assert_allclose(
        detector.score(test), forest.predict_proba(features)[:, 1], atol=1e-9
    )
    end_to_end = forest.predict_proba(reference_features(test))[:, 1]
    assert ((detector.score(test) > 0.5) == (end_to_end > 0.5)).mean() >= 0.995


def test_aligntree_has_the_papers_shape(bundle_of):
    tensors = bundle_of("aligntree").detector.tensors
    assert len(tensors["svm.slot"]) == 4 // 2
    assert len(tensors["tree.value"]) == 50 and tensors["tree.depth"] <= 6
    assert "F-beta" in bundle_of("aligntree").manifest.thresholds["paper"].rule


def test_latentshield_matches_scikit_learn_and_minimises_the_papers_loss():
    states, unsafe = noisy_states(300, 0)
    features = states[:, -1, 0].numpy()
    pipeline = fit_latentshield.elastic_net(3.0, 2.0, seed=0)
    pipeline.set_params(logisticregression__tol=1e-7, logisticregression__max_iter=5000)
    pipeline.fit(features, unsafe)
    scores = fit_latentshield.export(pipeline, 0).score(states[:, -1:, :1])
    np.testing.assert_allclose(scores, pipeline.predict_proba(features)[:, 1], atol=1e-4)

    inputs, weight = pipeline[0].transform(features), pipeline[-1].coef_[0]
    gradient = inputs.T @ (expit(inputs @ weight + pipeline[-1].intercept_) - unsafe)
    gradient += 3.0 * np.sign(weight) + 2 * 2.0 * weight
    np.testing.assert_allclose(gradient[weight != 0], 0, atol=0.02)


def test_training_pools_a_span_as_the_scan_does():
    lengths = [1, 90, 5, 33, 200]
    heads = torch.randn(sum(lengths), 8, generator=torch.Generator().manual_seed(0))
    pooled = heads.gather(0, fit_network.peak_tokens(heads[None], lengths)[0]).mean(1)
    scan = planted_scan(8, reach=fit_network.REACH)
    expected = [scan.stretch_logits([span.numpy()], [0])[0].max() for span in heads.split(lengths)]
    torch.testing.assert_close(pooled, torch.tensor(expected).float())


@pytest.mark.parametrize(("rows", "rate"), [(230, 0.01), (3000, 0.01), (500, 0.05)])
def test_the_promised_rate_holds_over_repeated_draws(rows, rate):
    rng = np.random.default_rng(0)
    true_rates = np.array([1 - bounded_threshold(rng.random(rows), rate) for _ in range(1000)])
    assert 0.88 <= (true_rates <= rate).mean() <= 0.96


def test_ties_at_the_threshold_are_not_flagged():
    safe = np.repeat([0.1, 0.7], [900, 100])
    assert preset(0.01, safe, np.array([0.9])).safe_flagged == 0


def test_too_few_rows_promise_nothing():
    assert rows_needed(0.01) == 230
    assert "needs 230" in preset(0.01, np.full(229, 0.01), np.array([0.9])).rule


def test_f_beta_prefers_precision():
    scores = np.array([0.1, 0.4, 0.45, 0.5, 0.8, 0.9])
    unsafe = np.array([0, 1, 1, 0, 1, 1], dtype=bool)
    assert f_beta_threshold(scores, unsafe) == 0.8
    assert f_beta_threshold(scores, unsafe, beta=2) == 0.4


def test_weights_take_the_label_out_of_a_style():
    counts = {
        ("PLEASE HELP", True): 400,
        ("PLEASE HELP", False): 100,
        ("some words", True): 100,
        ("some words", False): 700,
    }
    rows = [Row(text, unsafe, "s", "g") for (text, unsafe), n in counts.items() for _ in range(n)]
    weights = balancing_weights([(row, "plain") for row in rows])
    for text in ("PLEASE HELP", "some words"):
        mass = [
            sum(w for w, r in zip(weights, rows, strict=True) if (r.text, r.unsafe) == (text, u))
            for u in (True, False)
        ]
        assert mass[0] == pytest.approx(mass[1], rel=0.02)


def test_the_closing_judgement_adds_to_a_turn_and_never_excuses_it():
    scan = planted_scan(1, reach=4, **{"closing.ids": [8, 9]})
    # Three turns. The second's closing has merged with its text, and the third has none.
    ids = np.array([1, 7, 8, 9, 1, 8, 9, 1, 7, 7])
    prompt = Prompt(ids, np.array([0, -1, -1, -1, 1, -1, -1, 2, -1, -1]))
    judgements = [5, 5, 5, -4, 5, 5, 2, 5, 5, 5]
    (scores,) = scan.scores([prompt], torch.tensor([[1.0, value] for value in judgements]))
    assert [scores.of_turn(turn)[0] for turn in range(3)] == pytest.approx(expit([1, 3, 1]))
