"""A checkpoint's tokenizer, with the rule for BOS and the exact bytes of each token."""

import codecs
import contextlib
import functools
import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jaxserve.errors import RequestError, StartupError
from jaxserve.logs import adopt_library
from jaxserve.text.damage import tokenizer_error
from jaxserve.weights.hub import Checkpoint, check_not_pointer, small_files

# Byte-level BPE writes the printable bytes as themselves, and the others as the code points from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
# Stands for nothing, and keeps the text around it from being a control token. Digits pass through any template's
# escaping and changes of case, and random ones are in no client's text.
MARK = str(10**18 + secrets.randbelow(9 * 10**18))


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.hf = _load(checkpoint)
        self._backend = self.hf.backend_tokenizer
        self._backend.no_truncation()  # Either setting, left in a tokenizer.json, would change prompts in silence.
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.added = {token_id: token.content for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.bos_id: int | None = self.hf.bos_token_id
        self.eos_id: int | None = self.hf.eos_token_id
        self._is_byte_level = "ByteLevel" in repr(self._backend.decoder)
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return _encode(self._backend, text, add_special_tokens)

    def encode_marked(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The ids of the text without its `MARK`s, where a token that had one inside is spelt out."""
        return _encode(self._unmarking, text, add_special_tokens)

    @functools.cached_property
    def _unmarking(self) -> tokenizers.Tokenizer:
        """Shares the vocabulary. Added tokens are found first, and then its normalizer takes the marks out."""
        backend, twin = self._backend, tokenizers.Tokenizer(self._backend.model)
        for _, token in sorted(backend.get_added_tokens_decoder().items()):
            flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip")}
            twin.add_tokens([tokenizers.AddedToken(token.content, normalized=False, **flags)])
        steps = [tokenizers.normalizers.Replace(MARK, ""), backend.normalizer]
        twin.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
        twin.pre_tokenizer, twin.post_processor = backend.pre_tokenizer, backend.post_processor
        # A vocabulary may have the merges to build a control token from its characters. Those texts are cut in two.
        texts = [self.added[token] for token in self.special_ids]
        built = [
            text
            for text in texts
            if twin.token_to_id(text) in twin.encode(text[0] + MARK + text[1:], add_special_tokens=False).ids
        ]
        if cuts := "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in built if text[1:]):
            splits = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(cuts), "isolated"), backend.pre_tokenizer]
            twin.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split for split in splits if split is not None])
        return twin

    def special_ids_around(self, texts: int) -> list[list[int]]:
        """What the tokenizer adds before one text or a pair, between the two, and after."""
        encoding, runs = self._backend.encode(*"ab"[:texts]), [list[int]() for _ in range(texts + 1)]
        place = 0
        for token, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if text is None:
                runs[place].append(token)
            else:
                place = text + 1
        return runs

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._backend.decode(list(token_ids), skip_special_tokens=False)

    def piece(self, token_id: int) -> str:
        """The token as the vocabulary spells it. A model may have more ids than its tokenizer: those are empty."""
        return self._backend.id_to_token(token_id) or ""

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._find_bytes(token_id)
        return self._bytes[token_id]

    def as_json(self) -> str:
        return self._backend.to_str()

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    @functools.cached_property
    def longest_token(self) -> int:
        """No token covers more characters than this."""
        return max(map(len, self._backend.get_vocab()))

    def _find_bytes(self, token_id: int) -> bytes:
        piece = self.piece(token_id)
        if token_id in self.added:
            return piece.encode()
        if self._is_byte_level and all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        anchor = self.encode("a")  # SentencePiece drops the space that starts a text.
        return self.decode([*anchor, token_id]).removeprefix(self.decode(anchor)).encode()


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    try:
        # Unlike `encode`, this releases the GIL.
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    except TypeError:
        raise RequestError("The text is not valid Unicode: it holds an unpaired surrogate.") from None


def _load(checkpoint: Checkpoint) -> Any:
    if not any((checkpoint.folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise StartupError(f"{checkpoint.name} has no tokenizer.json. Name another source with --tokenizer.")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would report that torch is missing.
    from transformers import AutoTokenizer  # Slow to import.

    adopt_library("transformers")
    try:
        with _without_boms(checkpoint.folder) as folder:
            # Where mistral-common is installed, a tekken.json would take the place of tokenizer.json.
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    except StartupError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise tokenizer_error(checkpoint.folder, error) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StartupError(f"The tokenizer of {checkpoint.name} has no tokenizer.json form, which jaxserve needs.")
    return tokenizer


@contextlib.contextmanager
def _without_boms(folder: Path) -> Iterator[Path]:
    """transformers refuses JSON that starts with a BOM, and would put a template's BOM in every prompt."""
    contents = {path: path.read_bytes() for path in small_files(folder)}
    for path in contents:
        if path.name != "tokenizer.model" or folder / "tokenizer.json" not in contents:  # Beside that, it is not read.
            check_not_pointer(path)
    if not any(content.startswith(codecs.BOM_UTF8) for content in contents.values()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path, content in contents.items():
            copy = Path(scratch) / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(content.removeprefix(codecs.BOM_UTF8))
        yield Path(scratch)
