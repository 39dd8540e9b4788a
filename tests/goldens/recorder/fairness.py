"""Checks that a golden is one that a correct implementation matches and a wrong one misses."""

import torch
from transformers import PreTrainedModel

from tests.goldens.recorder.reference import prompt_logprobs


def router_margin(model: PreTrainedModel, tokens: list[int]) -> float:
    """The smallest lead, in logits, of a router's last choice over the first expert that it leaves out."""
    margins = [torch.inf]

    def watch(router: torch.nn.Module, _inputs: object, output: tuple[torch.Tensor, ...]) -> None:
        scores, _, chosen = output
        logits = scores.log() if type(router).__name__.startswith("Gemma") else scores  # Gemma gives probabilities
        best = logits.topk(chosen.shape[-1] + 1).values
        margins.append((best[:, -2] - best[:, -1]).min().item())

    hooks = [part.register_forward_hook(watch) for part in model.modules() if type(part).__name__.endswith("Router")]
    prompt_logprobs(model, tokens)
    for hook in hooks:
        hook.remove()
    return min(margins)


def effects(model: PreTrainedModel, prompt: list[int]) -> dict[str, float]:
    """For each tensor, the most that a logprob moves when every other value of it is halved."""
    exact, moved = prompt_logprobs(model, prompt), {}
    for name, tensor in model.state_dict().items():
        tensor[..., ::2] /= 2
        moved[name] = (prompt_logprobs(model, prompt) - exact).abs().max().item()
        tensor[..., ::2] *= 2
    return moved
