"""From a hub id or a folder to files on disk."""

import dataclasses
import fnmatch
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxserve.errors import StartupError, one_line
from jaxserve.logs import adopt_library, shows_bars
from jaxserve.weights.overrides import overridden

logger = logging.getLogger(__name__)

# Where each quantiser puts its settings when they are not in config.json.
_QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
}
CONFIG_AND_TOKENIZER_FILES = [
    "config.json",
    "generation_config.json",
    *_QUANTIZATION_FILES,
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
    "modules.json",  # This and the next three are sentence-transformers'.
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "[0-9]_*/config.json",
]
_SMALL_FILES = [*CONFIG_AND_TOKENIZER_FILES, "model.safetensors.index.json"]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A folder that has a checkpoint's small files. A hub model's weights come later, through `fetch`."""

    name: str
    folder: Path
    from_hub: bool = False
    download_dir: str | None = None

    @property
    def awaits_weights(self) -> bool:
        return self.from_hub and not any(self.folder.glob("*.safetensors"))

    def fetch(self, files: list[str]) -> None:
        if self.from_hub and not all((self.folder / file).exists() for file in files):
            if any(file.endswith(".safetensors") for file in files):
                logger.info("Downloading the weights of %s.", self.name)
            _download(self.name, self.folder.name, self.download_dir, files)  # A snapshot is named by its commit.

    def for_tokenizer(self, name: str | None, revision: str | None, download_dir: str | None) -> "Checkpoint":
        """The one that has the tokenizer. A folder has no revisions."""
        if Path(name or self.name).expanduser().is_dir():
            revision = None
        return find_checkpoint(name or self.name, revision, download_dir) if name or revision else self

    def model_config(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        path = self.folder / "config.json"
        if not path.exists():
            raise StartupError(f"{self.name} has no config.json, so it is not a Hugging Face checkpoint.")
        return overridden(self._with_quantization(read_json(path)), overrides)

    def _with_quantization(self, config: dict[str, Any]) -> dict[str, Any]:
        own = config.get("quantization_config") or config.get("compression_config") or {}
        if isinstance(own, dict) and "quant_method" not in own:
            for file, method in _QUANTIZATION_FILES.items():
                if (self.folder / file).exists():
                    own = {"quant_method": method, **read_json(self.folder / file), **own}
                    break
        elif isinstance(own, dict) and str(own["quant_method"]).startswith("modelopt"):
            # NVIDIA's releases may declare their FP8 cache only in the older file.
            path = self.folder / "hf_quant_config.json"
            if path.exists() and isinstance(older := read_json(path).get("quantization"), dict):
                own = older | own
        return config | {"quantization_config": own} if own else config

    def image_processor(self) -> dict[str, Any]:
        """transformers 5 nests these settings in `processor_config.json`; earlier versions give them a file."""
        nested, own = paths = [self.folder / name for name in ("processor_config.json", "preprocessor_config.json")]
        if not any(path.exists() for path in paths):
            self.fetch([path.name for path in paths])
        if nested.exists() and isinstance(settings := read_json(nested).get("image_processor"), dict):
            return settings
        if not own.exists():
            raise StartupError(f"It has no {own.name}, and no image_processor in {nested.name}.")
        return read_json(own)


def find_checkpoint(name: str, revision: str | None = None, download_dir: str | None = None) -> Checkpoint:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise StartupError(f"--revision applies to a hub id, and {name} is a folder.")
        _check_folder(name, path)
        return Checkpoint(name, path.resolve())
    if path.exists():
        raise StartupError(f"The model {name} is a file. Name the folder that holds config.json and the weights.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"The model folder {name} does not exist.")
    if os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        raise StartupError(f"VLLM_USE_MODELSCOPE is not supported. Download {name} and name its folder instead.")
    return Checkpoint(name, _download(name, revision, download_dir, _SMALL_FILES), True, download_dir)


def read_text(path: Path) -> str:
    """Without its BOM, if it has one."""
    try:
        if not path.is_fifo():  # A pipe can be read only once.
            check_not_pointer(path)
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise StartupError(f"{path} is not UTF-8 text ({error}). Save it as that.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def check_not_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise StartupError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def small_files(folder: Path) -> list[Path]:
    """All but the weights. Broken links are among them."""
    present = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    names = {path: path.relative_to(folder).as_posix() for path in present if not path.is_dir()}
    return [path for path, name in names.items() if any(fnmatch.fnmatch(name, pattern) for pattern in _SMALL_FILES)]


def _check_folder(name: str, folder: Path) -> None:
    if not (folder / "config.json").exists() and (snapshots := sorted(folder.glob("snapshots/*"))):
        raise StartupError(f"{name} is a folder of the hub's cache. Name the model's id, or a snapshot: {snapshots[0]}")
    try:
        broken = [path for path in small_files(folder) if not path.exists()]
    except OSError as error:
        raise StartupError(f"Cannot read the model folder {name}: {error.strerror}.") from None
    if broken:  # An optional file would be skipped in silence, and its end tokens or template with it.
        raise StartupError(
            f"{broken[0]} links to {broken[0].readlink()}, which is missing. "
            "A snapshot of the hub's cache needs the blobs folder too: mount the whole cache, or copy with `cp -rL`."
        )


def _download(name: str, revision: str | None, download_dir: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download, utils  # Slow to import, and a folder does not need it.

    adopt_library("huggingface_hub")
    if not shows_bars() and not utils.are_progress_bars_disabled():
        utils.disable_progress_bars()
    cache = Path(download_dir).expanduser() if download_dir else None
    try:
        return Path(snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=patterns))
    except errors.GatedRepoError:
        cause = "it is gated. Accept its licence on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "there is no such folder or hub model. Check the name; a private model needs HF_TOKEN"
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        answer = f" (HTTP {status})" if status else ""
        cause = f"it is not a folder, it is not in the cache, and the hub did not provide it{answer}. "
        cause += "Check the name, the network and HF_HUB_OFFLINE"
    except Exception as error:  # The hub client lets its HTTP library's own errors through.
        cause = f"the download failed: {one_line(error).rstrip('.')}"
    raise StartupError(f"Cannot get the model {name}: {cause}.")
