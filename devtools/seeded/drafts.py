"""Draft models for the seeded checkpoints: Gemma 4's assistants, and EAGLE-3 in both of its layouts."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from devtools.seeded.files import write_json
from devtools.seeded.gemma4 import FULL, SLIDING, TEXT
from devtools.seeded.spec import COMMON, VOCAB_SIZE, Config
from devtools.seeded.tensors import SHARPNESS, Tensor, draw, final_norm, linear, mlp, norm, random_bits, vocabulary

TAPS = "eagle_aux_hidden_state_layer_ids"


class Draft(NamedTuple):
    target: str
    config: Config
    tensors: Callable[[Config], Iterator[Tensor]]


def assistant_tensors(config: Config) -> Iterator[Tensor]:
    text, backbone = config["text_config"], config["backbone_hidden_size"]
    hidden = text["hidden_size"]
    yield vocabulary("model.embed_tokens", text["vocab_size"], hidden)
    yield from linear("pre_projection", hidden, 2 * backbone)
    for index, kind in enumerate(text["layer_types"]):
        layer, head_dim = f"model.layers.{index}", text["global_head_dim" if kind == FULL else "head_dim"]
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            yield norm(f"{layer}.{name}_layernorm", hidden)
        yield from linear(f"{layer}.self_attn.q_proj", text["num_attention_heads"] * head_dim, hidden)
        yield from linear(f"{layer}.self_attn.o_proj", hidden, text["num_attention_heads"] * head_dim)
        yield norm(f"{layer}.self_attn.q_norm", head_dim, mean=SHARPNESS)
        yield from mlp(f"{layer}.mlp", hidden, text["intermediate_size"])
        yield Tensor(f"{layer}.layer_scalar", (1,), 0.1, 0.75)
    yield final_norm("model.norm", hidden)
    yield from linear("post_projection", backbone, hidden)
    if config["use_ordered_embeddings"]:
        yield from linear("masked_embedding.centroids", config["num_centroids"], hidden)


def eagle3_tensors(config: Config) -> Iterator[Tensor]:
    """The authors' layout has its own name for the layer, and leaves the embedding to the target."""
    own, is_speculators = config.get("transformer_layer_config", config), "transformer_layer_config" in config
    hidden, head_dim, layers = own["hidden_size"], own["head_dim"], own["num_hidden_layers"]
    names = [f"layers.{index}" for index in range(layers)] if is_speculators else ["midlayer"]
    if is_speculators:
        yield vocabulary("embed_tokens", own["vocab_size"], hidden)
    if config.get("norm_before_fc"):
        yield norm("input_norm", 3 * hidden)
    yield from (norm(f"fc_norm.{tap}", hidden) for tap in range(3) if config.get("fc_norm"))
    yield from linear("fc", hidden, 3 * hidden, gain=0.5)
    yield norm(f"{names[0]}.hidden_norm", hidden)
    for layer in names:
        inputs, q_size = hidden * (1 + (layer == names[0])), own["num_attention_heads"] * head_dim
        yield norm(f"{layer}.input_layernorm", hidden)
        yield from linear(f"{layer}.self_attn.q_proj", q_size, inputs, gain=SHARPNESS)
        yield from linear(f"{layer}.self_attn.k_proj", own["num_key_value_heads"] * head_dim, inputs, gain=SHARPNESS)
        yield from linear(f"{layer}.self_attn.v_proj", own["num_key_value_heads"] * head_dim, inputs)
        yield from linear(f"{layer}.self_attn.o_proj", hidden, q_size, gain=2.0)
        if own["model_type"] == "qwen3":
            yield from (norm(f"{layer}.self_attn.{letter}_norm", head_dim, mean=SHARPNESS) for letter in "qk")
        yield norm(f"{layer}.post_attention_layernorm", hidden)
        yield from mlp(f"{layer}.mlp", hidden, own["intermediate_size"])
    yield final_norm("norm", hidden)
    yield vocabulary("lm_head", config["draft_vocab_size"], hidden)


def token_maps(name: str, config: Config) -> dict[str, np.ndarray]:
    vocab = config.get("text_config", config.get("transformer_layer_config", config))["vocab_size"]
    shuffled = random_bits(f"{name}/tokens", vocab).argsort(kind="stable").astype(np.int64)
    if config.get("use_ordered_embeddings"):
        return {"masked_embedding.token_ordering": shuffled}
    if (known := config.get("draft_vocab_size", vocab)) == vocab:
        return {}
    kept = np.sort(shuffled[:known])
    return {"d2t": kept - np.arange(known), "t2d": np.isin(np.arange(vocab), kept)}


def assistant(architecture: str, model_type: str, *, clustered: bool, **changes: object) -> Config:
    text = TEXT | {
        "final_logit_softcapping": None,
        "hidden_size": 32,
        "layer_types": [SLIDING, FULL],
        "model_type": f"{model_type}_text",
        "num_attention_heads": 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 0,
    }
    return {
        "architectures": [architecture],
        "backbone_hidden_size": TEXT["hidden_size"],
        "centroid_intermediate_top_k": 4,
        "dtype": "bfloat16",
        "model_type": f"{model_type}_assistant",
        "num_centroids": 28,
        "text_config": text | changes,
        "tie_word_embeddings": True,
        "use_ordered_embeddings": clustered,
    }


def speculator(layer: Config, **changes: object) -> Config:
    proposals = [{"proposal_type": "greedy", "speculative_tokens": 3}]
    return {
        "architectures": ["Eagle3Speculator"],
        "draft_vocab_size": 128,
        TAPS: [0, 1, 2],
        "norm_before_residual": True,
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": proposals,
            "verifier": {"architectures": [], "name_or_path": None},
        },
        "speculators_model_type": "eagle3",
        "target_hidden_size": None,
        "transformer_layer_config": EAGLE3 | layer,
    } | changes


EAGLE3: Config = {**COMMON, "head_dim": 16, "model_type": "llama", "num_hidden_layers": 1, "rope_theta": 700.0}
SPECS = {
    "gemma4_e2b_assistant": Draft(
        "gemma4_e2b",
        assistant("Gemma4AssistantForCausalLM", "gemma4", clustered=True, num_key_value_heads=1),
        assistant_tensors,
    ),
    "gemma4_unified_assistant": Draft(
        "gemma4_unified",
        assistant(
            "Gemma4UnifiedAssistantForCausalLM",
            "gemma4_unified",
            clustered=False,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
        ),
        assistant_tensors,
    ),
    "llama_eagle3": Draft("llama", speculator({"hidden_size": 96}, draft_vocab_size=100), eagle3_tensors),
    "gemma4_e2b_eagle3": Draft(
        "gemma4_e2b",
        {
            **EAGLE3,
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": 128,
            "eagle_config": {TAPS: [1, 2, 3]},
        },
        eagle3_tensors,
    ),
    "qwen3_5_eagle3": Draft(
        "qwen3_5",
        speculator(
            {"model_type": "qwen3", "num_hidden_layers": 2},
            draft_vocab_size=VOCAB_SIZE,
            fc_norm=True,
            norm_before_residual=False,
            norm_output=True,
        ),
        eagle3_tensors,
    ),
    "qwen2_eagle3": Draft(
        "qwen2", speculator({"layer_types": [SLIDING], "sliding_window": 20}, norm_before_fc=True), eagle3_tensors
    ),
}


def make_draft(name: str, directory: str | Path, **changes: object) -> Path:
    """Writes that draft model, with those keys of its config changed, and returns its folder."""
    spec, folder = SPECS[name], Path(directory)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config := spec.config | changes)
    weights = {tensor.name: draw(name, tensor) for tensor in spec.tensors(config)} | token_maps(name, config)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
