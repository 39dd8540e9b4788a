"""Real models' sizes, for tests that need no weights."""

import copy
import json
import shutil

PUBLISHED = [
    "Llama-3.1-8B-Instruct",
    "Qwen3-0.6B",
    "Qwen3-30B-A3B",
    "Qwen3.5-2B",
    "Qwen3.5-35B-A3B",
    "Qwen3.5-35B-A3B-FP8",
    "gemma-4-26B-A4B-it",
    "gemma-4-31B-it",
    "gemma-4-E2B-it",
]
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def published_config(shared_models, name, layers=None):
    """With `layers`, the model is cut to its first ones."""
    config = json.loads(next((shared_models / "published").glob(f"**/{name}/config.json")).read_text())
    return shortened(config, layers) if layers else config


def weightless_checkpoint(shared_models, name, folder, layers=None):
    """A published model's small files, with the tokenizer of its stand-in."""
    shutil.copytree(next((shared_models / "published").glob(f"**/{name}")), folder, copy_function=shutil.copyfile)
    (folder / "config.json").write_text(json.dumps(published_config(shared_models, name, layers)))
    stand_in = shared_models / "talking" / ("gemma4-31b-like" if "gemma" in name else "qwen3_5-2b-like")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(stand_in / file, folder / file)
    return folder


def shortened(config, layers):
    config = copy.deepcopy(config)
    text = config.get("text_config", config)
    text["num_hidden_layers"] = layers
    if "layer_types" in text:
        del text["layer_types"][layers:]
    return config


# The sizes of two published draft models.
DRAFT_MODELS = {
    "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3": {
        "speculators_model_type": "eagle3",
        "draft_vocab_size": 32000,
        "norm_before_residual": True,
        "transformer_layer_config": LLAMA_8B | {"num_hidden_layers": 1},
    },
    "google/gemma-4-26B-A4B-it-assistant": {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "backbone_hidden_size": 2816,
        "text_config": {
            "attention_k_eq_v": True,
            "global_head_dim": 512,
            "head_dim": 256,
            "hidden_size": 1024,
            "intermediate_size": 8192,
            "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
            "max_position_embeddings": 262144,
            "num_attention_heads": 16,
            "num_global_key_value_heads": 2,
            "num_hidden_layers": 4,
            "num_key_value_heads": 8,
            "rope_parameters": {
                "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
                "sliding_attention": {"rope_theta": 1e4},
            },
            "sliding_window": 1024,
            "vocab_size": 262144,
        },
    },
}


def draft_options(name, folder, drafts=3):
    """For an engine with one of those, whose config is written into `folder`."""
    (folder / "config.json").write_text(json.dumps(DRAFT_MODELS[name]))
    return {"speculative_config": {"model": str(folder), "num_speculative_tokens": drafts}}
