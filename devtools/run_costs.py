"""What a recorded run of the scheduler would spend on a GPU, and how fast a card could be at that. All are estimates.

Launches and the bytes of weights and activations are read from the compiled program of each step's size. The bytes of
caches and the arithmetic follow from the model's shapes and the step's own rows.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from flax import nnx

from devtools.launches import compile_launches
from devtools.step_costs import Costs
from jaxserve.layers.attention import Attention
from jaxserve.layers.linear import Embedding, Linear
from jaxserve.layers.moe import Experts
from jaxserve.runner.sampling import Stages
from jaxserve.runner.shapes import tokens_in
from jaxserve.startup.memory import state_bytes_per_slot
from jaxserve.weights.matrix import StoredMatrix
from jaxserve.weights.split import WHOLE
from jaxserve.weights.walking import nodes_in
from jaxserve.weights.weight import dims_of, part_bytes

LAUNCH_SECONDS = 2.3e-6  # assumed, for each launch in a graph
USUAL_SAMPLING = Stages(adjust=True, draw=True)  # as models' defaults ask


class Spent(NamedTuple):
    launches: float = 0
    weights: float = 0  # bytes, with all that XLA's own launches move
    caches: float = 0  # bytes of keys, values and recurrent states
    operations: float = 0

    def __add__(self, other):
        return Spent(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def seconds(self, card):
        """At the maker's peak rates, with memory and arithmetic wholly overlapped."""
        memory = (self.weights + self.caches) / (card.gigabytes_per_second * 1e9)
        return max(memory, self.operations / (card.teraflops * 1e12)) + self.launches * LAUNCH_SECONDS


class Layers:
    """A model's, or its draft model's, without the head."""

    def __init__(self, module, top_k):
        stacks = nodes_in(module, Experts)
        self._chosen = top_k / stacks[0].stack.count if stacks else 0
        self._expert_bytes = sum(part_bytes(stack, WHOLE) for stack in stacks)
        self._expert_weights, self._dense_weights = _weights_of(stacks), _weights_of(nodes_in(module, Linear))
        self._attention = nodes_in(module, Attention)

    def one_pass(self, computed, counts, lengths):
        """All but the bytes that are the same for any rows. Padding costs only the dense products."""
        live, caches, operations = int(counts.sum()), 0, 0
        pairs = functools.cache(lambda window: _pairs(lengths, window) - _pairs(lengths - counts, window))
        for layer in self._attention:
            cache, window = layer.cache, layer.cache.window or lengths.max()
            keys = np.minimum(lengths, window + counts - 1).sum()
            caches += 2 * (keys + live) * cache.kv_heads * cache.head_dim * np.dtype(cache.dtype).itemsize
            operations += 4 * pairs(window) * layer.style.heads * cache.head_dim
        operations += 2 * (computed * self._dense_weights + live * self._chosen * self._expert_weights)
        return Spent(0, self._expert_bytes * (1 - (1 - self._chosen) ** live), caches, operations)


class RunCosts:
    def __init__(self, model, capacity, programs):
        self._model, self._drafts, self._programs = model, capacity.drafts, programs
        top_k = min((each.top_k for each in nodes_in(model, nnx.Module) if hasattr(each, "top_k")), default=0)
        self._layers = Layers(model.model, top_k)
        self._draft_layers = model.draft_model and Layers(model.draft_model, top_k)
        self._head = 2 * _weights_in(model.head)  # operations for each row
        self._draft_head = model.draft_model and 2 * _weights_in(model.draft_model.head(model))
        self._state_bytes, self._compiled = state_bytes_per_slot(model), {}

    def of(self, step):
        programs, rows, tokens = self._programs, len(step.counts), tokens_in(step.size)
        if step.is_joined:
            launched, entries = [(programs.joined.decode_for(USUAL_SAMPLING, 1), step.size)], tokens
        else:
            launched, entries = self._in_parts(step)
        spent = sum((self._read(*each) for each in launched), self._layers.one_pass(tokens, step.counts, step.lengths))
        rule = 6 * self._state_bytes // 4  # Three passes over the state, each a product and a sum.
        spent += Spent(0, 0, 2 * rows * self._state_bytes, entries * self._head + int(step.counts.sum()) * rule)
        if draft := self._draft_layers:
            fills = bool(self._model.draft_model.caches)
            spent += draft.one_pass(tokens, step.counts, step.lengths) if fills else Spent()
            for _ in range(fills, self._drafts * step.proposes):
                spent += draft.one_pass(rows, np.ones(rows, int), step.lengths)
            spent += Spent(operations=self._drafts * step.proposes * rows * self._draft_head)
        return spent

    def _in_parts(self, step):
        """The programs of a step that is not joined, each with its size, and the rows of logits."""
        programs = self._programs
        rows, launched = programs.row_ladder.fit(len(step.counts)), [(programs.forward.whole, step.size)]
        if rows in programs.joined.sizes:
            launched.append((programs.joined.sample_for(USUAL_SAMPLING), rows))
        else:
            rows = programs.sampling_size(rows, has_drafts=step.has_drafts)
            launched += [(stage, rows) for stage in (programs.head, programs.survey, programs.draw)]
        if self._drafts:
            launched.append((programs.drafting(proposes=step.proposes), step.size))
        return launched, programs.entries(rows)

    def _read(self, program, size):
        """Without the experts, whose share depends on the rows."""
        if (program, size) not in self._compiled:
            costs = Costs(self._model, compile_launches(program.lower(size)), tokens=0)
            traffic = costs.traffic()
            self._compiled[program, size] = Spent(len(costs.compiled.launches), traffic.xla + traffic.kernel_weights)
        return self._compiled[program, size]


def _pairs(lengths, window):
    """Of a query and a key, in sequences of those lengths."""
    growing = np.minimum(lengths, window)
    return float((growing * (growing + 1) // 2 + (lengths - growing) * window).sum())


def _weights_in(head):
    return math.prod(WHOLE.shape(dims_of(head.weight))) if isinstance(head, Embedding) else _weights_of([head])


def _weights_of(owners):
    matrices = (matrix for owner in owners for matrix in nodes_in(owner, StoredMatrix))
    return sum(math.prod(WHOLE.shape(dims_of(matrix.values))) for matrix in matrices)
