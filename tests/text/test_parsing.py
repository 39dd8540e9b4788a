"""The parsers alone, on text."""

import itertools
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.text.parsing.calls import CallParser, join_pieces
from jaxserve.text.parsing.formats import CALL_FORMATS, THOUGHT_FORMATS
from jaxserve.text.parsing.thought import Thinking, ThoughtSplitter
from jaxserve.text.parsing.values import Parameters, as_json
from tests.support import players

PAIRS = [("qwen3", "qwen3_coder"), ("gemma4", "gemma4"), ("deepseek_r1", "hermes"), ("qwen3", "llama3_json")]
TYPES = {"text": "string", "count": "integer", "on": "boolean", "items": "array", "box": "object"}
SCHEMAS = {"f": {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}}


def parse(chunks, thought, calls, start="fresh", schemas=SCHEMAS, is_cut=False):
    """The message so far after each chunk: reasoning, content, and each call's name and arguments."""
    format = CALL_FORMATS[calls]
    splitter = ThoughtSplitter(Thinking(THOUGHT_FORMATS[thought], start, format.beginnings))
    parser, reasoning, content, pieces = CallParser(format, schemas), [], [], []
    for chunk, last in [*((chunk, False) for chunk in chunks), ("", True)]:
        thought_text, answer = splitter.feed(chunk, last=last)
        text, new_pieces = parser.feed(answer, last=last, is_cut=last and is_cut)
        reasoning.append(thought_text)
        content.append(text)
        pieces += new_pieces
    assert [piece.index for piece in pieces] == sorted(piece.index for piece in pieces)
    return "".join(reasoning), "".join(content), [(call.name, call.arguments) for call in join_pieces(pieces)]


def written(calls, arguments):
    return players.written(calls, arguments) + {"gemma4": "", "llama3_json": "; "}.get(calls, "\n")


def chunked(text, data):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=12)) | {0, len(text)})
    return [text[start:end] for start, end in itertools.pairwise(cuts)]


def texts(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=6).map("".join)


LOOK_ALIKES = [
    "a",
    " ",
    "\n",
    "é東🙂",
    "<",
    "</thin",
    "<tool_cal",
    "<|chan",
    "<|tool",
    '<|"',
    "</param",
    '"',
    "\\",
    "}",
]
PROSE = texts(*LOOK_ALIKES).map(lambda text: text.strip("\n"))
STRINGS = texts(
    *LOOK_ALIKES,
    "</think>",
    "<tool_call>",
    "</tool_call>.",
    "<tool_call|>",
    "</parameter>.",
    "42",
    "</parameter></function>.",
)
NESTED = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=5,
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": STRINGS,
        "count": st.integers(),
        "on": st.booleans(),
        "items": st.lists(NESTED, max_size=3),
        "box": st.dictionaries(st.sampled_from("xyz"), NESTED),
    },
)


@pytest.mark.parametrize(("thought", "calls"), PAIRS)
@settings(max_examples=150)
@given(reasoning=PROSE, content=PROSE, arguments=st.lists(ARGUMENTS, max_size=2), opened=st.booleans(), data=st.data())
def test_any_chunking_of_a_reply_parses_to_what_was_written(
    thought, calls, reasoning, content, arguments, opened, data
):
    format = THOUGHT_FORMATS[thought]
    content = "" if arguments and calls == "llama3_json" else content and f"{content}.{format.closer}"
    text = "" if opened else f"{format.opener}{format.label}\n"
    left_open = arguments and not content and calls != "llama3_json" and data.draw(st.booleans())
    text += f"{reasoning}\n" if left_open else f"{reasoning}\n{format.closer}\n\n{content}" + "\n" * bool(arguments)
    text += "".join(written(calls, each) for each in arguments)
    start = "opened" if opened else "fresh"
    whole = parse([text], thought, calls, start)
    assert whole[:2] == (reasoning, content)
    assert [(name, json.loads(text)) for name, text in whole[2]] == [("f", each) for each in arguments]
    assert parse(text, thought, calls, start) == parse(chunked(text, data), thought, calls, start) == whole


MARKUP = [
    *("<think>", "</think>", "<|channel>", "thought\n", "<channel|>", "<tool_call>", "</tool_call>", "<|python_tag|>"),
    *("<function=f>", "</function>", "<parameter=text>", "<parameter=count>", "</parameter>", "<|tool_call>call:f{"),
    *("<tool_call|>", '<|"|>', '{"name": "f"', ', "arguments": ', ', "parameters": ', *'{}[]:,;"\\\n 1a<'),
]


@pytest.mark.parametrize(("thought", "calls"), PAIRS)
@settings(max_examples=300)
@given(text=st.lists(st.sampled_from(MARKUP), max_size=20).map("".join), is_cut=st.booleans(), data=st.data())
def test_any_chunking_of_broken_markup_parses_alike(thought, calls, text, is_cut, data):
    text = data.draw(st.sampled_from(["", written(calls, {"text": "a"}).partition("text")[0] + "text>"])) + text
    first, *others = (parse(each, thought, calls, is_cut=is_cut) for each in ([text], text, chunked(text, data)))
    assert others == [first, first]


@pytest.mark.parametrize(("thought", "calls"), PAIRS)
@pytest.mark.parametrize(
    "unit", ["word ", "\n", "<tool_cal", "<tool_call>", "</parameter> ", "</parameter></function>x", "["]
)
def test_the_work_is_linear_in_the_length(thought, calls, unit):
    def work(repeats):
        """Lines run, and characters in the cursor's buffer at each that may copy it."""
        filler, total = unit * repeats, 0
        text = f"{filler}{THOUGHT_FORMATS[thought].closer}{written(calls, {'text': filler, 'items': [filler]})}{filler}"

        def trace(frame, event, _):
            nonlocal total
            copies = frame.f_code.co_name in ("feed", "unread")
            total += 1 + copies * len(getattr(frame.f_locals.get("self"), "_text", ""))
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            parse(text, thought, calls, "opened")
        finally:
            sys.settrace(previous)
        return total

    assert work(80) < 4.2 * work(20)


@pytest.mark.parametrize(
    ("calls", "text", "content", "made"),
    [
        ("hermes", "Use \n<tool_call> tags.", "Use \n<tool_call> tags.", []),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call>', "", [("g", '{"a": 1}')]),
        (
            "hermes",
            '<tool_call>{"name": "g", "arguments": "{\\"a\\": 1}"}</tool_call>\nDone',
            "Done",
            [("g", '{"a": 1}')],
        ),
        ("hermes", '<tool_call>{"name": "g"}', "", [("g", "{}")]),
        ("llama3_json", '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', "", [("f", "{}")]),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=count>\n1\n</function>\n</tool_call>",
            "",
            [("f", '{"count": 1')],
        ),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=text>\nrm -rf /tm", "", [("f", '{"text": "rm -rf /tm')]),
        ("gemma4", '<|tool_call>call:f{text:0042,count:<|"|>7<|"|>}', "", [("f", '{"text": "0042", "count": 7}')]),
        ("hermes", '<tool_call>{"name": "g", "args": {"a": 1}}', '<tool_call>{"name": "g", "args": {"a": 1}}', []),
        ("hermes", '<tool_call>{"name": "g", "arguments": {"a": "1\n2"}}', "", [("g", '{"a": "1\\n2"}')]),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=text>x\n<parameter=on>true</parameter></function>",
            "",
            [("f", '{"text": "x", "on": true')],
        ),
        ("qwen3_coder", '<tool_call><function=f>\n{"on": 1}\n</function>', '{"on": 1}', [("f", "{")]),
        ("gemma4", '<|tool_call>call:f{text:null,x:"a, b"}', "", [("f", '{"text": null, "x": "a, b"}')]),
        ("gemma4", "\n  spaces\n\n", "\n  spaces\n\n", []),
    ],
)
def test_untidy_calls_are_kept_and_what_is_not_a_call_stays_content(calls, text, content, made):
    assert parse([text], "qwen3", calls) == ("", content, made)


def test_a_thought_may_mention_a_calls_opener():
    assert parse(["Use <tool_call>?\n</think>No."], "qwen3", "qwen3_coder", "opened") == ("Use <tool_call>?", "No.", [])


def test_a_string_argument_is_streamed_as_it_arrives():
    parser = CallParser(CALL_FORMATS["qwen3_coder"], SCHEMAS)
    parser.feed("<tool_call>\n<function=f>\n<parameter=text>\n")
    assert [piece.arguments for piece in parser.feed('say "hi')[1]] == ['say \\"hi']


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "1e30", 10**30),
        ({"type": "integer"}, "12345678901234567890.0", 12345678901234567890),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "7.5", "7.5"),
        ({"type": "number"}, "1e3", 1000.0),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"enum": [1, "a"]}, "1", 1),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"anyOf": [{"enum": ["None", "low"]}, {"type": "null"}]}, "None", "None"),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"oneOf": [{"type": "array"}, {"type": "string"}]}, "[1]", [1]),
        ({"allOf": [{"$ref": "#/$defs/Box"}]}, '{"w": 1}', {"w": 1}),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"type": "object"}, "{broken", "{broken"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "integer"], "maximum": 9}, "343", "343"),
        ({"type": ["string", "object"], "required": ["w"]}, '{"h": 1}', '{"h": 1}'),
        ({"type": "integer", "maximum": 9}, "343", 343),
    ],
)
def test_an_argument_takes_its_type_from_the_schema(schema, text, value):
    types = Parameters({"properties": {"x": schema}, "$defs": {"Box": {"type": "object"}}}).expected("x")
    assert as_json(text, types) == json.dumps(value)
