"""Plays a model under a request's guide, with no engine: it says what a test wishes, or picks at random."""

import json
import random

import numpy as np

from jaxserve import SamplingParams, StructuredOutputsParams
from jaxserve.engine.request import Update
from jaxserve.text.grammar.guide import ReplyGuide
from jaxserve.text.template import Chat

HELLO = [{"role": "user", "content": "Hello"}]
QUOTE = '<|"|>'
_STRING_ENDINGS = ['"', QUOTE, "\n</parameter>\n", ":", ">\n", "a", "b"]
_AWKWARD = [
    *("0", "1", "-1", "343", "1.0", "9" * 22, "0" * 22, "e308", "e-400", ".", "null", "None", "True", "[]", "{}"),
    *("a", "b", "foo", "é", "🙂", "٣", "\u2028", "\x85", "\n", "\r", " ", "\\n", "\\u0061", "\\ud83d", "\\", '"a"'),
    *("</parameter>", "<parameter=a>\n", "</function>", "</tool_call>", "<tool_call|>", "<tool_call>"),
]


def in_braces(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_braces(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(in_braces, value)) + "]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)


def written(calls, arguments, name="f"):
    """A call as the chat template writes it."""
    if calls == "gemma4":
        return f"<|tool_call>call:{name}{in_braces(arguments)}<tool_call|>"
    if calls == "qwen3_coder":
        texts = {
            k: json.dumps(v, ensure_ascii=False) if isinstance(v, dict | list) else v for k, v in arguments.items()
        }
        parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
    if calls == "mistral":
        return "[TOOL_CALLS] " + json.dumps([{"name": name, "arguments": arguments}], ensure_ascii=False)
    call = json.dumps({"name": name, "arguments" if calls == "hermes" else "parameters": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>" if calls == "hermes" else call


class Player:
    def __init__(self, frontend, answer=None, **chat):
        """`answer` is a JSON schema."""
        self.frontend, self._prompt = (
            frontend,
            frontend.prompts.chat(Chat(HELLO, chat_template_kwargs={"enable_thinking": False}, **chat)),
        )
        self._params = SamplingParams(
            structured_outputs=None if answer is None else StructuredOutputsParams(json=answer)
        )
        self._start()

    def says(self, text):
        """The reply, or None if the guide forbids it."""
        self._start()
        return self.reply.whole() if self._offer(self.frontend.tokenizer.encode(text)) and self._end() else None

    def improvises(self, seed, longest=1500):
        """A reply that ended by itself, or None. Unless it is eager to close, a random model never leaves a string."""
        self._start()
        chance, encode = random.Random(seed), self.frontend.tokenizer.encode
        while self.reply.length < longest:
            if self._end():
                return self.reply.whole()
            luck, length = chance.random(), self.reply.length
            if luck < 0.2 + min(length / 300, 0.7):
                in_text = self._allowed[:256].sum() > 60
                self._offer(encode(chance.choice(_STRING_ENDINGS if in_text else ["]", "}", "</function>"])))
            elif luck < 0.6 or luck > 0.95:
                self._offer(encode(chance.choice(_AWKWARD)))
            if self.reply.length == length:
                self._offer([int(chance.choice(np.flatnonzero(self._allowed)))])
        return None

    def _start(self):
        (self.reply,) = self.frontend.start_replies(self._prompt, self._params)
        self._guide = ReplyGuide(self.reply.spec.guide, self.frontend.vocabulary, self.reply.request)
        self._look()

    def _look(self):
        constraint = self._guide.constraint()
        assert constraint.error is None, (constraint.error, self.reply.text)
        self._allowed = np.unpackbits(constraint.allowed, bitorder="little")
        assert self._allowed.any(), self.reply.text

    def _offer(self, tokens):
        for token in tokens:
            if self.reply.error:
                break
            if not self._allowed[token]:
                return False
            self._guide.advance(token)
            self.reply.feed(Update(0, [token]))
            self._look()
        return True

    def _end(self):
        if self.reply.error:
            return True
        if may_end := self._allowed[eos := self.frontend.tokenizer.eos_id]:
            self.reply.feed(Update(0, [eos], finish_reason="stop"))
        return may_end
