"""Draft models with a checkpoint of their own: one file for each architecture, and what joins one to its target."""

from collections.abc import Mapping
from typing import Any

from jaxserve.errors import StartupError
from jaxserve.models.base import CausalLM
from jaxserve.models.drafts.base import DraftFiles, SeparateDraft
from jaxserve.models.drafts.eagle3 import Eagle3
from jaxserve.models.drafts.gemma4_assistant import Assistant
from jaxserve.models.hf_config import HFConfig
from jaxserve.weights.dividing import divide
from jaxserve.weights.formats import choose_format
from jaxserve.weights.naming import adopt_storage
from jaxserve.weights.tensors import Tensors
from jaxserve.weights.with_draft import DRAFT

_KINDS: tuple[type[SeparateDraft], ...] = (Assistant, Eagle3)


def kind_of_draft(config_json: Mapping[str, Any]) -> type[SeparateDraft] | None:
    return next((kind for kind in _KINDS if kind.describes(HFConfig(config_json))), None)


def add_draft_model(model: CausalLM, config_json: Mapping[str, Any], method: str | None, files: Tensors | None) -> None:
    """`files` has both models' tensors. Without it, the config's word is taken."""
    config, stored = HFConfig(config_json), DraftFiles(files)
    if (kind := kind_of_draft(config_json)) is None:
        names = ", ".join(map(str, config.optional("architectures", list, []))) or "nameless"
        found = config.optional("speculators_model_type", str, names)
        raise StartupError(f"Its architecture, {found}, is not supported. Gemma 4's assistants and EAGLE-3 are.")
    if method not in (None, kind.method):
        raise StartupError(f"Its method is {kind.method}, but --speculative-config gives {method}.")
    try:
        draft = kind(config_json, model, stored)
    except KeyError as error:
        raise StartupError(f"config.json lacks the key {error}.") from None
    adopt_storage(draft, choose_format(config.optional("quantization_config", dict, None)), stored.layout)
    model.skipped += tuple((f"{DRAFT}.{glob}", reason) for glob, reason in draft.skipped)
    model.unused += tuple(rule._replace(glob=f"{DRAFT}.{rule.glob}") for rule in draft.unused)
    model.attach(draft)
    divide(model, model.split)
    draft.add_shortlist(model)
