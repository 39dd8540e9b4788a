"""Finds the draft model that `--speculative-config` names, and joins it to its target."""

import functools
from pathlib import Path

from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.models.base import CausalLM
from jaxserve.models.drafts import add_draft_model
from jaxserve.weights.files import open_tensors
from jaxserve.weights.hub import Checkpoint, find_checkpoint
from jaxserve.weights.tensors import Tensors
from jaxserve.weights.with_draft import WithDraft

_find_once = functools.cache(find_checkpoint)  # Start-up describes a model several times, and each would ask the hub.


def drafts_with_own_head(config: EngineConfig) -> bool:
    how = config.speculation
    return how is not None and how.method == "mtp" and how.model in (None, config.model)


def with_draft_tensors(config: EngineConfig, files: Tensors) -> Tensors:
    checkpoint = _find(config)
    return WithDraft(files, open_tensors(checkpoint)) if checkpoint else files


def add_named_draft(config: EngineConfig, model: CausalLM, files: Tensors | None) -> None:
    if config.speculation and (checkpoint := _find(config)):
        try:
            add_draft_model(model, checkpoint.model_config({}), config.speculation.method, files)
        except StartupError as error:
            raise StartupError(f"The draft model {checkpoint.name} cannot be used. {error}") from None


def _find(config: EngineConfig) -> Checkpoint | None:
    if not (how := config.speculation) or how.model is None or drafts_with_own_head(config):
        return None
    if not Path(how.model).expanduser().is_dir():
        return _find_once(how.model, how.revision, config.download_dir)
    if how.revision:
        raise StartupError(f"revision in --speculative-config applies to a hub id, and {how.model} is a folder.")
    return find_checkpoint(how.model)
