"""Finds the file at fault when a tokenizer or a template cannot be loaded, since transformers' errors name none."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import tokenizers

from jaxserve.errors import StartupError, one_line
from jaxserve.weights.hub import read_json, read_text, small_files

_READ_BY_TRANSFORMERS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")


def tokenizer_error(folder: Path, cause: Exception) -> StartupError:
    files = sorted(path for path in small_files(folder) if path.suffix in (".json", ".jinja", ".txt"))
    for path in files:
        try:
            text = read_text(path)
            if path.suffix == ".json":
                read_json(path)
            if path.name == "tokenizer.json":
                tokenizers.Tokenizer.from_str(text)
        except StartupError as error:
            return error
        except Exception as error:  # The tokenizers library raises plain Exception.
            return StartupError(f"Cannot load {path}: {one_line(error)}")
    suspects = " or ".join(name for name in _READ_BY_TRANSFORMERS if folder / name in files) or "one of its files"
    return StartupError(f"Cannot load the tokenizer in {folder}. A value in {suspects} is at fault: {one_line(cause)}")


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


@contextlib.contextmanager
def naming_template_files(folder: Path, given: str | None) -> Iterator[None]:
    """`given` is `--chat-template`, which may be a file's name."""
    if given:
        files = [] if is_jinja(given) else [Path(given).expanduser()]
    else:
        files = [path for path in small_files(folder) if path.suffix == ".jinja"]
    try:
        yield
    except StartupError as error:
        source = " or ".join(map(str, files)) or ("--chat-template" if given else folder / "tokenizer_config.json")
        raise StartupError(f"{error} The template is from {source}.") from None
    for path in files:
        if not is_jinja(read_text(path)):  # Every prompt would be the same text.
            raise StartupError(f"{path} is empty, or is not a Jinja chat template.")
