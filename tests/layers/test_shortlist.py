"""The 4-bit copy of a head finds the token that the head itself would."""

import jax
import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.layers.linear import Embedding
from jaxserve.layers.shortlist import Shortlist
from jaxserve.weights.split import MESH_AXIS, WHOLE
from jaxserve.weights.weight import part_bytes, value
from pallas_kernels.backend import Backend

REQUESTS = {
    "English": "Tell me about the history of lighthouses.",
    "French": "Raconte-moi, en français, l'histoire des phares de la côte bretonne.",
    "German": "Erzähle mir auf Deutsch die Geschichte der Leuchttürme an der Nordsee.",
    "Russian": "Расскажи по-русски об истории маяков.",
    "Chinese": "请用中文介绍灯塔的历史。",
    "Python": "Write a Python class for an LRU cache.",
}


def shortlisted(head, hidden):
    shortlist = Shortlist(head, WHOLE)
    shortlist.refresh(head)
    assert part_bytes(shortlist, WHOLE) < 0.3 * 2 * value(head.weight).size
    found = jax.jit(lambda shortlist, head: shortlist(head, hidden, WHOLE, Backend("xla")))(shortlist, head)
    return np.asarray(found.token(found.logits.argmax(axis=1)))


def test_every_token_is_within_reach_of_a_vocabulary_that_no_lot_divides():
    random, head = np.random.default_rng(0), Embedding(8195, 256, "float32")
    own = random.normal(size=(8195, 256)).astype(np.float32)
    table = own + 20 * random.normal(size=256).astype(np.float32)  # As in real heads, the rows have much in common.
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], (MESH_AXIS,)), jax.P())
    head.weight.set_value(jax.device_put(table, sharding))
    hidden = np.concatenate([own[[0, 4097, 8194]], random.normal(size=(297, 256)).astype(np.float32)])
    tokens = shortlisted(head, hidden)
    assert tokens[:3].tolist() == [0, 4097, 8194]
    assert (tokens == (hidden @ table.T).argmax(axis=1)).mean() >= 0.98


@pytest.mark.heavy
def test_it_agrees_with_a_real_head_in_any_language(smollm2, monkeypatch):
    llm = LLM(smollm2, max_model_len=512, max_num_seqs=8, max_num_batched_tokens=256, enable_prefix_caching=False)
    runner, states = llm._local.engine.runner, []
    chats = [[{"role": "user", "content": text}] for text in REQUESTS.values()]
    replies = llm.chat(chats, SamplingParams(max_tokens=200, ignore_eos=True, seed=0), use_tqdm=False)

    def sample(plan, constraints, real=runner.sample):
        states.append(np.array(runner._forwarded.output.hidden[: len(plan.tokens)]))
        return real(plan, constraints)

    monkeypatch.setattr(runner, "sample", sample)
    for reply in replies:
        tokens = [*reply.prompt_token_ids, *reply.outputs[0].token_ids]
        llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1), use_tqdm=False)
    head, hidden = runner._model.head, np.concatenate(states)
    exact = (hidden.astype(np.float32) @ np.asarray(value(head.weight), np.float32).T).argmax(axis=1)
    ends = np.cumsum([len(reply.prompt_token_ids) + 200 for reply in replies])
    agrees = shortlisted(head, hidden) == exact
    shares = {language: float(agrees[end - 200 : end].mean()) for language, end in zip(REQUESTS, ends, strict=True)}
    print(shares)
    assert min(shares.values()) >= 0.97
