"""transformers' rotary embeddings at the real models' sizes, far into a long context."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextRotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

Json = dict[str, Any]

POSITION = 260_000
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
QWEN3 = {"rope_type": "default", "rope_theta": 1e6}
QWEN3_YARN = QWEN3 | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
EXPLICIT_YARN = QWEN3_YARN | {"beta_fast": 24.0, "beta_slow": 2.0, "attention_factor": 1.25, "truncate": False}
QWEN3_5 = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_interleaved": True,
    "mrope_section": [11, 11, 10],
}
QWEN3_5_YARN = QWEN3_5 | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262_144}
GEMMA4 = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
# Name, config, module, head size, context and parameters. YaRN is switched on without raising the context, as users do.
SETTINGS = [
    ("llama3", transformers.LlamaConfig, LlamaRotaryEmbedding, 128, 131_072, LLAMA3),
    ("qwen3", transformers.Qwen3Config, Qwen3RotaryEmbedding, 128, 40_960, QWEN3),
    ("qwen3_yarn", transformers.Qwen3Config, Qwen3RotaryEmbedding, 128, 40_960, QWEN3_YARN),
    ("explicit_yarn", transformers.Qwen3Config, Qwen3RotaryEmbedding, 128, 131_072, EXPLICIT_YARN),
    ("qwen3_5", transformers.Qwen3_5TextConfig, Qwen3_5TextRotaryEmbedding, 256, 262_144, QWEN3_5),
    ("qwen3_5_yarn", transformers.Qwen3_5TextConfig, Qwen3_5TextRotaryEmbedding, 256, 262_144, QWEN3_5_YARN),
]


def cases() -> Iterator[Json]:
    inputs = (torch.zeros(1), torch.tensor([[POSITION]]))
    for name, config_class, module_class, head_dim, context, parameters in SETTINGS:
        config = config_class(head_dim=head_dim, max_position_embeddings=context, rope_parameters=dict(parameters))
        module = module_class(config)
        yield _case(name, head_dim, context, parameters, module.inv_freq, *module(*inputs))

    context = 262_144
    module = Gemma4TextRotaryEmbedding(
        transformers.Gemma4TextConfig(
            head_dim=256, global_head_dim=512, max_position_embeddings=context, rope_parameters=copy.deepcopy(GEMMA4)
        )
    )
    for name, kind, head_dim in (("sliding", "sliding_attention", 256), ("proportional", "full_attention", 512)):
        frequencies = getattr(module, f"{kind}_inv_freq")
        yield _case(f"gemma4_{name}", head_dim, context, GEMMA4[kind], frequencies, *module(*inputs, kind))


def _case(
    name: str,
    head_dim: int,
    context: int,
    parameters: Json,
    frequencies: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
) -> Json:
    return {
        "name": name,
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rope_parameters": parameters,
        "position": POSITION,
        "frequencies": _shortest(frequencies),
        "cos": _shortest(cos[0, 0, : len(frequencies)]),
        "sin": _shortest(sin[0, 0, : len(frequencies)]),
    }


def _shortest(values: torch.Tensor) -> list[float]:
    """The fewest digits that give the same bits when read as float32."""
    short = [float(str(value)) for value in values.numpy()]
    assert np.array_equal(np.float32(short), values.numpy())
    return short
