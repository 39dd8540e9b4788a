"""What transformers' assistants and the speculators library's EAGLE-3 propose along their targets' golden replies."""

import json
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from devtools.seeded import drafts, make_checkpoint
from tests.goldens.recorder.reference import load

DRAFTS = 3
MIN_MARGIN = 2e-4  # Among hundreds of drafts some are close, but this is still well above float32 rounding.
# From the tokens so far, of which the target has not seen the last: the drafts, and their logits.
Propose = Callable[[list[int]], tuple[list[int], torch.Tensor]]


def cases(name: str) -> Iterator[dict[str, Any]]:
    """One for each of the target's. `drafts[n]` follow the first n + 1 tokens of its output."""
    spec = drafts.SPECS[name]
    with tempfile.TemporaryDirectory() as directory, torch.inference_mode():
        target, folder = load(make_checkpoint(spec.target, directory)), drafts.make_draft(name, Path(directory, name))
        propose = (_assistant if "text_config" in spec.config else _eagle3)(target, folder)
        for case in json.loads((Path(__file__).parents[1] / f"{spec.target}.json").read_text())["cases"]:
            prompt, output = case["prompt_token_ids"], case["output_token_ids"]
            tokens, logits = zip(*(propose(prompt + output[:done]) for done in range(1, len(output))), strict=True)
            if (margin := -torch.cat(logits).topk(2).values.diff().max().item()) < MIN_MARGIN:
                sys.exit(f"{name}: a draft is nearly tied; rescale its weights")
            yield {"drafts": tokens, "min_margin": round(margin, 5)}


def _assistant(target: transformers.PreTrainedModel, folder: Path) -> Propose:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        sys.exit(f"{folder} does not match transformers' model: {report}")
    model.generation_config.num_assistant_tokens = DRAFTS
    embedding, settings = target.get_input_embeddings(), transformers.GenerationConfig(max_length=4096)

    def propose(tokens: list[int]) -> tuple[list[int], torch.Tensor]:
        # The last position is a step of its own, as in decoding, where a sliding layer holds just its window.
        ids, cache = torch.tensor([tokens]), transformers.DynamicCache(config=target.config)
        if len(tokens) > 2:
            target(ids[:, :-2], cache=cache, use_cache=True)
        seen = target(
            ids[:, -2:-1], cache=cache, use_cache=True, output_hidden_states=True, return_shared_kv_states=True
        )
        generator = SinglePositionMultiTokenCandidateGenerator(model, embedding, settings)
        longer, logits = generator.get_candidates(ids, {}, seen, is_first_iteration=False, n_last_matches=0)
        return longer[0, len(tokens) :].tolist(), logits[0]

    return propose


def _eagle3(target: transformers.PreTrainedModel, folder: Path) -> Propose:
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    stored = json.loads((folder / "config.json").read_text())
    weights = {
        name.replace("midlayer", "layers.0"): each for name, each in load_file(folder / "model.safetensors").items()
    }
    if "speculators_config" not in stored:  # as that library converts it
        taps = [layer + 1 for layer in stored["eagle_config"][drafts.TAPS]]  # SpecForge names layers by their outputs.
        stored = drafts.speculator({}, norm_before_residual=False, **{drafts.TAPS: taps})
        weights["embed_tokens.weight"] = target.get_input_embeddings().weight
    config = Eagle3SpeculatorConfig(**stored)
    config.transformer_layer_config._attn_implementation = "eager"
    model = Eagle3DraftModel(config).float()
    report = model.load_state_dict(weights, strict=False)
    if report.unexpected_keys or any(not name.startswith("verifier_") for name in report.missing_keys):
        sys.exit(f"{folder} does not match speculators' model: {report}")
    seen = types.SimpleNamespace(streams=[], logits=None)
    for layer in target.model.layers:
        layer.register_forward_pre_hook(lambda _, given: seen.streams.append(given[0]))
    target.model.norm.register_forward_pre_hook(lambda _, given: seen.streams.append(given[0]))
    model.lm_head.register_forward_hook(lambda _, given, logits: setattr(seen, "logits", logits[0]))
    # That library's pass is for training, where a window does not move with the drafts. So only the first compares.
    depths = 1 if model.uses_sliding_window_attn else DRAFTS

    def propose(tokens: list[int]) -> tuple[list[int], torch.Tensor]:
        seen.streams, last, found, logits = [], len(tokens) - 2, [], []
        target(torch.tensor([tokens[:-1]]))
        features = torch.cat([seen.streams[tap] for tap in stored[drafts.TAPS]], dim=2)
        for depth in range(depths):  # The pass is teacher-forced, so it is given the drafts so far as the text.
            ids, padded = torch.tensor([tokens[1:] + found]), torch.nn.functional.pad(features, (0, 0, 0, depth))
            own = model(padded, ids, torch.zeros_like(ids), ttt_steps=depth + 1)[-1][0, last]
            found.append(int(own if model.d2t is None else own + model.d2t[own]))
            logits.append(seen.logits[last])
        return found, torch.stack(logits)

    return propose
