"""Guides on their own: the test plays a model that picks at random among the tokens it is allowed."""

import functools
import json
import random
import re

import jsonschema
import numpy as np
import pytest

from jaxserve import RequestError, SamplingParams, StructuredOutputsParams
from jaxserve.engine.request import Update
from jaxserve.engine.sequence import Sequence
from jaxserve.text.grammar.guide import ReplyGuide
from jaxserve.text.template import Chat
from tests.support.frontend import make_frontend

HELLO = [{"role": "user", "content": "Hello"}]
FORMATS = ["qwen3_coder", "gemma4", "hermes", "llama3_json", "mistral"]
PARAMETERS = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "pattern": "^[a-z/]+$", "maxLength": 5},
        "unit": {"enum": ["c", "f", 3]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "on": {"type": ["boolean", "null"]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "minItems": 1, "maxItems": 2},
        "note": {"anyOf": [{"type": "string", "pattern": "^x"}, {"type": "null"}]},
    },
    "required": ["word", "days", "points"],
    "additionalProperties": False,
    "$defs": {
        "Point": {
            "type": "object",
            "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 99}, "tag": {"const": "p"}},
            "required": ["x"],
            "additionalProperties": False,
        }
    },
}
TOOLS = [{"function": {"name": "f", "parameters": PARAMETERS, "strict": True}}, {"function": {"name": "g"}}]


@pytest.fixture(scope="module")
def frontend_for(seeded):
    """Its tokenizer has Qwen's markers as tokens, and spells the others out."""
    return functools.cache(
        lambda calls="hermes": make_frontend(seeded("qwen3"), max_model_len=4096, tool_call_parser=calls)
    )


def play(frontend, wish="", seed=0, params=None, **chat):
    """Says `wish` for as long as that is allowed, and otherwise ends as soon as it may."""
    (reply,) = frontend.start_replies(frontend.prompts.chat(Chat(HELLO, **chat)), SamplingParams(**params or {}))
    guide = ReplyGuide(reply.spec.guide, frontend.vocabulary, reply.request)
    sequence, chance, wished = (
        Sequence.of(reply.request, (0, 0), 0, 1, guide),
        random.Random(seed),
        frontend.tokenizer.encode(wish),
    )
    closing = [token for text in ("\n</parameter>\n", '<|"|>') for token in frontend.tokenizer.encode(text)]
    while not reply.finished:
        allowed = set(range(frontend.limits.vocab_size))
        for constraint in sequence.constraints(drafts=0):
            if constraint.allowed is not None:
                allowed &= set(np.flatnonzero(np.unpackbits(constraint.allowed, bitorder="little")).tolist())
            allowed = allowed - set(constraint.banned) if constraint.forced is None else {constraint.forced}
        if wished and wished[0] in allowed:
            token = wished.pop(0)
        else:
            wished, token = [], frontend.tokenizer.eos_id
            if len(allowed) > 100 and token not in allowed:  # It is in free text, which it would never leave by chance.
                wished = [ord("x"), *(closing[:-5] if frontend._specs._calls.syntax == "tags" else closing[-5:])]
            token = token if token in allowed else chance.choice(sorted(allowed - {ord("<")} or allowed))
        reply.feed(Update(0, [token], finish_reason=sequence.append(token)))
    return reply.whole()


@pytest.mark.parametrize("calls", FORMATS)
@pytest.mark.parametrize("seed", range(6))
def test_a_forced_call_parses_and_fits_its_schema(frontend_for, calls, seed):
    named = {"type": "function", "function": {"name": "f"}}
    whole = play(frontend_for(calls), "No.", seed, tools=TOOLS, tool_choice=named)
    assert (whole.content, [call.name for call in whole.calls], whole.finish_reason) == ("", ["f"], "stop")
    jsonschema.validate(json.loads(whole.calls[0].arguments), PARAMETERS)
    whole = play(frontend_for(calls), "No.", seed, tools=TOOLS[1:], tool_choice="required")
    assert (whole.calls[0].name, json.loads(whole.calls[0].arguments), whole.finish_reason) == ("g", {}, "tool_calls")


@pytest.mark.parametrize(
    ("calls", "bad_call"),
    [
        ("qwen3_coder", "Well.\n<tool_call>\n<function=f>\n<parameter=wrong>"),
        ("gemma4", "Well.<|tool_call>call:f{wrong:1}"),
        ("hermes", 'Well.\n<tool_call>\n{"name": "f", "arguments": {"wrong": 1}}'),
        ("llama3_json", '{"name": "f", "parameters": {"wrong": 1}}'),
        ("mistral", 'Well.[TOOL_CALLS][{"name": "f", "arguments": {"wrong": 1}}]'),
    ],
)
def test_strict_leaves_text_free_and_holds_a_call_to_its_schema(frontend_for, calls, bad_call):
    assert play(frontend_for(calls), "Just <text>.", tools=TOOLS).content == "Just <text>."
    jsonschema.validate(json.loads(play(frontend_for(calls), bad_call, tools=TOOLS).calls[0].arguments), PARAMETERS)


def test_what_cannot_be_enforced_is_refused_only_under_strict(frontend_for):
    function = {"name": "f", "parameters": {"properties": {"days": {"type": "array", "contains": {"const": 1}}}}}
    assert play(frontend_for("gemma4"), tools=[{"function": function}], tool_choice="required").calls
    with pytest.raises(RequestError, match="the keyword contains"):
        play(frontend_for("gemma4"), tools=[{"function": function | {"strict": True}}])


def accepts(frontend, parameters, values, strict=True):
    """Whether a forced call in Qwen3.5's syntax may have these values, in this order."""
    tools = [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]
    (reply,) = frontend.start_replies(
        frontend.prompts.chat(Chat(HELLO, tools, tool_choice="required")), SamplingParams()
    )
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    tokens = frontend.tokenizer.encode(f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>")
    return frontend.vocabulary.matcher(reply.spec.guide.grammar).validate_tokens(tokens) == len(tokens)


TREE = {"type": "object", "properties": {"a": {"type": "array", "items": {"$ref": "#"}}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        ({"properties": {"a": {"anyOf": [{"type": "string"}, {"type": "null"}], "maxLength": 2}}}, "ok", "long"),
        ({"properties": {"a": {"type": "string", "format": "date"}}}, "2024-02-29", "2024-04-31"),
        ({"properties": {}, "additionalProperties": {"type": "integer"}}, "1", "x"),
        ({"properties": {"a": {"type": "object", "propertyNames": {"type": "string"}}}}, '{"k": 1}', "[]"),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": {"type": "boolean"}}}}}, "True", "yes"),
        (TREE, '[{"a": []}]', "[[[]]]"),
    ],
)
def test_strict_follows_the_schemas_that_real_tools_have(frontend_for, parameters, good, bad):
    assert accepts(frontend_for("qwen3_coder"), parameters, {"a": good})
    assert not accepts(frontend_for("qwen3_coder"), parameters, {"a": bad})


def test_a_forced_call_keeps_late_optional_arguments_and_survives_an_unsupported_pattern(frontend_for):
    frontend = frontend_for("qwen3_coder")
    assert accepts(frontend, {"properties": {"a": {}, "b": {}}, "required": ["b"]}, {"b": 1, "a": 2})
    assert accepts(frontend, {"properties": {"a": {"type": "string", "pattern": "(?<!x)y"}}}, {"a": "y"}, strict=False)


CHAIN = {f"{at}": {"properties": {"a": {"$ref": f"#/$defs/{at + 1}"}}} for at in range(3000)} | {"3000": {}}


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": {"$ref": "#/$defs/0", "$defs": CHAIN}},
        {"grammar": "start: A0\n" + "".join(f'A{at}: "1" A{at + 1}\n' for at in range(8000)) + 'A8000: "1"'},
        {"regex": "a" * 2**21},
    ],
    ids=["references", "terminals", "size"],
)
def test_a_huge_grammar_is_compiled_or_refused_but_does_not_overflow_the_stack(frontend_for, constraint):
    params = {"structured_outputs": StructuredOutputsParams(**constraint), "max_tokens": 20}
    try:
        outcome = play(frontend_for(), params=params).finish_reason
    except RequestError as error:
        outcome = error.param
    assert outcome in ("stop", "length", "structured_outputs")


def test_a_call_that_ends_a_thought_may_lack_its_newline(frontend_for):
    chat = {"tools": TOOLS[1:], "tool_choice": "required", "chat_template_kwargs": {"enable_thinking": True}}
    whole = play(frontend_for(), 'Hm.<tool_call>{"name": "g", "arguments": {}}\n</tool_call>', **chat)
    assert (whole.reasoning, whole.finish_reason) == ("Hm.", "tool_calls")


def test_with_a_format_and_tools_the_reply_is_a_call_or_a_conforming_answer(frontend_for):
    options = {"tools": TOOLS[1:], "params": {"structured_outputs": StructuredOutputsParams(choice=["tea"])}}
    assert play(frontend_for(), "tar", **options).content == "tea"
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    whole = play(frontend_for(), 'Hm.<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>', **options, **thinking)
    assert (whole.reasoning, whole.content, whole.calls[0].name) == ("Hm.", "", "g")


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{2}/\d\n[é東]"}, r"\d{2}/\d\n[é東]"),
        ({"choice": ['a "b"', "c\\"]}, r'a "b"|c\\'),
        ({"grammar": 'root ::= "x" [0-9]'}, r"x\d"),
        ({"grammar": 'start: "y" "z"'}, "yz"),
        ({"json": '{"const": {"a": [1]}}', "disable_any_whitespace": True}, r'\{"a":\[1\]\}'),
        ({"json": {"const": [1]}, "whitespace_pattern": "\t"}, r"\[\t*1\t*\]"),
    ],
)
def test_each_kind_of_constraint_starts_when_the_thought_ends(frontend_for, constraint, pattern):
    params = {"structured_outputs": StructuredOutputsParams(**constraint), "min_tokens": 60}
    assert re.fullmatch(pattern, play(frontend_for(), "<think>free", params=params).content)
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    whole = play(frontend_for(), "any <text>\n</think>\n\n?", params=params, **thinking)
    assert (whole.reasoning, whole.finish_reason) == ("any <text>", "stop")
    assert re.fullmatch(pattern, whole.content)


@pytest.mark.parametrize("budget", [0, 3])
def test_the_budget_closes_the_thought(frontend_for, budget):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    whole = play(frontend_for(), "123456", params={"thinking_token_budget": budget}, **thinking)
    assert (whole.reasoning, whole.reasoning_tokens) == ("123456"[:budget], budget)
    assert whole.tokens[budget].shown == b"</think>"
