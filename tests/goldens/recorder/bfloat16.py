"""How far transformers' own bfloat16 run is from its float32 one."""

import json
import sys
from pathlib import Path

import torch

from tests.goldens.recorder.reference import load, prompt_logprobs


def mean_error(folder: Path) -> float:
    """The mean absolute error of the prompt logprobs, over every position of every completion in expected.json."""
    expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
    cases = expected["completions"]
    exact = torch.tensor([value for case in cases for value in case["prompt_logprobs"][1:]])

    def errors(dtype: torch.dtype) -> torch.Tensor:
        model = load(folder, dtype)
        return (torch.cat([prompt_logprobs(model, case["prompt_token_ids"]) for case in cases]) - exact).abs()

    # A mistake in loading would pass for rounding, and loosen every test that uses the figure.
    if (worst := errors(torch.float32).max().item()) > expected["tolerance"]:
        sys.exit(f"{folder}: even in float32, a logprob is {worst} from expected.json")
    return errors(torch.bfloat16).mean().item()
