"""Gemma 4's vision tower: the text layers' outline over an image scaled to one area, then an average for each token."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.engine.request import ImageFormat
from jaxserve.layers.cache import StepContext
from jaxserve.layers.linear import Linear
from jaxserve.layers.norm import NormStyle, RMSNorm, rms
from jaxserve.layers.rotary import Rotary, Rotation
from jaxserve.layers.vision import PatchAttention, product, tower_axis
from jaxserve.models.hf_config import HFConfig
from jaxserve.models.vision.base import Tower
from jaxserve.weights.split import Axis, Dim
from jaxserve.weights.weight import Source, value, vector, weight

Rotations = tuple[Rotation, Rotation]  # for each half of a head: by column, then by row


class Projection(nnx.Module):
    """A product that may clamp what goes in and what comes out."""

    def __init__(self, vision: HFConfig, outputs: Dim, inputs: Dim, dtype: jnp.dtype) -> None:
        self.linear = Linear({"linear": outputs}, inputs, dtype)
        names = ("input_min", "input_max", "output_min", "output_max")
        clamps = vision.optional("use_clipped_linears", bool, False)
        self.bounds = nnx.List([weight(jnp.float32, Source(f"../{name}", ())) for name in names if clamps])

    def __call__(self, x: jax.Array, step: StepContext) -> jax.Array:
        bounds = [value(bound) for bound in self.bounds]
        return jnp.clip(product(self.linear, jnp.clip(x, *bounds[:2]), step), *bounds[2:])


class SelfAttention(nnx.Module):
    def __init__(self, vision: HFConfig, attention: PatchAttention, style: NormStyle, dtype: jnp.dtype) -> None:
        width, heads = vision.size("hidden_size"), attention.heads
        self.attention, self.eps = attention, style.eps
        self.q_proj, self.k_proj, self.v_proj = (Projection(vision, heads, width, dtype) for _ in range(3))
        self.o_proj = Projection(vision, width, heads, dtype)
        self.q_norm, self.k_norm = RMSNorm(heads.unit, style), RMSNorm(heads.unit, style)

    def __call__(self, x: jax.Array, rotations: Rotations, step: StepContext) -> jax.Array:
        def turned(heads: jax.Array) -> jax.Array:
            return jnp.concatenate(list(map(Rotation.apply, rotations, jnp.split(heads, 2, axis=2))), axis=2)

        shape = len(x), -1, self.attention.heads.unit
        q, k, v = (projection(x, step).reshape(shape) for projection in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(self.attention(turned(self.q_norm(q)), turned(self.k_norm(k)), rms(v, self.eps), step), step)


class MLP(nnx.Module):
    def __init__(self, vision: HFConfig, hidden: Axis, dtype: jnp.dtype) -> None:
        width = vision.size("hidden_size")
        self.gate_proj, self.up_proj = (Projection(vision, hidden, width, dtype) for _ in range(2))
        self.down_proj = Projection(vision, width, hidden, dtype)

    def __call__(self, x: jax.Array, step: StepContext) -> jax.Array:
        return self.down_proj(jax.nn.gelu(self.gate_proj(x, step)) * self.up_proj(x, step), step)


class Layer(nnx.Module):
    def __init__(self, width: int, style: NormStyle, attention: SelfAttention, mlp: MLP) -> None:
        self.self_attn, self.mlp = attention, mlp
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(width, style), RMSNorm(width, style)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = RMSNorm(width, style), RMSNorm(width, style)

    def __call__(self, x: jax.Array, rotations: Rotations, step: StepContext) -> jax.Array:
        x += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), rotations, step))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x), step))


class Encoder(nnx.Module):
    def __init__(self, layers: list[Layer]) -> None:
        self.layers = nnx.List(layers)


class Gemma4Tower(Tower):
    name, tensors = "model.vision_tower", ("model.vision_tower.*", "model.embed_vision.*")

    def __init__(self, config: HFConfig, processor: HFConfig, devices: int, dtype: jnp.dtype) -> None:
        vision = HFConfig(config.optional("vision_config", dict, {}))
        self.read_patching(vision, processor, vision.size("pooling_kernel_size"), mean=0, std=1)
        width, hidden = vision.size("hidden_size"), vision.size("intermediate_size")
        heads, head_dim = vision.size("num_attention_heads"), vision.size("head_dim")
        vision.expect("hidden_activation", "gelu_pytorch_tanh")
        vision.expect("num_key_value_heads", heads)
        processor.expect("pooling_kernel_size", self.across)
        self.two_way = config.optional("use_bidirectional_attention", str, None) == "vision"
        places = vision.size("position_embedding_size")
        self.format = image_format(config, processor, self.side, longest_side=places * self.patch_size)

        style, inner = NormStyle(vision.norm_eps), tower_axis("mlp", hidden, devices)
        self.eps = style.eps
        self.attention = PatchAttention(tower_axis("heads", heads, devices, head_dim), 1.0, dtype)
        self.input = Linear({"patch_embedder.input_proj": width}, 3 * self.patch_size**2, dtype)
        self.positions = weight(dtype, Source("patch_embedder.position_embedding_table", (2, places, width)))
        self.encoder = Encoder(
            [
                Layer(width, style, SelfAttention(vision, self.attention, style, dtype), MLP(vision, inner, dtype))
                for _ in range(vision.size("num_hidden_layers"))
            ]
        )
        self.standardizes = vision.optional("standardize", bool, False)
        if self.standardizes:
            self.std_bias, self.std_scale = (vector(name, width, jnp.float32) for name in ("std_bias", "std_scale"))
        self.output = Linear({"../model.embed_vision.embedding_projection": config.size("hidden_size")}, width, dtype)
        rope = HFConfig(vision.optional("rope_parameters", dict, {}))
        rope.expect("rope_type", "default", "axial")
        self.rotary = Rotary.from_parameters({"rope_theta": rope.optional("rope_theta", float, 100)}, head_dim // 2)
        self.activation_width = 3 * hidden + 4 * width

    @property
    def layers(self) -> Sequence[nnx.Module]:
        return list(self.encoder.layers)

    def embed(self, squares: jax.Array, grid: jax.Array, step: StepContext) -> tuple[jax.Array, Rotations]:
        (pixels, places), table = self.patches(squares, grid), value(self.positions)
        rows, columns = places.T
        x = product(self.input, 2 * pixels.reshape(len(pixels), -1) - 1, step) + table[0, columns] + table[1, rows]
        return x, (self.rotary.at(columns), self.rotary.at(rows))

    def finish(self, x: jax.Array, step: StepContext) -> jax.Array:
        """Until the norm, these values are beyond float16's range."""
        x = x.reshape(-1, self.patches_per_token, x.shape[1]).mean(1) * math.sqrt(x.shape[1])
        if self.standardizes:
            x = (x - value(self.std_bias)) * value(self.std_scale)
        return product(self.output, rms(x, self.eps), step)


def image_format(config: HFConfig, processor: HFConfig, side: int, longest_side: int) -> ImageFormat:
    return ImageFormat(
        config.size("image_token_id"),
        side,
        processor.size("max_soft_tokens", 280) * side**2,
        longest_side=longest_side,
        opener=(config.size("boi_token_id"),),
        closer=(config.size("eoi_token_id"),),
    )
