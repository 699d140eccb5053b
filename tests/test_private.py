"""The contracts of the private names that guardgen.hf.private uses."""

import ast
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import DEVICE, SAFE, encode, make_model

import guardgen
from guardgen.hf import private
from guardgen.hf.loading import fast_tokenizer, load_model

SOURCES = {
    path: ast.parse(path.read_text()) for path in Path(guardgen.__file__).parent.rglob("*.py")
}


def nodes(kind, outside=None):
    trees = (tree for path, tree in SOURCES.items() if str(path) != outside)
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def test_no_other_file_uses_a_private_name_that_is_not_guardgens_own():
    attributes = nodes(ast.Attribute, outside=private.__file__)
    ours = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    ours |= {
        node.name
        for node in nodes(ast.FunctionDef | ast.AsyncFunctionDef, outside=private.__file__)
    }
    used = {node.attr for node in attributes}
    used |= {part for node in nodes(ast.ImportFrom) for part in node.module.split(".")}
    assert {name for name in used - ours if name[0] == "_" and name[:2] != "__"} == set()


def test_the_base_model_is_found_inside_wrappers():
    model = make_model()
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    for wrapped in (model, adapted, torch.compile(adapted, backend="eager")):
        assert private.base_model(wrapped) is model


def test_each_way_of_compiling_is_recognised():
    plain, in_place, forward = (torch.nn.Linear(1, 1) for _ in range(3))
    in_place.compile(backend="eager")
    forward.forward = torch.compile(forward.forward, backend="eager")
    modules = (plain, torch.compile(plain, backend="eager"), in_place, forward)
    assert list(map(private.is_compiled, modules)) == [False, True, True, True]


def test_the_cache_goes_in_and_comes_out_under_these_names(model, tokenizer):
    inputs = encode(tokenizer, [SAFE])
    output = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True)
    cache = output[private.OUTPUT_CACHE]
    model(output.sequences[:, -1:], **{private.cache_keyword(model): cache})
    assert cache.get_seq_length() == output.sequences.shape[1]
    assert private.supports_dynamic_cache(model)
    assert not private.supports_dynamic_cache(make_model("rwkv"))


@pytest.mark.parametrize(
    "settings",
    [{}, {"min_p": 0.2}, {"bad_words_ids": [[7]], "top_k": 0}, {"repetition_penalty": 2.0}],
)
def test_the_logits_processors_are_those_of_generate(model, tokenizer, settings):
    inputs, settings = encode(tokenizer, [SAFE]), settings | {"do_sample": True}
    steps = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, **settings, **steps, max_new_tokens=1)
    config = private.generation_config(model, DEVICE, **settings)
    processors = private.logits_processors(model, config, inputs["input_ids"], [])
    assert torch.equal(processors(inputs["input_ids"], output.logits[0]), output.scores[0])
    assert not output.scores[0].isfinite().all()


def test_the_wrapper_prints_under_its_own_name(scan):
    assert repr(scan()).startswith("GuardedModel(")


def test_mistrals_own_tokenizer_is_replaced_by_the_models(saved, tokenizer):
    own = type("MistralCommonBackend", (), {"encode": staticmethod(tokenizer.encode)})()
    model, _ = load_model(saved / "model")
    assert fast_tokenizer(own, model).chat_template == tokenizer.chat_template
    with pytest.raises(guardgen.InputError, match="mistral_format=False"):
        fast_tokenizer(own, make_model())
