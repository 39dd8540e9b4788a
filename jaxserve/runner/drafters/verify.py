"""What follows sampling when there are drafts: take back those that were rejected, and propose the next.

A draft is accepted when it equals the token that was sampled at its position, so a poor one costs only time. Taking
one back only shortens the slot's length: recurrent layers apply the accepted ones as the slot's next step begins.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxserve.engine.plan import ON_DEVICE
from jaxserve.models.base import CausalLM
from jaxserve.runner.batch import Inputs, Placed, StaticArgs
from jaxserve.runner.caches import CacheState
from jaxserve.runner.state import DeviceState


class Verified(NamedTuple):
    """A step, once its drafts are judged."""

    inputs: Inputs
    hidden: jax.Array  # [T, D], or the features if the draft model has taps
    rejected: jax.Array  # [S] how many of each row's last tokens do not stand
    following: jax.Array  # [S] the token after those that stand
    sampled_slots: jax.Array  # [S] each row's slot, or one past the last if it did not sample
    proposes: bool = True  # Otherwise no draft is wanted, and a drafter need only keep up with the tokens.


class Drafter(Protocol):
    @property
    def drafts(self) -> int:
        """The most that it proposes for a row."""

    @property
    def lookahead(self) -> int:
        """Positions beyond a row's last that it writes to."""

    @property
    def is_free(self) -> bool:
        """Whether proposing costs too little to be worth leaving out."""

    @property
    def keeps_history(self) -> bool:
        """Whether it needs each slot's tokens on the device."""

    def __call__(
        self, model: CausalLM, state: DeviceState, step: Verified, static: StaticArgs
    ) -> tuple[DeviceState, jax.Array]:
        """Each row's drafts [S, W - 1], or NO_DRAFT where it has none."""


def propose(
    model: CausalLM,
    state: DeviceState,
    hidden: jax.Array,
    inputs: Inputs,
    drafter: Drafter,
    static: StaticArgs,
    *,
    proposes: bool = True,
) -> tuple[DeviceState, jax.Array]:
    """Gives each row's drafts [S, W - 1], which it also leaves in the row's slot for the next step."""
    cache, sampler, rows = state.cache, state.sampler, inputs.rows
    slots, samples = rows.column("slot"), rows.column("next_token") == ON_DEVICE
    rejected = jnp.where(samples, rows.column("drafts") - sampler.accepted[slots], 0)
    following = jnp.where(samples, sampler.upcoming[slots, 0], rows.column("next_token"))
    sampled_slots = jnp.where(samples, slots, len(sampler.upcoming))

    cache = cache._replace(tables=cache.tables._replace(lengths=cache.tables.lengths.at[slots].add(-rejected)))
    step = Verified(inputs, hidden, rejected, following, sampled_slots, proposes)
    state, drafts = drafter(model, state._replace(cache=cache), step, static)
    upcoming = sampler.upcoming.at[sampled_slots, 1:].set(drafts, mode="drop")
    return state._replace(sampler=sampler._replace(upcoming=upcoming)), drafts


def place_rows(
    slots: jax.Array,
    starts: jax.Array,
    counts: jax.Array,
    tokens: int,
    cache: CacheState,
    static: StaticArgs,
    longest: int | None = None,
) -> tuple[Placed, Any]:
    """A batch of the rows that have tokens, and the row that each of its sequences came from."""
    order = jnp.argsort(counts == 0, stable=True)
    page_size = static.capacity.page_size
    return Placed.of(slots[order], starts[order], counts[order], tokens, cache.tables.pages, page_size, longest), order
