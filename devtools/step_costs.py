"""What a compiled step spends, in launches and bytes, beside what it has to."""

import collections
import functools
import re
from typing import NamedTuple

import jax
from flax import nnx

from devtools.no_device import assemble
from jaxserve.layers.linear import Linear
from jaxserve.layers.moe import Experts
from jaxserve.weights.split import WHOLE
from jaxserve.weights.walking import nodes_in
from jaxserve.weights.weight import part_bytes

STREAM_BYTES = 4 << 20  # A launch with fewer bytes of weights is bound by latency: each multiprocessor would get 32 KB.
OUTSIDE = "outside the layers"
MOST_LAUNCHES = {"MLP": 8, "MoE": 10}  # in a layer
MOST_TRAFFIC = 1.1
MOST_PREFILL_TRAFFIC = 1.4  # Qwen3.5's gates on its mixers' results are a pass of their own.


class Traffic(NamedTuple):
    """Bytes. Caches and recurrent states, which the custom kernels read and write in place, are in none of these."""

    weights: float  # that must be read
    kernel_weights: float  # the part of those that custom kernels read
    xla: float  # all that the other launches read and write
    kernel_activations: float  # at most: the whole of each other buffer that a custom kernel is given

    def __add__(self, other):
        return Traffic(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    @property
    def ratio(self):
        return (self.xla + self.kernel_weights) / self.weights

    @property
    def upper_ratio(self):
        return self.ratio + self.kernel_activations / self.weights


class Costs:
    """Of a forward pass or a head, whose weights are the model's leaves, or of a sampling program."""

    def __init__(self, model, compiled, tokens):
        self.model, self.compiled, self.tokens = model, compiled, tokens
        self._leaves = jax.tree.leaves(model)
        self._place = {id(leaf): at for at, leaf in enumerate(self._leaves)}

    def waste(self, multiprocessors):
        """What any program of a decode step should be without, by kind."""
        found = {
            "weights transposed, converted or copied": self.moved_weights(),
            "sorts over the vocabulary": self.vocabulary_sorts(),
            "bytes of registers spilled": self.spills(),
            "weights streamed by too few programs": self.tokens == 1 and self.narrow_streams(multiprocessors),
        }
        return {kind: finding for kind, finding in found.items() if finding}

    def by_layer(self):
        """The launches of each layer, and then the others.

        A launch belongs to the last layer whose weights it depends on, however indirectly.
        """
        layers = self.model.model.layers
        owner = {at: number for number, layer in enumerate([*layers, self.model.model.norm]) for at in self._at(layer)}
        depth = {}
        for each in self.compiled.instructions:
            depth[each] = max([owner.get(self._weight(each), -1), *(depth[operand] for operand in each.operands)])
        groups = [[] for _ in range(len(layers) + 1)]
        for launch in self.compiled.launches:
            groups[depth[launch.instruction]].append(launch)
        return groups

    def launches(self):
        """The most in a layer of each kind, and the count outside the layers."""
        *groups, outside = self.by_layer()
        most = collections.Counter()
        for layer, group in zip(self.model.model.layers, groups, strict=True):
            most |= {kind_of(layer): len(group)}
        return dict(most) | {OUTSIDE: len(outside)}

    def weight_reads(self, launch):
        """The bytes that it reads of each weight, by the weight's place."""
        reads = collections.Counter()
        for operand, size in zip(launch.instruction.operands, launch.instruction.reads(), strict=True):
            if (at := self._weight(operand)) is not None:
                reads[at] = max(reads[at], size * (self._chosen_share.get(at, 1) if launch.is_custom else 1))
        return reads

    def traffic(self):
        needed, kernel_weights, xla, activations = collections.Counter(), 0, 0, 0
        for launch in self.compiled.launches:
            instruction, reads = launch.instruction, self.weight_reads(launch)
            needed |= {at: min(size, self._most_needed(at)) for at, size in reads.items()}
            if not launch.is_custom:
                xla += sum(instruction.reads()) + instruction.writes()
                continue
            kernel_weights += reads.total()
            others = {operand.source for operand in instruction.operands if self._weight(operand) is None}
            arrays = [*instruction.results, *(operand.results[0] for operand in others)]
            activations += sum(array.nbytes for array in arrays if array.dims not in self._cache_shapes)
        return Traffic(needed.total(), kernel_weights, xla, activations)

    def prefill_ratio(self):
        """What XLA's launches move in the layers, over what 16-bit dense products and their activations must."""
        needed = 0
        for layer in jax.tree.leaves(self.model.model.layers, is_leaf=lambda node: isinstance(node, Linear)):
            if isinstance(layer, Linear):
                inputs, outputs = WHOLE.width(layer.inputs), sum(WHOLE.width(dim) for _, dim in layer.parts)
                stored, activated = part_bytes(layer, WHOLE), 3 * outputs * (layer.parts[0][0] == "gate_proj")
                unpacked = 4 * inputs * outputs * (stored < 2 * inputs * outputs)  # written, and read again
                needed += stored + unpacked + self.tokens * (2 * inputs + 2 * outputs + activated)
        launches = (each.instruction for group in self.by_layer()[:-1] for each in group if not each.is_custom)
        return sum(sum(each.reads()) + each.writes() for each in launches) / needed

    def moved_weights(self):
        """XLA's launches that write a matrix out again, as a transpose, a conversion or a copy does."""
        return [
            launch.name
            for launch in self.compiled.launches
            for at, size in self.weight_reads(launch).items()
            if not launch.is_custom
            and not _is_product(launch.instruction)
            and self._leaves[at].ndim > 1
            and size > self.tokens * self._leaves[at].shape[-1] * 4  # more than a row for each token
            and launch.instruction.writes() >= size / 2
        ]

    def vocabulary_sorts(self):
        return [
            each.name
            for each in self.compiled.instructions
            if each.opcode == "sort" or (each.opcode == "custom-call" and "Sort" in each.attributes[:60])
            if any(size >= self.model.vocab_size for operand in each.operands for size in operand.results[0].dims)
        ]

    def narrow_streams(self, multiprocessors):
        """The launches that stream weights with fewer programs than multiprocessors. cuBLAS's grids are unknown."""
        return [
            (launch.name, launch.programs)
            for launch in self.compiled.launches
            if self.weight_reads(launch).total() >= STREAM_BYTES and 0 < (launch.programs or 0) < multiprocessors
        ]

    def spills(self):
        """The bytes that each spilling kernel stores, by ptxas."""
        kernels = (each for each in self.compiled.launches if each.programs)
        return {launch.name: spilled for launch in kernels if (spilled := assemble(launch.ptx)[1])}

    def _at(self, module):
        return [self._place[id(leaf)] for leaf in jax.tree.leaves(module)]

    def _weight(self, instruction):
        found = re.fullmatch(r"(?:(?:arguments|args)\[[01]\]|weights)\[(\d+)\]", instruction.argument)
        return int(found[1]) if found else None

    def _most_needed(self, at):
        leaf = self._leaves[at]
        return leaf.size * leaf.dtype.itemsize * self._chosen_share.get(at, 1)

    @functools.cached_property
    def _chosen_share(self):
        """Of each stack of experts: the share that the tokens are expected to choose, if they choose evenly."""
        shares, modules = {}, nodes_in(self.model, nnx.Module)
        for experts in (module for module in modules if isinstance(module, Experts)):
            top_k = min(module.top_k for module in modules if hasattr(module, "top_k"))
            shares |= dict.fromkeys(self._at(experts), 1 - (1 - top_k / experts.stack.count) ** self.tokens)
        return shares

    @functools.cached_property
    def _cache_shapes(self):
        """With those of the views of shared arrays."""
        instructions = self.compiled.instructions
        pools = {each.results[0] for each in instructions if ".pools" in each.argument}
        sizes, views = {pool.nbytes for pool in pools}, (each for each in instructions if each.opcode == "bitcast")
        return {array.dims for array in (*pools, *(each.results[0] for each in views)) if array.nbytes in sizes}


def _is_product(instruction):
    return "cublas" in instruction.attributes[:60] or any(each.opcode == "dot" for each in instruction.body)


def kind_of(layer):
    attention = getattr(layer, "self_attn", None)
    mixer = "gated delta" if attention is None else "sliding" if attention.cache.window else "attention"
    return f"{mixer} + {'MoE' if _experts(layer) else 'MLP'}"


def _experts(layer):
    experts = getattr(layer, "experts", None) or getattr(layer.mlp, "experts", None)
    return experts if isinstance(experts, Experts) else None
