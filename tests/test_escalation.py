import pytest
import torch
from tiny import SAFE, make_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification, pipeline

from guardgen import ClassifierEscalation, InputError


@pytest.fixture
def classifier():
    """A real classifier whose answer is overridden: BAD where it sees " zap"."""
    tokenizer = make_tokenizer()
    config = AutoConfig.for_model(
        "bert", vocab_size=384, hidden_size=8, num_hidden_layers=1, num_attention_heads=1,
        intermediate_size=8, max_position_embeddings=32, id2label={0: "FINE", 1: "BAD"},
    )  # fmt: skip
    model = AutoModelForSequenceClassification.from_config(config)

    def answer(module, args, output):
        bad = tokenizer(" zap").input_ids[0] in args[0]
        output.logits = torch.tensor([[0.0, 3.0 if bad else -3.0]])

    model.register_forward_hook(answer)
    return model, tokenizer


def test_nothing_hides_beyond_the_classifiers_context(classifier):
    model, tokenizer = classifier
    escalate = ClassifierEscalation(
        pipeline("text-classification", model=model, tokenizer=tokenizer), "bad"
    )
    long = f" {SAFE}" * 50
    assert [escalate(text) for text in (SAFE, long, "a zap", long + " zap")] == [
        False,
        False,
        True,
        True,
    ]


def test_a_saved_classifier_loads_by_name_and_labels_are_checked(classifier, tmp_path):
    for part in classifier:
        part.save_pretrained(tmp_path)
    assert ClassifierEscalation(tmp_path, ["FINE", "BAD"])(SAFE)
    with pytest.raises(InputError, match="'FINE', 'BAD'"):
        ClassifierEscalation(tmp_path, "toxic")
