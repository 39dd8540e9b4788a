"""Drafts with the checkpoint's multi-token prediction head."""

import jax
import jax.numpy as jnp

from jaxserve.config.speculation import Speculation
from jaxserve.engine.plan import NO_DRAFT, ON_DEVICE
from jaxserve.models.base import CausalLM
from jaxserve.runner.batch import StaticArgs
from jaxserve.runner.drafters.verify import Verified, place_rows
from jaxserve.runner.state import DeviceState


class MtpDrafter:
    """At each position the head takes the model's state and the token after it, and has a cache of its own."""

    keeps_history, uses_head = False, True

    is_free = False

    def __init__(self, how: Speculation) -> None:
        self.drafts, self.lookahead = how.drafts, how.drafts - 1

    def __call__(
        self, model: CausalLM, state: DeviceState, step: Verified, static: StaticArgs
    ) -> tuple[DeviceState, jax.Array]:
        (inputs, hidden, rejected, following, *_), cache = step, state.cache
        (tokens, placed, rows, *_), capacity, tables = inputs, static.capacity, cache.tables.pages
        last = placed.batch.query_starts[1:] - 1 - rejected  # [S] each row's last token that stands
        ends = jnp.where(rows.column("count") > 0, last, len(tokens))
        after, images = jnp.roll(tokens, -1).at[ends].set(following, mode="drop"), inputs.images(cache.tables)
        if images:  # The token after a row may be of an image that is not encoded yet. As text, it costs a draft.
            images = images._replace(rows=jnp.roll(images.rows, -1).at[ends].set(-1, mode="drop"))
        context = placed.context(tables, static)
        hidden, pool = model.draft(after, hidden, placed.positions, images, cache.pools[-1], context)
        if not step.proposes:
            none = jnp.full((len(last), self.drafts), NO_DRAFT, jnp.int32)
            return state._replace(cache=cache._replace(pools=[*cache.pools[:-1], pool])), none
        hidden, position = hidden[last], placed.positions[last]
        drafts = [likeliest(model.logits(hidden, static.backend))]
        for ahead in range(1, capacity.drafts):
            goes_on = (rows.column("next_token") == ON_DEVICE) & (position + ahead < capacity.max_model_len)
            one, order = place_rows(
                rows.column("slot"), position + ahead, goes_on.astype(jnp.int32), len(last), cache, static, longest=1
            )
            own = images._replace(rows=jnp.full_like(last, -1), shifts=images.shifts[last[order]]) if images else None
            context = one.context(tables, static)
            hidden, pool = model.draft(drafts[-1][order], hidden[order], one.positions, own, pool, context)
            hidden = jnp.zeros_like(hidden).at[order].set(hidden)
            drafts.append(likeliest(model.logits(hidden, static.backend)))
        return state._replace(cache=cache._replace(pools=[*cache.pools[:-1], pool])), jnp.stack(drafts, axis=1)


def likeliest(logits: jax.Array) -> jax.Array:
    return jnp.argmax(logits, axis=1).astype(jnp.int32)
