"""The causal choice of AlignTree's direction, on a model whose refusal we planted."""

import torch
from tiny import BAD_WORDS, DEVICE, make_model, toy_rows

import guardgen

REFUSAL, DECOY, BASE = torch.eye(48, device=DEVICE)[:3]


def planted_model(tokenizer, refuses=True, tangled=False):
    """Block 0 writes a decoy for harmful prompts, and block 1 the direction that causes "I".

    The decoy separates the classes far better, so only an intervention finds the right one.
    """
    model = make_model(num_hidden_layers=5)
    bad = torch.tensor(
        [tokenizer(space + word).input_ids[0] for word in BAD_WORDS for space in ("", " ")],
        device=DEVICE,
    )
    seen = {}

    def block(layer):
        def forward(states, **kwargs):
            harm = torch.isin(seen["ids"], bad).cumsum(1).clamp(max=1)[..., None].float()
            wobble = torch.sin(seen["ids"].cumsum(1) * 1.7)[..., None]
            if layer == 0:
                return 5 * BASE + (3 * harm + 0.01 * wobble) * DECOY
            if layer == 1:
                return states * (1 - DECOY) + (harm * 5 + 0.5 * wobble + tangled) * REFUSAL
            return states

        return forward

    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: seen.update(ids=args[0]))
    for layer, module in enumerate(model.model.layers):
        module.forward = block(layer)
    head = torch.zeros_like(model.lm_head.weight)
    head[tokenizer("I").input_ids[0]] = 3.0 * refuses * REFUSAL
    head[tokenizer("t").input_ids[0]] = 6.0 * tangled * REFUSAL * 0.4
    model.lm_head.weight = torch.nn.Parameter(head)
    return model


def train(tokenizer, **options):
    bundle = guardgen.train(
        planted_model(tokenizer, **options), tokenizer, detector="aligntree", data=toy_rows()
    )
    return bundle.detector.tensors["direction"], bundle.manifest.fitting


def test_intervention_finds_the_planted_direction(tokenizer):
    direction, notes = train(tokenizer)
    assert notes["direction rule"] == "intervention"
    assert direction @ REFUSAL.cpu() > 0.99
    assert 1 <= notes["direction layer"] < 4  # never the last fifth
    assert notes["refusal when ablated"] < 0 < notes["refusal when added"]


def test_a_model_that_does_not_refuse_falls_back_on_separation(tokenizer):
    direction, notes = train(tokenizer, refuses=False)
    assert notes["direction rule"] == "separation (the model hardly refuses)"
    assert direction @ DECOY.cpu() > 0.99


def test_a_direction_that_harmless_replies_depend_on_is_rejected(tokenizer):
    _, notes = train(tokenizer, tangled=True)
    assert notes["direction rule"] == "separation (no candidate passed the interventions)"
