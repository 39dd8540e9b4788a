"""The whole contract between the engine and a runner: a plan goes out and a result comes back.

Shapes: S rows (one for each request in the step), T tokens.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxserve.engine.guide import Constraint
from jaxserve.engine.request import Sampling, TokenScore

ON_DEVICE = -1  # Stands for a token or a length that the device has and the host may not know yet.


@dataclasses.dataclass(frozen=True)
class PoolLayout:
    """The pages that one kind of layer draws from. With a window, pages behind it are freed."""

    num_pages: int
    window: int | None = None


@dataclasses.dataclass(frozen=True)
class Capacity:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    pools: tuple[PoolLayout, ...]


class Admission(NamedTuple):
    """A request takes a slot: its place in the device's per-request tables."""

    slot: int
    sampling: Sampling
    seed: int
    prompt: Sequence[int]
    output: Sequence[int]  # not empty after a preemption


@dataclasses.dataclass(frozen=True)
class Plan:
    """One step. It carries only what changed since the last one."""

    admissions: list[Admission]
    slots: np.ndarray  # [S]
    starts: np.ndarray  # [S] the position of the row's first token, or ON_DEVICE to go on from the slot's length
    counts: np.ndarray  # [S] tokens in each row
    samples: np.ndarray  # [S] bool: false for a chunk that ends before its prompt does
    tokens: np.ndarray  # [T] the rows' tokens, joined; ON_DEVICE is the slot's last sampled token
    new_pages: np.ndarray  # [N, 4] pool, slot, index in the slot's page table, page
    to_score: np.ndarray  # [M, 2] an index into `tokens`, and the prompt token that follows it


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
    tokens: np.ndarray  # [S] meaningful where the plan samples
    faults: np.ndarray  # [S]
    scores: Scores | None = None  # [S], if any row asked
    prompt_scores: Scores | None = None  # [M], in the order of `Plan.to_score`


class Runner(Protocol):
    """Both methods return once the work is queued. The device runs it in the order of the calls."""

    @property
    def compilations(self) -> int:
        """Programs compiled since warm-up."""

    def forward(self, plan: Plan) -> None: ...

    def sample(self, plan: Plan, constraints: Mapping[int, Constraint]) -> Callable[[], Result]:
        """Follows `forward(plan)`. `constraints` are by row. The returned function waits for the result."""
