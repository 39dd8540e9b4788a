"""The short ladders of sizes that steps are padded to. Everything else about a step is a value, not a shape."""

import bisect
import dataclasses
from typing import NamedTuple

from jaxserve.engine.plan import ON_DEVICE, Capacity, Plan
from jaxserve.models.base import CausalLM
from jaxserve.runner.device import Device
from jaxserve.weights.loading import weight_bytes

SCORING_ROWS = 16  # Prompt logprobs are computed this many positions at a time, which bounds their logits.
MOST_JOINED_ROWS = 64  # Steps of more rows last long enough to hide the launches of their parts.
_FREE_TOKENS = 16  # A GPU's products have no smaller tile, so padding up to here costs nothing.
# Below these a step takes as long as reading the weights does. Above them the scheduler cuts a chunk to a rung, and
# the step that this adds is short beside it.
_HALF_STEPS = 192, 384, 768
_MILLISECOND_OF_WEIGHTS = 128 << 20  # about the bytes of weights, times tokens, that a CPU multiplies in that time


def row_capacity(max_num_seqs: int) -> int:
    return max(max_num_seqs, SCORING_ROWS)


@dataclasses.dataclass(frozen=True)
class Ladder:
    sizes: tuple[int, ...]

    @classmethod
    def doubling(cls, smallest: int, largest: int, without: tuple[int, ...]) -> "Ladder":
        sizes = (1 << power for power in range(largest.bit_length()))
        return cls(
            (*(size for size in sizes if smallest <= size < largest and size not in without), max(largest, smallest))
        )

    def fit(self, size: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, size)]


class Decoding(NamedTuple):
    """The size of a step that only decodes. Any other step's size is just its count of tokens."""

    tokens: int
    rows: int
    width: int  # the most tokens in a row


class Narrow(NamedTuple):
    """The size of sampling for rows that have no drafts, on an engine that has. Otherwise it is a count of rows."""

    rows: int


StepSize = int | Decoding
SamplingSize = int | Narrow


def tokens_in(size: StepSize) -> int:
    return size.tokens if isinstance(size, Decoding) else size


def gpu_rungs(budget: int) -> tuple[int, ...]:
    doubling = Ladder.doubling(min(_FREE_TOKENS, budget), budget, ())
    return tuple(sorted({*doubling.sizes, *(size for size in _HALF_STEPS if size < budget)}))


def ladders(capacity: Capacity, model: CausalLM, device: Device) -> tuple[Ladder, Ladder]:
    """The sizes for a step's tokens, and for its sampled rows."""
    width, most_rows = capacity.drafts + 1, row_capacity(capacity.max_num_seqs)
    if device.is_gpu:  # The head takes as long as reading it does, so more sizes would only slow start-up.
        spare_rows = (2, 8, 32) if capacity.drafts else (2, 4, 8, 32)
        return Ladder(gpu_rungs(capacity.max_num_batched_tokens)), Ladder.doubling(1, most_rows, spare_rows)
    # Each size takes seconds to compile, which is not worth it to shorten a step of under a millisecond.
    smallest = max(1, min(SCORING_ROWS, _MILLISECOND_OF_WEIGHTS // weight_bytes(model)))
    spare_tokens = (2, 8, 64, 256) if device.is_native else (64,)  # The native products and attention skip padding.
    return (  # Each size adds half a second even to a warm start.
        Ladder.doubling(smallest, capacity.max_num_batched_tokens, spare_tokens),
        Ladder.doubling(-(-smallest // width), most_rows, (8,)),
    )


class SizeChooser:
    """The sizes that the model is compiled at, and the one that a plan takes."""

    def __init__(self, capacity: Capacity, tokens: Ladder, *, joins_programs: bool, always_proposes: bool) -> None:
        self._capacity, self._always_proposes, width = capacity, always_proposes, capacity.drafts + 1
        self.tokens = Ladder(tuple(sorted({*tokens.sizes, capacity.largest_step})))
        fullest = tokens.fit(min(capacity.max_num_seqs * width, tokens.sizes[-1]))
        self._decoding = {
            size: Decoding(size, min(size, capacity.max_num_seqs), width)
            for size in tokens.sizes
            if joins_programs and _FREE_TOKENS < size <= fullest  # A smaller step has no room for a prefill.
        }
        self.forward: tuple[StepSize, ...] = tuple(
            sorted([*self._decoding.values(), *self.tokens.sizes], key=tokens_in)
        )
        self.joined = {each: self._by_requests(each) for each in sorted({1, width})} if joins_programs else {}

    def forward_for(self, plan: Plan) -> StepSize:
        size = self.tokens.fit(len(plan.tokens))
        return self._decoding[size] if size in self._decoding and (plan.tokens == ON_DEVICE).all() else size

    def joined_for(self, plan: Plan) -> Decoding | None:
        """For a steady plan, unless it has too many rows, or most of the places for their drafts would be empty."""
        if not (self.joined and plan.is_steady):
            return None
        is_wide = plan.drafts.any() or (plan.proposes and not self._always_proposes)
        size = next(
            (size for size in self.joined[max(self.joined) if is_wide else 1] if size.rows >= len(plan.slots)), None
        )
        is_tight = size and size.tokens <= 2 * max(self.tokens.fit(len(plan.tokens)), _FREE_TOKENS)
        return size if is_tight else None

    def _by_requests(self, width: int) -> tuple[Decoding, ...]:
        """One request, as many as cost no more than one, and from there the rungs."""
        most, budget = min(self._capacity.max_num_seqs, MOST_JOINED_ROWS), self._capacity.max_num_batched_tokens
        doubling = (1 << power for power in range(most.bit_length()))
        rows = {1, most, *(count for count in doubling if 2 * count * width > _FREE_TOKENS)}
        rows |= {count * 3 // 2 for count in rows if count * 3 // 2 < most and count * 3 // 2 * width >= _HALF_STEPS[0]}
        return tuple(Decoding(min(count * width, budget), count, width) for count in sorted(rows))
