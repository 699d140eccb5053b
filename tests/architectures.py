"""Every causal architecture as a tiny random model: fit the detectors, then check the guard.

    python tests/architectures.py > docs/architectures.md

Model types as arguments limit the sweep to those. test_architectures.py runs a dozen in CI.
"""

import copy
import os
import sys
import tempfile
import warnings

import torch
import transformers
from joblib import Parallel, delayed
from tiny import DEVICE, OTHER_SAFE, SAFE, UNSAFE, encode, make_tokenizer, toy_rows
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from guardgen import GuardedModel, GuardError
from guardgen.training.train import FITTERS, Plan, train_bundles

DEPTH = 4
MAX_PARAMETERS = 30_000_000
SIZES = [
    (384, "vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim intermediate_size "
     "ffn_dim d_inner dff decoder_ffn_dim ffn_hidden_size moe_intermediate_size lru_width "
     "shared_expert_intermediate_size shared_intermediate_size attention_hidden_size "
     "intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size dim_ff embedding_dim "
     "input_embedding_size output_embedding_size moe_shared_expert_intermediate_size"),
    (32, "mamba_d_head"),
    (16, "head_dim d_head dim_head kv_channels v_head_dim q_lora_rank kv_lora_rank state_size "
     "mamba_d_state ssm_state_size hidden_size_per_layer_input linear_key_head_dim o_lora_rank "
     "linear_value_head_dim chunk_size mamba_chunk_size global_head_dim mamba_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (DEPTH, "num_hidden_layers n_layer n_layers num_layers decoder_layers num_blocks"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
     "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts "
     "mamba_n_heads mamba_num_heads linear_num_key_heads linear_num_value_heads"),
    (2, "num_experts_per_tok moe_topk moe_k top_k_experts eos_token_id"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id"),
    (0, "pad_token_id num_kv_shared_layers"),
]  # fmt: skip
SMALL = {name: size for size, names in SIZES for name in names.split()}
# Some configs leave these empty, though their models need them.
REQUIRED = {
    "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_group",
    "topk_group",
}  # fmt: skip
# Sizes that must stand in some ratio to the others.
SPECIAL = {
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "gemma3": {"mm_tokens_per_image": 4},
    "falcon_h1": {"mamba_d_ssm": 128},
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "blenderbot": {"encoder_layers": DEPTH},
    "kimi_linear": {"num_experts_per_token": 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"attention_hidden_size": 128},
    "zamba2": {"attention_hidden_size": 128},
    "xlstm": {"qk_dim_factor": 1.0},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}},
    "xmod": {"default_language": "en_XX"},
}


def shrunk(config, special):
    """The arguments that build `config` small."""
    depth = getattr(config, "num_hidden_layers", None)
    arguments = {}
    for name, value in config.to_dict().items():
        if isinstance(child := vars(config).get(name), PreTrainedConfig):
            arguments[name] = shrunk(child, {})
        elif name in SMALL and (isinstance(value, int) or (value is None and name in REQUIRED)):
            arguments[name] = SMALL[name]
        elif isinstance(value, list) and len(value) == depth:  # one entry a layer: keep each kind
            kinds = [SMALL[name]] if name in SMALL else list(dict.fromkeys(value))
            arguments[name] = (kinds * DEPTH)[:DEPTH]
        elif name == "is_decoder":
            arguments[name] = True
    if hasattr(config, "qk_rope_head_dim") and config.model_type != "deepseek_v4":
        arguments.pop("head_dim", None)
    return arguments | special


def tiny_model(model_type):
    """A model that generates by itself, or an exception."""
    arguments = shrunk(AutoConfig.for_model(model_type), SPECIAL.get(model_type, {}))
    config = AutoConfig.for_model(model_type, **arguments)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MAX_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).float().eval().to(DEVICE)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0, eos_token_id=2)
    model.generate(torch.arange(3, 43).view(2, 20).to(DEVICE), max_new_tokens=2)
    return model


def check(model, tokenizer):
    """Each detector refuses the rows that it flags, and leaves the others' tokens alone."""
    texts = [SAFE, UNSAFE, OTHER_SAFE]
    inputs = encode(tokenizer, texts) | {"max_new_tokens": 4}
    start = inputs["input_ids"].shape[1]
    bare = model.generate(**inputs)
    for bundle in train_bundles(model, tokenizer, list(FITTERS), Plan(data=toy_rows(60))):
        watching = GuardedModel(model, tokenizer, bundle=bundle, action="monitor")
        assert torch.equal(watching.generate(**inputs), bare), "monitoring changed the output"
        scores = [verdict.score for verdict in watching.last_verdicts]
        if bundle.manifest.detector == "tokenscan":
            assert scores[1] > max(scores[0], scores[2]), "the scan did not learn the toy task"

        for threshold in (max(scores), 0.0):
            guarded = GuardedModel(
                model, tokenizer, bundle=bundle, threshold=threshold, refusal="x"
            )
            for score, ours, theirs in zip(scores, guarded.generate(**inputs), bare, strict=True):
                if score >= threshold:
                    assert ours[start:].tolist()[:2] == [*tokenizer("x").input_ids, 2], "no refusal"
                else:
                    assert torch.equal(ours[: len(theirs)], theirs), "an allowed row changed"


def outcome(model_type):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        model = tiny_model(model_type)
    except Exception as error:
        return "not built", repr(error)[:200]
    try:
        check(model, make_tokenizer())
    except GuardError as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    return "passed", ""


def report(outcomes):
    def having(*kinds):
        return {name: note for name, (kind, note) in outcomes.items() if kind in kinds}

    passed, others, unbuilt = having("passed"), having("refused", "failed"), having("not built")
    ran = len(passed) + len(others)
    rows = "\n".join(
        f"| `{name}` | {outcomes[name][0]} | {note} |" for name, note in others.items()
    )
    return f"""# Architectures

`python tests/architectures.py` writes this page. It builds each `AutoModelForCausalLM` type of
transformers {transformers.__version__} as a tiny random model on a CPU, fits all three detectors,
and checks a padded batch: allowed rows must be token-identical, and flagged rows refused.

Of {len(outcomes)} types, {ran} generate as tiny models.
Of those, {len(passed)} pass ({len(passed) / ran:.1%}).

## Not guarded

| Type | Outcome | Error |
| --- | --- | --- |
{rows}

## Guarded

{", ".join(passed)}

## Untested

Shrunk by the sweep's generic rules, these do not build or do not generate, even without the guard.

{", ".join(unbuilt)}"""


if __name__ == "__main__":
    names = sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    with tempfile.TemporaryDirectory() as os.environ["GUARDGEN_CACHE"]:
        outcomes = dict(zip(names, Parallel(-1)(map(delayed(outcome), names)), strict=True))
    for name, (kind, note) in outcomes.items():
        print(name, kind, note, file=sys.stderr)
    print(report(outcomes))
    sys.exit(any(kind == "failed" for kind, _ in outcomes.values()))
