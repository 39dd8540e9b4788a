"""A step's one upload: a flat int32 array, packed on the host and unpacked inside the program."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.engine.logits_params import NEUTRAL, PENALTIES
from jaxserve.engine.plan import IMAGE_COLUMNS, Capacity, Plan
from jaxserve.engine.request import Sampling
from jaxserve.runner.shapes import Decoding, StepSize

# One row's sampling settings. Every field is four bytes, so that a record is a row of int32.
SETTINGS = np.dtype(
    [
        *((name, np.int32 if isinstance(neutral, int) else np.float32) for name, neutral in NEUTRAL.items()),
        ("seed_high", np.uint32),
        ("seed_low", np.uint32),
        ("adjusts", np.int32),  # whether the slot's token counts and biases are this request's
        ("scores", np.int32),  # whether it wants logprobs
    ]
)
_PLAN_COLUMNS = ("slot", "start", "count", "drafts", "next_token")
ROW_WIDTH = len(_PLAN_COLUMNS) + SETTINGS.itemsize // 4


def settings_record(sampling: Sampling, seed: int) -> tuple[float, ...]:
    applying = NEUTRAL if sampling.temperature else ("temperature", *PENALTIES)
    values = NEUTRAL | {name: value for name in applying if (value := getattr(sampling, name)) is not None}
    penalises = any(values[name] != NEUTRAL[name] for name in PENALTIES)
    adjusts = penalises or bool(sampling.logit_bias) or sampling.allowed_token_ids is not None
    return (*values.values(), *divmod(seed, 1 << 32), adjusts, sampling.logprobs is not None)


class RowTable(NamedTuple):
    """A step's rows on the device. Padding rows are all zeros: no tokens, and nothing to sample."""

    table: jax.Array  # [S, ROW_WIDTH] int32

    def column(self, name: str) -> jax.Array:
        if name in _PLAN_COLUMNS:
            return self.table[:, _PLAN_COLUMNS.index(name)]
        index = len(_PLAN_COLUMNS) + (SETTINGS.names or ()).index(name)
        return jax.lax.bitcast_convert_type(self.table[:, index], SETTINGS[name])


@dataclasses.dataclass(frozen=True)
class UploadLayout:
    tokens: int
    rows: int
    new_pages: int
    image_tokens: int
    adapters: int  # rows that name an adapter's slot, at the very end

    @classmethod
    def of(cls, size: StepSize, capacity: Capacity) -> "UploadLayout":
        tokens, rows = size[:2] if isinstance(size, Decoding) else (size, min(size, capacity.max_num_seqs))
        pages_begun = rows * (2 if capacity.lookahead else 1)  # beyond those that the step fills
        uncut = min((rung for rung in capacity.rungs if rung > tokens), default=tokens)  # A cut chunk keeps its pages.
        written = max(uncut, capacity.burst * (capacity.drafts + 1))
        new_pages = len(capacity.pools) * (written // capacity.page_size + pages_begun)
        return cls(tokens, rows, new_pages, tokens if capacity.images else 0, rows if capacity.adapter_slots else 0)

    @property
    def size(self) -> int:
        return self._boundaries[-1] + self.image_tokens * IMAGE_COLUMNS + self.adapters

    def pack(self, plan: Plan, settings: np.ndarray, adapter_slots: np.ndarray | None = None) -> np.ndarray:
        """`settings` has a SETTINGS record for each of the plan's rows. `adapter_slots` is by request slot."""
        packed = np.zeros(self.size, np.int32)
        tokens, rows, new_pages, images = np.split(packed[: self.size - self.adapters], self._boundaries)
        if self.adapters:
            assert adapter_slots is not None
            packed[-self.adapters :][: len(plan.slots)] = adapter_slots[plan.slots]
        tokens[: len(plan.tokens)] = plan.tokens
        live = rows.reshape(-1, ROW_WIDTH)[: len(plan.slots)]
        live.T[: len(_PLAN_COLUMNS)] = plan.slots, plan.starts, plan.counts, plan.drafts, plan.next_tokens
        live[:, len(_PLAN_COLUMNS) :] = settings.view(np.int32).reshape(-1, SETTINGS.itemsize // 4)
        new_pages[: plan.new_pages.size] = plan.new_pages.reshape(-1)
        new_pages[plan.new_pages.size :] = -1  # of no pool
        for start, described in plan.image_tokens:
            images.reshape(-1, IMAGE_COLUMNS)[start : start + len(described)] = described
        return packed

    def unpack(self, packed: jax.Array) -> tuple[jax.Array, RowTable, jax.Array, jax.Array | None]:
        """Gives the tokens [T], the rows, the new pages [N, 4], and what images change about the tokens [T, 5]."""
        tokens, rows, new_pages, images = jnp.split(packed[: self.size - self.adapters], self._boundaries)
        image_tokens = images.reshape(-1, IMAGE_COLUMNS) if self.image_tokens else None
        return tokens, RowTable(rows.reshape(-1, ROW_WIDTH)), new_pages.reshape(-1, 4), image_tokens

    def adapter_slots(self, packed: jax.Array) -> jax.Array | None:
        return packed[-self.adapters :] if self.adapters else None

    @property
    def _boundaries(self) -> tuple[int, int, int]:
        after_rows = self.tokens + self.rows * ROW_WIDTH
        return self.tokens, after_rows, after_rows + self.new_pages * 4
