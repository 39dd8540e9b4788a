"""Drafts with a model that reads the target's states: the checkpoint's own MTP head, EAGLE-3 or Gemma 4's assistant."""

import jax
import jax.numpy as jnp

from jaxserve.config.speculation import Speculation
from jaxserve.engine.plan import NO_DRAFT, ON_DEVICE
from jaxserve.layers.cache import StepContext
from jaxserve.models.base import CausalLM, DraftStates
from jaxserve.runner.batch import StaticArgs
from jaxserve.runner.caches import CacheState
from jaxserve.runner.drafters.verify import Verified, place_rows
from jaxserve.runner.state import DeviceState


class ModelDrafter:
    """Each draft is one pass of the draft model, over a state and the token after it."""

    keeps_history = is_free = False

    def __init__(self, how: Speculation) -> None:
        self.drafts, self.lookahead = how.drafts, how.drafts - 1

    def __call__(
        self, model: CausalLM, state: DeviceState, step: Verified, static: StaticArgs
    ) -> tuple[DeviceState, jax.Array]:
        draft, cache, (_, placed, rows, *_) = model.draft_model, state.cache, step.inputs
        assert draft is not None
        samples = (rows.column("next_token") == ON_DEVICE).astype(jnp.int32)
        last = placed.batch.query_starts[1:] - 1 - step.rejected  # [S] each row's last token that stands
        if not step.proposes:
            pools = _catch_up(model, cache, step, last, static).pools if draft.caches else cache.read_all()
            none = jnp.full((len(last), self.drafts), NO_DRAFT, jnp.int32)
            return state._replace(cache=cache.write_own(pools)), none

        def one_each(ahead: int) -> tuple[jax.Array, StepContext, jax.Array]:
            """One token for each row that sampled. Those rows come first, in the order that it also gives."""
            starts = jnp.minimum(placed.positions[last] + ahead, static.capacity.max_model_len - 1)
            one, order = place_rows(rows.column("slot"), starts, samples, len(last), cache, static, longest=1)
            return one.positions, one.context(cache.tables.pages, static), order

        def propose(final: jax.Array) -> jax.Array:
            found = draft.candidates(model, final, context)
            return found.token(likeliest(found.logits)).clip(0, model.vocab_size - 1)

        positions, context, order = one_each(0)
        tokens, picked, pools, drafts = step.following[order], last[order], cache.read_all(), []
        if draft.caches:
            final, hidden, pools = _catch_up(model, cache, step, last, static)
            tokens, hidden = propose(final[picked]), hidden[picked]
            drafts.append(tokens)
        else:
            hidden = draft.enter(step.hidden[picked], context)
        if images := step.inputs.images(cache.tables):
            images = images._replace(rows=jnp.full_like(last, -1), shifts=images.shifts[picked])
        for ahead in range(len(drafts), static.capacity.drafts):
            if draft.caches:  # One with no cache cannot see its own drafts, and so stays where it is.
                positions, context, _ = one_each(ahead)
            final, hidden, pools = draft(model, tokens, hidden, positions, images, pools, context)
            drafts.append(tokens := propose(final))
        stacked = jnp.stack(drafts, axis=1)
        return state._replace(cache=cache.write_own(pools)), jnp.zeros_like(stacked).at[order].set(stacked)


def likeliest(logits: jax.Array) -> jax.Array:
    return jnp.argmax(logits, axis=1).astype(jnp.int32)


def _catch_up(model: CausalLM, cache: CacheState, step: Verified, last: jax.Array, static: StaticArgs) -> DraftStates:
    """Puts all of the step's tokens in the draft model's cache."""
    draft, (tokens, placed, rows, *_) = model.draft_model, step.inputs
    assert draft is not None
    ends = jnp.where(rows.column("count") > 0, last, len(tokens))
    after, images = jnp.roll(tokens, -1).at[ends].set(step.following, mode="drop"), step.inputs.images(cache.tables)
    if images:  # The token after a row may be of an image that is not encoded yet. As text, it costs a draft.
        images = images._replace(rows=jnp.roll(images.rows, -1).at[ends].set(-1, mode="drop"))
    context = placed.context(cache.tables.pages, static)
    return draft(model, after, draft.enter(step.hidden, context), placed.positions, images, cache.read_all(), context)
