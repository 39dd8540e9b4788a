"""What speculation asks of the text side: several tokens in one update, and guides that can look ahead."""

import dataclasses
import functools
import random

import numpy as np
import pytest

from jaxserve import SamplingParams, StructuredOutputsParams
from jaxserve.engine.request import TokenScore, Update
from jaxserve.text.grammar.guide import ReplyGuide
from jaxserve.text.template import Chat
from tests.support.frontend import make_frontend

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"function": {"name": "f"}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def frontend_for(seeded):
    """The tokenizer has Qwen's markers as tokens, and spells Gemma's out."""
    return functools.cache(lambda parser="qwen3": make_frontend(seeded("qwen3"), reasoning_parser=parser))


def start(frontend, chat, **params):
    return frontend.start_replies(frontend.prompts.chat(Chat(HELLO, **chat)), SamplingParams(**params))[0]


@pytest.mark.parametrize("ending", [{"finish_reason": "length"}, {"finish_reason": "error", "error": "late"}])
@pytest.mark.parametrize(("stop", "kept"), [("blue", "so blue"), ("ea", f"so blue\n{CALL} sea"), ("never", None)])
def test_a_group_of_tokens_is_read_as_if_they_came_one_by_one(frontend_for, stop, kept, ending):
    frontend, thought = frontend_for(), "<think>\nblue sea\n</think>\n\n"
    tokens = frontend.tokenizer.encode(f"{thought}so blue\n{CALL} sea and the sky")

    def read(size):
        reply = start(frontend, {"tools": TOOLS}, stop=stop, logprobs=0)
        for at in range(0, len(tokens), size):
            group = tokens[at : at + size]
            scores = [TokenScore(-position, 1, [], []) for position in range(at, at + len(group))]
            if not reply.finished:
                reply.feed(Update(0, group, scores, **ending if at + size >= len(tokens) else {}))
        whole = reply.whole()
        whole.calls = [dataclasses.replace(call, id=None) for call in whole.calls]
        return whole, reply.text, reply.length, reply.error

    whole, _, length, error = alone = read(1)
    expected = frontend.tokenizer.encode(thought + kept) if kept else tokens
    assert [(token.id, token.score.logprob) for token in whole.tokens] == [(t, -at) for at, t in enumerate(expected)]
    assert (length, error) == (len(expected), None if kept else ending.get("error"))
    for size in (*range(2, 10), len(tokens)):
        assert read(size) == alone


@pytest.mark.parametrize("stop", ["\n", '"', "arguments", "}"])
def test_a_stop_string_does_not_cut_a_call(frontend_for, stop):
    frontend = frontend_for()
    reply = start(frontend, {"tools": TOOLS}, stop=stop)
    whole = reply.feed(Update(0, frontend.tokenizer.encode(f"{CALL} so{stop}then"), finish_reason="length"))
    assert [(call.name, call.arguments) for call in whole.calls] == [("f", "{}")]
    assert (whole.finish_reason, whole.stop_reason, "then" in whole.content) == ("tool_calls", stop, False)


def plain(constraint):
    return constraint._replace(allowed=None if constraint.allowed is None else constraint.allowed.tobytes())


def is_allowed(constraint, token):
    by_grammar = constraint.allowed is None or np.unpackbits(constraint.allowed, bitorder="little")[token]
    return by_grammar and token not in constraint.banned and constraint.forced in (None, token)


@pytest.mark.parametrize(
    ("parser", "chat", "params", "wish"),
    [
        ("qwen3", {"reasoning_effort": "low"}, {"regex": "[a-z ]+!"}, "a </thi\n\nb\n</think>\n\nthe sky!"),
        ("qwen3", {"reasoning_effort": "low", "tools": TOOLS, "tool_choice": "required"}, {}, f"so\n{CALL}"),
        ("qwen3", {"reasoning_effort": "low"}, {"regex": "[a-z]+", "budget": 3}, "abcdefgh"),
        ("qwen3", {}, {"json": {"items": {"enum": ["ab", "ac", "b"]}, "uniqueItems": True}}, '["ab", "ab", "ac"]'),
        ("gemma4", {}, {"budget": 4}, "<|channel>thought\nabcdefghijklmnopqrst"),
    ],
)
def test_a_fork_goes_on_as_its_guide_would_and_leaves_it_alone(frontend_for, parser, chat, params, wish):
    frontend, chance = frontend_for(parser), random.Random(0)
    shape = next((StructuredOutputsParams(**{key: params[key]}) for key in ("regex", "json") if key in params), None)
    reply = start(frontend, chat, structured_outputs=shape, thinking_token_budget=params.get("budget"))
    new_guide = functools.partial(ReplyGuide, reply.spec.guide, frontend.vocabulary, reply.request)

    def follow(guide, wished):
        steps = []
        for token in wished:
            constraint = guide.constraint()
            token = next((t for t in (token, *range(300), 305) if is_allowed(constraint, t)), None)
            if token is None:
                break
            steps.append((plain(constraint), token))
            guide.advance(token)
        return steps

    expected, guide = follow(new_guide(), frontend.tokenizer.encode(wish)), new_guide()
    tokens = [token for _, token in expected]
    assert len({constraint for constraint, _ in expected}) > 1
    for at, token in enumerate(tokens):
        follow(guide.fork(), chance.choices(range(300), k=8))
        early_fork = guide.fork()
        assert follow(guide, [token]) == [expected[at]]
        assert follow(early_fork, tokens[at:]) == expected[at:]
