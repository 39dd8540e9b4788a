"""The whole contract between the engine and a runner: a plan goes out and a result comes back.

Shapes: S rows (one for each request in the step), T tokens, and W the most tokens that a row can sample: one,
and one more for each draft.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxserve.engine.costs import StepCosts
from jaxserve.engine.guide import Constraint
from jaxserve.engine.request import Adapter, Image, Sampling, TokenScore

ON_DEVICE = -1  # Stands for a token or a length that the device has and the host may not know yet.
NO_DRAFT = -2
NO_ADAPTER = -1
# For each token: one more than its row of the image embeddings, or 0 for text; how many later tokens it sees; and its
# rotary position less its index in the cache, on each of three axes.
IMAGE_COLUMNS = 5


@dataclasses.dataclass(frozen=True)
class PoolLayout:
    """The pages that one kind of layer draws from. With a window, pages behind it are freed."""

    num_pages: int
    window: int | None = None


@dataclasses.dataclass(frozen=True)
class ImageLayout:
    largest: int  # the most tokens in an image
    rows: int  # of embeddings, that the device keeps
    two_way: bool = False  # An image's tokens see its later ones, so they are computed in one step.
    grid_positions: bool = False  # Their positions are their rows and columns, so positions fall behind indices.


@dataclasses.dataclass(frozen=True)
class Capacity:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    pools: tuple[PoolLayout, ...]  # full attention first
    caches_prefixes: bool = False
    snapshots: int | None = None  # places to save recurrent state in; None if the model has no such state
    drafts: int = 0  # the most that a row verifies
    lookahead: int = 0  # positions beyond a row's last that drafting writes to
    images: ImageLayout | None = None
    burst: int = 1  # the steps that one launch runs for a request that decodes alone
    adapter_slots: int = 0
    rungs: tuple[int, ...] = ()  # the sizes that steps are padded to, where a chunk is better cut to one
    # Unless 0, a sliding-window page or a recurrent state has no memory of its own, but takes the place of this many
    # full-attention pages: a block.
    pages_per_block: int = 0
    stride: int = 1  # On the device, a block is this many of the other kind's entries, in each array.
    step_costs: StepCosts | None = None  # by which drafting turns itself down; with none it never does

    @property
    def blocks(self) -> int:
        return self.pools[0].num_pages // self.pages_per_block

    @property
    def strides(self) -> list[int]:
        """For each pool, what the device's page table holds for page 1."""
        return [self.stride if pool.window else 1 for pool in self.pools]

    @property
    def largest_step(self) -> int:
        """A step goes over a small budget to hold a two-way image, beside every stream."""
        if not (self.images and self.images.two_way):
            return self.max_num_batched_tokens
        return max(self.max_num_batched_tokens, self.images.largest + self.max_num_seqs * (self.drafts + 1))


class Admission(NamedTuple):
    """A request takes a slot: its place in the device's per-request tables."""

    slot: int
    sampling: Sampling
    seed: int
    prompt: Sequence[int]
    output: Sequence[int]  # not empty after a preemption
    pages: list[tuple[int, list[int]]]  # after a hit, for each pool: an index in the page table, and pages from it
    snapshot: int | None  # which its recurrent state starts from
    adapter_slot: int = NO_ADAPTER
    block: int | None = None  # for its recurrent state, if states take blocks


class Save(NamedTuple):
    """A slot's recurrent state goes to a snapshot, after the forward pass."""

    slot: int
    snapshot: int
    block: int | None  # as in `Admission`


class Encoding(NamedTuple):
    """An image goes through the tower, before the forward pass."""

    image: Image
    rows: np.ndarray  # [its tokens] where the embeddings go


@dataclasses.dataclass(frozen=True)
class Plan:
    """One step. It carries only what changed since the last one."""

    admissions: list[Admission]
    slots: np.ndarray  # [S]
    starts: np.ndarray  # [S] the position of the row's first token, or ON_DEVICE to go on from the slot's length
    counts: np.ndarray  # [S] tokens in each row
    drafts: np.ndarray  # [S] how many of those, the last ones, are drafts
    next_tokens: np.ndarray  # [S] the token after the row: the prompt's, or ON_DEVICE if it is to be sampled
    tokens: np.ndarray  # [T] the rows' tokens, joined; ON_DEVICE is the slot's last sampled token, then its drafts
    new_pages: np.ndarray  # [N, 4] pool, slot, index in the slot's page table, page
    to_score: np.ndarray  # [M, 2] an index into `tokens`, and the prompt token that follows it
    saves: list[Save]
    encodings: list[Encoding]
    image_tokens: list[tuple[int, np.ndarray]]  # for rows with images: an index into `tokens`, and [count, 5] from it
    # Whether every row only decodes, free of constraints, so that nothing comes between `forward` and `sample`.
    is_steady: bool = False
    repeats: int = 1  # In a burst the one row runs this many times, and the result has a row for each.
    adapter_loads: list[tuple[int, Adapter]] = dataclasses.field(default_factory=list)  # each with its slot
    to_pool: Sequence[tuple[int, int]] = ()  # spans of `tokens`, whose final states are summed
    proposes: bool = True  # Otherwise a draft model only fills its cache.

    @property
    def samples(self) -> np.ndarray:
        return self.next_tokens == ON_DEVICE


class Fault(enum.IntEnum):
    NONE = 0
    NON_FINITE_LOGITS = 1
    NO_TOKEN_ALLOWED = 2


class Scores(NamedTuple):
    logprobs: np.ndarray  # [N]
    ranks: np.ndarray  # [N]
    top_ids: np.ndarray  # [N, max_logprobs]
    top_logprobs: np.ndarray  # [N, max_logprobs]

    def at(self, row: int, alternatives: int) -> TokenScore:
        top_ids, top_logprobs = self.top_ids[row, :alternatives], self.top_logprobs[row, :alternatives]
        return TokenScore(float(self.logprobs[row]), int(self.ranks[row]), top_ids.tolist(), top_logprobs.tolist())


class Result(NamedTuple):
    """A row that samples has one token more than it has accepted drafts. The rest mean nothing.

    Where no row had drafts, `tokens`, `faults` and `scores` may have one entry for each row in place of W.
    """

    tokens: np.ndarray  # [S, W]
    faults: np.ndarray  # [S, W]
    accepted: np.ndarray  # [S]
    drafts: np.ndarray | None = None  # [S, W - 1] for the next step, or NO_DRAFT
    scores: Scores | None = None  # [S * W], if any row asked
    prompt_scores: Scores | None = None  # [M], in the order of `Plan.to_score`
    pooled: np.ndarray | None = None  # [spans, any], in the order of `Plan.to_pool`


class Runner(Protocol):
    """Both methods return once the work is queued. The device runs it in the order of the calls."""

    @property
    def compilations(self) -> int:
        """Programs compiled since warm-up."""

    def forward(self, plan: Plan) -> None: ...

    def sample(self, plan: Plan, constraints: Mapping[int, Constraint]) -> Callable[[], Result]:
        """Follows `forward(plan)`. `constraints` are by `row * W + token`. The function returned waits for it."""
