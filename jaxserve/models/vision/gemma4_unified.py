"""Gemma 4 12B's way in for images: a tower of no layers, which projects each token's square of pixels by itself."""

import jax
import jax.numpy as jnp

from jaxserve.layers.cache import StepContext
from jaxserve.layers.linear import Linear
from jaxserve.layers.norm import rms
from jaxserve.layers.vision import LayerNorm, product
from jaxserve.models.hf_config import HFConfig
from jaxserve.models.vision.base import Tower
from jaxserve.models.vision.gemma4 import image_format
from jaxserve.weights.weight import Source, value, weight

_EPS = 1e-5


class PatchEmbedder(Tower):
    name, tensors = "model.vision_embedder", ("model.vision_embedder.*", "model.embed_vision.*")

    def __init__(self, config: HFConfig, processor: HFConfig, devices: int, dtype: jnp.dtype) -> None:
        vision = HFConfig(config.optional("vision_config", dict, {}))
        self.read_patching(vision, processor, vision.size("pooling_kernel_size"), mean=0, std=1)
        processor.expect("pooling_kernel_size", self.across)
        width, places, pixels = vision.size("mm_embed_dim"), vision.size("mm_posemb_size"), 3 * self.side**2
        self.two_way = config.optional("use_bidirectional_attention", str, None) == "vision"
        self.format = image_format(config, processor, self.side, longest_side=places * self.side)

        self.patch_ln1, self.patch_ln2, self.pos_norm = (LayerNorm(size, _EPS) for size in (pixels, width, width))
        self.input = Linear({"patch_dense": width}, pixels, dtype, bias=True)
        self.positions = weight(dtype, Source("pos_embedding", (places, 2, width)))
        self.output = Linear({"../model.embed_vision.embedding_projection": config.size("hidden_size")}, width, dtype)
        self.eps = vision.norm_eps
        self.activation_width = (2 * pixels + 4 * width) // self.patches_per_token

    def embed(self, squares: jax.Array, grid: jax.Array, step: StepContext) -> tuple[jax.Array, None]:
        x = self.patch_ln2(
            product(self.input, self.patch_ln1(self.normalised(squares).reshape(len(squares), -1)), step)
        )
        (rows, columns), table = jnp.divmod(jnp.arange(len(x)), grid[1]), value(self.positions)
        return self.pos_norm(x + table[columns, 0] + table[rows, 1]), None

    def finish(self, x: jax.Array, step: StepContext) -> jax.Array:
        return product(self.output, rms(x, self.eps), step)
