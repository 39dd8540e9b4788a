"""Runs the vision tower on one image, and leaves the embeddings on the device for the steps that read them.

One program serves all layers: that compiles in a fraction of the time, and launches cost little beside an image.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.engine.plan import Encoding
from jaxserve.layers.cache import StepContext
from jaxserve.layers.vision import PAGE, image_context
from jaxserve.models.base import CausalLM
from jaxserve.models.vision.base import Tower
from jaxserve.runner.batch import StaticArgs
from jaxserve.runner.forward_pass import Weights
from jaxserve.runner.placement import Placeholders
from jaxserve.runner.program import Program
from jaxserve.runner.shapes import Ladder

_FEWEST_TOKENS = 256


def image_ladder(tower: Tower, max_model_len: int) -> Ladder:
    """The tokens of the largest image and its halves, in whole pages."""
    largest = min(tower.format.most_tokens, max_model_len)
    halvings = range(max((largest // _FEWEST_TOKENS).bit_length(), 1))
    return Ladder(tuple(-(-largest // (PAGE << count)) * PAGE for count in reversed(halvings)))


def most_patches(model: CausalLM, max_model_len: int) -> int:
    return image_ladder(model.tower, max_model_len).sizes[-1] * model.tower.patches_per_token if model.tower else 0


class TowerPass:
    def __init__(
        self, tower: Tower, static: StaticArgs, embeddings: Any, shapes: Placeholders, options: dict[str, Any] | None
    ) -> None:
        self._tower, self.ladder = tower, image_ladder(tower, static.capacity.max_model_len)
        sizes, grid, first = self.ladder.sizes, shapes.array(2), next(iter(tower.layers), None)

        def context(grid: jax.Array, patches: int) -> StepContext:
            live, most = grid[0] * grid[1] * tower.patches_per_token, sizes[-1] * tower.patches_per_token
            return image_context(live, patches, most, static.backend, static.split)

        def loaded(module: Any, weights: Weights) -> Any:
            return jax.tree.unflatten(jax.tree.structure(module), weights)

        def begin(weights: Weights, squares: jax.Array, grid: jax.Array) -> tuple[jax.Array, Any]:
            return loaded(tower, weights).embed(squares, grid, context(grid, len(squares) * tower.patches_per_token))

        def layer(x: jax.Array, weights: Weights, shared: Any, grid: jax.Array) -> tuple[jax.Array, None]:
            return loaded(first, weights)(x, shared, context(grid, len(x))), None

        def end(embeddings: jax.Array, weights: Weights, x: jax.Array, grid: jax.Array, rows: jax.Array) -> Any:
            return embeddings.at[rows].set(loaded(tower, weights).finish(x, context(grid, len(x))), mode="drop"), None

        def activations(size: int) -> Any:
            return shapes.copied(self.begin.trace(size).out_info)

        def squares(size: int) -> Any:
            return shapes.array(size, tower.side, tower.side, 3, dtype=jnp.uint8)

        program = functools.partial(Program, options=options)
        self.begin: Program = program(begin, sizes, lambda n: (shapes.weights(tower), squares(n), grid))
        self.layer = program(
            layer,
            sizes if first else (),
            lambda n: (activations(n)[0], shapes.weights(first), activations(n)[1], grid),
            True,
        )
        self.end = program(
            end,
            sizes,
            lambda n: (embeddings, shapes.weights(tower), activations(n)[0], grid, shapes.array(n)),
            updates=True,
        )
        self.programs = [self.begin, self.layer, self.end]
        self._weights: list[Weights] = []  # the tower's, then each layer's

    def forget_weights(self) -> None:
        self._weights = []

    def __call__(self, embeddings: jax.Array, encoding: Encoding) -> jax.Array:
        (image, rows), side = encoding, self._tower.side
        squares = np.zeros((self.ladder.fit(image.tokens), side, side, 3), np.uint8)
        pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.rows, side, image.columns, side, 3)
        squares[: image.tokens] = pixels.swapaxes(1, 2).reshape(-1, side, side, 3)
        return self._encode(embeddings, squares, (image.rows, image.columns), rows)

    def warm_up(self, embeddings: jax.Array) -> jax.Array:
        """Runs each size on a blank image, whose embeddings go nowhere."""
        for size in self.ladder.sizes:
            squares = np.zeros((size, self._tower.side, self._tower.side, 3), np.uint8)
            embeddings = self._encode(embeddings, squares, (1, 1), np.zeros(0, np.int32)).block_until_ready()
        return embeddings

    def _encode(
        self, embeddings: jax.Array, squares: np.ndarray, shape: tuple[int, int], rows: np.ndarray
    ) -> jax.Array:
        self._weights = self._weights or list(map(jax.tree.leaves, (self._tower, *self._tower.layers)))
        (whole, *layers), size, grid = self._weights, len(squares), np.array(shape, np.int32)
        x, shared = self.begin[size](whole, squares, grid)
        for weights in layers:
            x, _ = self.layer[size](x, weights, shared, grid)
        padded_rows = np.pad(rows, (0, size - len(rows)), constant_values=len(embeddings))
        return self.end[size](embeddings, whole, x, grid, padded_rows)[0]
