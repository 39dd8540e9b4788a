import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from jaxserve import SamplingParams
from jaxserve.engine.request import Update
from jaxserve.text.prompts import Prompt
from tests.support.frontend import make_frontend

END_OF_TURN, END_OF_TEXT, TURN = 303, 301, 302


@pytest.fixture(scope="module")
def frontend(seeded):
    return make_frontend(seeded("qwen3"))


def play(frontend, groups, finish_reason="length", **params):
    """Plays the model: feeds groups of token ids, the last with the engine's finish reason."""
    (reply,) = frontend.start_replies(Prompt("Hello"), SamplingParams(max_tokens=200, **params))
    deltas = []
    for at, group in enumerate(groups, start=1):
        if not reply.finished:
            deltas.append(reply.feed(Update(0, group, finish_reason=finish_reason if at == len(groups) else None)))
    return deltas, reply.whole()


def one_by_one(frontend, text):
    return [[token] for token in frontend.tokenizer.encode(text)]


def test_the_start_of_a_stop_string_is_never_streamed(frontend):  # fault D2
    deltas, whole = play(frontend, one_by_one(frontend, "a blue sky"), stop=["blue sky"])
    assert [delta.content for delta in deltas] == ["a", " ", ""]
    assert (whole.content, whole.finish_reason, whole.stop_reason) == ("a ", "stop", "blue sky")


def test_held_text_is_released_when_the_reply_is_cut(frontend):  # fault D2
    deltas, whole = play(frontend, one_by_one(frontend, "a blue"), stop=["blue sky"])
    assert [delta.content for delta in deltas] == ["a", " blue"]
    assert (whole.finish_reason, whole.stop_reason) == ("length", None)


@settings(max_examples=400)
@given(
    pieces=st.lists(st.sampled_from(["a", "b", " blue", " sky", " ", "é", "東", "🙂", "<|turn|>"]), min_size=1),
    stops=st.lists(st.sampled_from(["ab", "aab", "b", "blue sky", "e s", "lu", "é東", "🙂a", "aaa"]), max_size=3),
    keep=st.booleans(),
    data=st.data(),
)
def test_any_grouping_streams_the_whole_reply(frontend, pieces, stops, keep, data):
    tokens = frontend.tokenizer.encode("".join(pieces))
    cuts = sorted(data.draw(st.sets(st.integers(0, len(tokens)))) | {0, len(tokens)})
    groups = [tokens[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    deltas, whole = play(frontend, groups, stop=stops, include_stop_str_in_output=keep)

    text = "".join(pieces).replace("<|turn|>", "")
    matches = [(text.find(stop) + len(stop), text.find(stop), stop) for stop in stops if stop in text]
    end, start, stop = min(matches, default=(None, None, None))
    assert "".join(delta.content for delta in deltas) == whole.content == text[: end if keep else start]
    assert whole.stop_reason == stop
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["stop" if stop else "length"]
    assert whole == play(frontend, [tokens], stop=stops, include_stop_str_in_output=keep)[1]


def test_a_character_that_is_cut_in_half_is_dropped(frontend):
    _, whole = play(frontend, one_by_one(frontend, "a🙂")[:-1])
    assert (whole.content, len(whole.tokens)) == ("a", 4)


def test_a_stop_string_does_not_match_within_min_tokens(frontend):
    _, whole = play(frontend, one_by_one(frontend, "xaxxax"), stop="a", min_tokens=2)
    assert (whole.content, len(whole.tokens)) == ("xaxx", 5)


@pytest.mark.parametrize(
    ("end", "params", "text", "stop_reason"),
    [
        (END_OF_TURN, {}, "a", None),
        (END_OF_TEXT, {}, "a", END_OF_TEXT),
        (END_OF_TURN, {"skip_special_tokens": False}, "a<|turn|>", None),
        (ord("z"), {"stop_token_ids": [ord("z")]}, "a", ord("z")),
        (ord("z"), {"stop_token_ids": [ord("z")], "include_stop_str_in_output": True}, "az", ord("z")),
        (END_OF_TURN, {"detokenize": False}, "", None),
    ],
)
def test_the_end_token_is_counted_but_not_shown(frontend, end, params, text, stop_reason):
    beyond_the_tokenizer = 335
    _, whole = play(frontend, [[ord("a"), TURN, beyond_the_tokenizer, end]], "stop", **params)
    assert (whole.content, whole.stop_reason, len(whole.tokens)) == (text, stop_reason, 4)


def test_sentencepiece_keeps_its_first_space_and_joins_its_bytes(edited):
    folder = edited("qwen3", config={"model_type": "llama"}, tokenizer_config={"eos_token": "</s>"})
    pieces = ["</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    frontend = make_frontend(folder)
    deltas, _ = play(frontend, one_by_one(frontend, "a é"))
    assert [delta.content for delta in deltas] == [" a", " ", "", "é"]
