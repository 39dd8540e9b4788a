"""Every program that a runner can launch, with the shapes of its arguments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.engine.plan import Capacity
from jaxserve.models.base import CausalLM
from jaxserve.runner import sampling
from jaxserve.runner.device import Device
from jaxserve.runner.forward_pass import ForwardPass, Weights
from jaxserve.runner.placement import Placeholders
from jaxserve.runner.program import Program
from jaxserve.runner.shapes import SCORING_ROWS, ladders, row_capacity
from jaxserve.runner.upload import ROW_WIDTH, Rows


class Programs:
    """Needs only shapes, so the model may be unloaded."""

    def __init__(
        self, model: CausalLM, capacity: Capacity, device: Device, max_logprobs: int, shapes: Placeholders
    ) -> None:
        def hidden(count: int) -> Any:
            return shapes.array(count, model.hidden_size, dtype=model.dtype)

        def logits(count: int) -> Any:
            return shapes.array(count, vocab, dtype=jnp.float32)

        def bits(count: int) -> Any:
            return shapes.array(count, -(-vocab // 8), dtype=jnp.uint8)

        def rows(count: int) -> Rows:
            return Rows(shapes.array(count, ROW_WIDTH))

        weights, structure = shapes.weights(model), jax.tree.structure(model)
        vocab, most_rows, ints = model.vocab_size, row_capacity(capacity.max_num_seqs), shapes.array
        self.sampler = sampler = sampling.SamplerState.placeholders(capacity.max_num_seqs, vocab, shapes)
        bits_per_pass = 4 if device.is_gpu else 1  # A GPU's passes are bound by memory, a CPU's by arithmetic.
        alternatives = min(max_logprobs, vocab)

        def head(weights: Weights, *padded: Any, size: int) -> tuple[jax.Array, Rows, jax.Array]:
            last_hidden, rows, positions = jax.tree.map(lambda array: array[:size], padded)
            return jax.tree.unflatten(structure, weights).logits(last_hidden), rows, positions

        def pick_for_scoring(hidden: jax.Array, indices: jax.Array) -> jax.Array:
            return jnp.pad(hidden[indices], [(0, most_rows - SCORING_ROWS), (0, 0)])

        self.token_ladder, self.row_ladder = ladders(capacity, model, device.is_gpu)
        by_tokens, by_rows = self.token_ladder.sizes, self.row_ladder.sizes
        one_program = device.is_gpu or device.backend.name != "xla"  # Interpreting rehearses what a GPU would run.
        self.forward = ForwardPass(model, capacity, device.backend, by_tokens, shapes, one_program=one_program)
        self.pick_for_scoring = Program(pick_for_scoring, by_tokens, lambda n: (hidden(n), ints(SCORING_ROWS)))
        self.head = Program(
            head, by_rows, lambda _: (weights, hidden(most_rows), rows(most_rows), ints(most_rows)), sized=True
        )
        self.install = Program(
            sampling.install,
            (1,),
            lambda _: (sampler, ints(), ints(vocab), shapes.array(vocab, dtype=jnp.float32)),
            updates=True,
        )
        self.forbid = Program(sampling.forbid, by_rows, lambda n: (logits(n), bits(n)))
        self.adjust = Program(sampling.adjust, by_rows, lambda n: (logits(n), rows(n), sampler, bits(n), ints(n)))
        self.keep_top_k, self.keep_top_p = (
            Program(functools.partial(stage, bits_per_pass=bits_per_pass), by_rows, lambda n: (logits(n), rows(n)))
            for stage in (sampling.keep_top_k, sampling.keep_top_p)
        )
        self.add_noise = Program(sampling.add_noise, by_rows, lambda n: (logits(n), rows(n), ints(n)))
        self.choose = Program(
            sampling.choose, by_rows, lambda n: (sampler, logits(n), logits(n), rows(n)), updates=True
        )
        self.score = Program(
            functools.partial(sampling.score, alternatives=alternatives), by_rows, lambda n: (logits(n), ints(n))
        )

    def all(self) -> list[Program]:
        return self.forward.programs + [program for program in vars(self).values() if isinstance(program, Program)]
