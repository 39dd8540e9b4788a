"""Tiny checkpoints in the published on-disk format, made from a seed and bit-identical on every machine.

Their output is nonsense, but it depends on every weight and setting, so `tests/goldens/` can hold what transformers
gives for them. Run `scripts/record-goldens` after changing a config or a weight here.

To add an architecture, write a function that lists its tensors and add an entry to `SPECS`.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

Config = dict[str, Any]

BOS, END_OF_TEXT, START_OF_TURN, END_OF_TURN = "<|bos|>", "<|eos|>", "<|turn|>", "<|end|>"
SPECIAL_TOKENS = (BOS, END_OF_TEXT, START_OF_TURN, END_OF_TURN)
# Single tokens that are not special, so they survive decoding, as Qwen's do.
MARKER_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# Each word is one token, as is each of its prefixes.
WORDS = (" blue", " sky", " the", " is", " and", " why", " sea", "Hello", "user", "system", "assistant", "tool", "\n\n")
VOCAB_SIZE = 336  # above the tokenizer's size, so a sampled id may have no text

CHAT_TEMPLATE = r"""
{%- if tools %}
    {{- '<|turn|>tools\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '<|end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role not in ['system', 'user', 'assistant', 'tool'] %}
        {{- raise_exception('Unknown role: ' + message.role) }}
    {%- elif message.role == 'system' and not loop.first %}
        {{- raise_exception('The system message must come first.') }}
    {%- endif %}
    {{- '<|turn|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' }}
        {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
        {{- '</tool_call>' }}
    {%- endfor %}
    {{- '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|turn|>assistant\n' }}
    {%- if enable_thinking %}{{ '<think>\n' }}{% endif %}
{%- endif %}
""".strip()


class Tensor(NamedTuple):
    """One stored tensor, drawn uniformly with this mean and standard deviation."""

    name: str
    shape: tuple[int, ...]
    std: float
    mean: float = 0.0
    copy_of: str | None = None


def linear(name: str, outputs: int, inputs: int, *, gain: float = 1.0, bias: bool = False) -> Iterator[Tensor]:
    yield Tensor(f"{name}.weight", (outputs, inputs), gain / math.sqrt(inputs))
    if bias:
        yield Tensor(f"{name}.bias", (outputs,), 0.2)


def norm(name: str, size: int, *, mean: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", (size,), 0.25, mean)


def dense_tensors(config: Config, *, qk_norm: bool = False, store_tied_head: bool = False) -> Iterator[Tensor]:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    q_size, kv_size = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    attention_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    sharpness = 1.5  # scores spread enough for attention to pick out a few positions

    embedding = Tensor("model.embed_tokens.weight", (config["vocab_size"], hidden), 2 / math.sqrt(hidden))
    yield embedding
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield norm(f"{layer}.input_layernorm", hidden)
        yield from linear(f"{layer}.self_attn.q_proj", q_size, hidden, gain=sharpness, bias=attention_bias)
        yield from linear(f"{layer}.self_attn.k_proj", kv_size, hidden, gain=sharpness, bias=attention_bias)
        yield from linear(f"{layer}.self_attn.v_proj", kv_size, hidden, bias=attention_bias)
        yield from linear(f"{layer}.self_attn.o_proj", hidden, q_size, bias=attention_bias)
        if qk_norm:
            yield norm(f"{layer}.self_attn.q_norm", head_dim, mean=sharpness)
            yield norm(f"{layer}.self_attn.k_norm", head_dim, mean=sharpness)
        yield norm(f"{layer}.post_attention_layernorm", hidden)
        yield from linear(f"{layer}.mlp.gate_proj", width, hidden, bias=mlp_bias)
        yield from linear(f"{layer}.mlp.up_proj", width, hidden, bias=mlp_bias)
        yield from linear(f"{layer}.mlp.down_proj", hidden, width, gain=2.0, bias=mlp_bias)
    # Of mixed sign, or a tied head would favour repeating the last token.
    yield Tensor("model.norm.weight", (hidden,), 1.0)
    if not config["tie_word_embeddings"]:
        yield embedding._replace(name="lm_head.weight")
    elif store_tied_head:
        yield embedding._replace(name="lm_head.weight", copy_of=embedding.name)


def qwen3_tensors(config: Config) -> Iterator[Tensor]:
    return dense_tensors(config, qk_norm=True, store_tied_head=True)


@dataclass(frozen=True)
class Spec:
    config: Config
    tensors: Callable[[Config], Iterator[Tensor]]
    adds_bos: bool = False  # in both the tokenizer and the template, as Llama 3 does
    shards: int = 1


COMMON: Config = {
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": 64,
    "intermediate_size": 128,
    "max_position_embeddings": 4096,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-3,  # large enough to show when it is ignored
    "tie_word_embeddings": False,
    "vocab_size": VOCAB_SIZE,
}
LLAMA: Config = {**COMMON, "architectures": ["LlamaForCausalLM"], "model_type": "llama", "rope_theta": 2000.0}
QWEN3: Config = {
    **COMMON,
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 32,
    "rope_theta": 5000.0,
}

SPECS: dict[str, Spec] = {
    "llama": Spec(
        {
            **LLAMA,
            "hidden_size": 96,
            "num_attention_heads": 6,
            # Of the eight frequencies, one is kept, two are blended and five are slowed.
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 48,
            },
        },
        dense_tensors,
        adds_bos=True,
        shards=2,
    ),
    "llama_biased": Spec(
        {
            **LLAMA,
            "attention_bias": True,
            "head_dim": 32,
            "mlp_bias": True,
            "rope_scaling": {"rope_type": "linear", "factor": 4.0},
            "tie_word_embeddings": True,
        },
        dense_tensors,
        adds_bos=True,
    ),
    "qwen3": Spec(
        # The window is set but switched off.
        {
            **QWEN3,
            "max_window_layers": 1,
            "sliding_window": 24,
            "tie_word_embeddings": True,
            "use_sliding_window": False,
        },
        qwen3_tensors,
    ),
    "qwen3_sliding": Spec(
        # Layers from `max_window_layers` on slide.
        {**QWEN3, "max_window_layers": 1, "sliding_window": 24, "use_sliding_window": True},
        qwen3_tensors,
    ),
}
ARCHITECTURES = tuple(SPECS)


def make_checkpoint(name: str, directory: str | Path) -> Path:
    """Write the checkpoint `name` into `directory`, which is created if need be, and return that folder."""
    spec, folder = SPECS[name], Path(directory)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _write_tokenizer(folder, adds_bos=spec.adds_bos)
    bos_id, *end_ids = map(tokenizer.token_to_id, (BOS, END_OF_TURN, END_OF_TEXT))
    # As in published checkpoints, config.json names a BOS even where none is used, and only one of the end ids.
    _write_json(folder / "config.json", {**spec.config, "bos_token_id": bos_id, "eos_token_id": end_ids[0]})
    _write_json(folder / "generation_config.json", {"eos_token_id": end_ids})
    _write_weights(folder, {tensor.name: _draw(name, tensor) for tensor in spec.tensors(spec.config)}, spec.shards)
    return folder


def random_bits(seed: str, count: int) -> np.ndarray:
    """`count` random 16-bit integers. A hash, because NumPy's generators may change between releases."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(2 * count), dtype="<u2")


def _draw(seed: str, tensor: Tensor) -> np.ndarray:
    # Only arithmetic that IEEE 754 rounds exactly, so that no maths library can change a bit.
    bits = random_bits(f"{seed}/{tensor.copy_of or tensor.name}", math.prod(tensor.shape))
    uniform = (bits.astype(np.float64) - 32767.5) / 32768
    values = tensor.mean + uniform * (tensor.std * math.sqrt(3))
    return values.astype(np.float32).astype(ml_dtypes.bfloat16).reshape(tensor.shape)


def _write_weights(folder: Path, weights: dict[str, np.ndarray], shards: int) -> None:
    metadata = {"format": "pt"}
    if shards == 1:
        save_file(weights, folder / "model.safetensors", metadata)
        return
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    weight_map = {name: files[index * shards // len(weights)] for index, name in enumerate(weights)}
    for file in files:
        save_file({name: weights[name] for name in weights if weight_map[name] == file}, folder / file, metadata)
    total_size = sum(weight.nbytes for weight in weights.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    _write_json(folder / "model.safetensors.index.json", index)


def _byte_alphabet() -> list[str]:
    """The character that byte-level BPE writes for each byte. Unprintable bytes take the code points from 256 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def _build_bpe() -> models.BPE:
    """Ids 0 to 255 are the bytes themselves; merges that spell out `WORDS` follow."""
    alphabet = _byte_alphabet()
    vocab = {character: byte for byte, character in enumerate(alphabet)}
    merges = []
    for word in WORDS:
        token, *rest = (alphabet[byte] for byte in word.encode())
        for character in rest:
            if token + character not in vocab:
                vocab[token + character] = len(vocab)
                merges.append((token, character))
            token += character
    return models.BPE(vocab, merges)


def _write_tokenizer(folder: Path, *, adds_bos: bool) -> Tokenizer:
    tokenizer = Tokenizer(_build_bpe())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKER_TOKENS])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, tokenizer.token_to_id(BOS))]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "bos_token": BOS if adds_bos else None,
        "chat_template": ("{{- bos_token }}\n" if adds_bos else "") + CHAT_TEMPLATE,
        "clean_up_tokenization_spaces": False,
        "eos_token": END_OF_TURN,
        "model_max_length": COMMON["max_position_embeddings"],
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    _write_json(folder / "tokenizer_config.json", settings)
    return tokenizer


def _write_json(path: Path, value: Config) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", encoding="utf-8")
