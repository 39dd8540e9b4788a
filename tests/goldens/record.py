"""Record what transformers gives, in float32 with greedy decoding, into tests/goldens/.

torch is no dependency of this project, so run this from an environment of its own:

    python3 -m venv ~/torch-env && ~/torch-env/bin/pip install torch 'transformers>=5.27' peft ml_dtypes pillow
    ~/torch-env/bin/pip install sentence-transformers  # for the embedding models and rerankers
    ~/torch-env/bin/pip install speculators  # for EAGLE-3
    ~/torch-env/bin/python -m tests.goldens.record [NAME...]
    ~/torch-env/bin/python -m tests.goldens.record --bfloat16-errors FOLDER

NAME is a checkpoint of devtools/seeded/, smollm2, rotary or adapters; the default is all of them. It may also be a
recipe of tests/goldens/recorder/quantised.py, which needs the libraries in docs/quantisation.md. End tokens are
ignored. Logprobs are natural logs over the whole vocabulary. `min_margin` is the best token's smallest lead over the
second.
The NAME saves records what `save_pretrained` writes for each seeded checkpoint, and --save-to keeps those folders.

FOLDER holds checkpoints that each have an expected.json. bfloat16_errors.json gets, for each, the mean absolute error
of transformers' own bfloat16 prompt logprobs.
"""

import argparse
import functools
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from devtools import seeded
from devtools.seeded import adapters
from tests.goldens.recorder import bfloat16, drafts, fairness, pooling, quantised, rotary, saves
from tests.goldens.recorder.images import Multimodal
from tests.goldens.recorder.reference import load, prompt_logprobs

Case = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
GOLDENS = ROOT / "tests" / "goldens"
MIN_MARGIN = 0.01  # far above float32 rounding, so any correct implementation picks the same tokens
MIN_ROUTER_MARGIN = 0.001  # and the same experts
MIN_EFFECT = 0.01  # ten times the tests' tolerance, so no tensor can be ignored unnoticed
SEEDED_PROMPT_LENGTHS = (1, 7, 40, 100)
SEEDED_NEW_TOKENS = 16
# Texts, and each image's width and height. Some must grow, and some shrink.
IMAGE_PROMPTS = [
    ["why is the sky blue and why is the sea", (120, 84), " blue"],
    [(23, 11), " ", (90, 170), " and", (64, 48)],
]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_NEW_TOKENS = 64
# Turns alternate between user and assistant, after an optional system message.
SMOLLM2_CHATS: list[tuple[str | None, list[str]]] = [
    (None, ["What is the capital of France?"]),
    (None, ["Why is the sky blue?"]),
    (None, ["Write a Python function that checks whether a number is prime."]),
    (None, ["Write a short poem about the ocean."]),
    (None, ["A train covers 120 km in 1.5 hours. What is its average speed? Show the steps."]),
    ("You are a pirate. Stay in character.", ["How do I bake bread?"]),
    (None, ["My name is Zoë and I live in 東京 🗼.", "Nice to meet you, Zoë!", "Suggest three things to do here."]),
    (
        None,
        [
            "Summarise this: The lighthouse on the northern cape was built in 1874, after three ships were lost in a "
            "single winter. Its keepers carried oil up 212 steps every evening until electricity arrived in 1931. The "
            "last keeper left in 1988, and the tower stood empty until the nearby village bought it and opened a "
            "museum, which now draws forty thousand visitors a year and pays for the school's library."
        ],
    ),
]


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


@torch.inference_mode()
def decode_greedily(model: PreTrainedModel, prompt: list[int], count: int) -> Case:
    tokens, cache, steps = torch.tensor([prompt]), None, []
    for _ in range(count):
        output = model(tokens, cache=cache, use_cache=True)
        steps.append(output.logits[0, -1].log_softmax(-1))
        tokens, cache = steps[-1].argmax().reshape(1, 1), output.cache
    return greedy_result(torch.stack(steps))


def greedy_result(logprobs: torch.Tensor) -> Case:
    top = logprobs.topk(2)
    return {
        "output_token_ids": top.indices[:, 0].tolist(),
        "output_logprobs": rounded(top.values[:, 0]),
        "min_margin": min(rounded(top.values[:, 0] - top.values[:, 1])),
    }


def seeded_case(model: PreTrainedModel, name: str, length: int) -> Case:
    """The first random prompt of this length whose output is varied and has no near tie."""
    for attempt in range(100):
        prompt = (seeded.random_bits(f"{name}/prompt/{length}/{attempt}", length) % seeded.VOCAB_SIZE).tolist()
        result = decode_greedily(model, prompt, SEEDED_NEW_TOKENS)
        output = result["output_token_ids"]
        if (
            result["min_margin"] > MIN_MARGIN
            and len(set(output)) > SEEDED_NEW_TOKENS // 2
            and fairness.router_margin(model, prompt + output[:-1]) > MIN_ROUTER_MARGIN
        ):
            scores = [None, *rounded(prompt_logprobs(model, prompt))]
            return {"prompt_token_ids": prompt, "prompt_logprobs": scores, **result}
    sys.exit(f"{name}: no prompt of {length} tokens gives varied output with clear margins; rescale its weights")


def seeded_cases(name: str) -> list[Case]:
    with tempfile.TemporaryDirectory() as directory:
        model = load(seeded.make_checkpoint(name, directory))
        cases = [seeded_case(model, name, length) for length in SEEDED_PROMPT_LENGTHS]
        effects = fairness.effects(model, cases[-1]["prompt_token_ids"])
    if idle := [tensor for tensor, effect in effects.items() if effect < MIN_EFFECT]:
        sys.exit(f"{name}: the output hardly depends on {', '.join(idle)}; rescale its weights")
    return cases


def adapter_cases() -> Iterator[Case]:
    import peft

    for base, kind in itertools.product(adapters.BASES, adapters.KINDS):
        with tempfile.TemporaryDirectory() as directory:
            model = load(seeded.make_checkpoint(base, directory))
            peft.PeftModel.from_pretrained(model, adapters.make_adapter(base, kind, Path(directory, kind)))  # in place
            for length in (7, 40):
                yield {"base": base, "adapter": kind, **seeded_case(model, base, length)}


def image_case(model: Multimodal, outline: list[Any]) -> Case:
    """With the first random images that leave no near tie."""
    for attempt in range(100):
        content = [part if isinstance(part, str) else [f"{attempt}/{at}", *part] for at, part in enumerate(outline)]
        prompt, steps = model.greedy(content, SEEDED_NEW_TOKENS)
        if (result := greedy_result(steps))["min_margin"] > MIN_MARGIN:
            return {"content": content, "prompt_token_ids": prompt, **result}
    sys.exit(f"no images for {outline} give clear margins")


def image_cases(name: str) -> list[Case]:
    with tempfile.TemporaryDirectory() as directory:
        model = Multimodal(seeded.make_checkpoint(name, directory))
        return [image_case(model, outline) for outline in IMAGE_PROMPTS]


def smollm2_cases() -> Iterator[Case]:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    for system, turns in SMOLLM2_CHATS:
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        result = decode_greedily(model, prompt, SMOLLM2_NEW_TOKENS)
        if result["min_margin"] < 0.002:  # twice the tolerance on a logprob; 64 real tokens seldom reach MIN_MARGIN
            sys.exit(f"smollm2: the reply to {turns[-1]!r} has a near tie; reword it")
        yield {"messages": messages, "prompt_token_ids": prompt, **result}


def write(name: str, cases: list[Case]) -> None:
    """One field a line keeps the file small and its diffs readable."""
    blocks = [",\n".join(f'    "{key}": {json.dumps(value)}' for key, value in case.items()) for case in cases]
    body = ",\n".join(f"  {{\n{block}\n  }}" for block in blocks)
    path = GOLDENS / f"{name}.json"
    path.write_text(f'{{"transformers_version": "{transformers.__version__}", "cases": [\n{body}\n]}}\n')
    print(f"{path.relative_to(ROOT)}: {len(cases)} cases")


def write_bfloat16_errors(folder: Path) -> None:
    checkpoints = sorted(path.parent for path in folder.glob("*/expected.json"))
    if not checkpoints:
        sys.exit(f"{folder} holds no checkpoint with an expected.json")
    errors = {checkpoint.name: round(bfloat16.mean_error(checkpoint), 5) for checkpoint in checkpoints}
    path = GOLDENS / "bfloat16_errors.json"
    path.write_text(json.dumps(errors, indent=2) + "\n")
    print(f"{path.relative_to(ROOT)}: {len(errors)} checkpoints")


def main() -> None:
    others = {"smollm2": smollm2_cases, "rotary": rotary.cases, "saves": saves.cases, "adapters": adapter_cases}
    others |= {name: functools.partial(image_cases, name) for name in seeded.WITH_TOWERS}
    others |= {name: functools.partial(pooling.cases, name) for name in seeded.pooling.SPECS}
    others |= {name: functools.partial(drafts.cases, name) for name in seeded.drafts.SPECS}
    usual = [*seeded.ARCHITECTURES, *others]
    known = [*usual, *quantised.RECIPES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--bfloat16-errors", type=Path, metavar="FOLDER", help="record these, and only the NAMEs given")
    parser.add_argument("--save-to", type=Path, metavar="FOLDER", help="write saves there, and only the NAMEs given")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"unknown checkpoint {unknown[0]!r}; choose from {', '.join(known)}")
    transformers.logging.disable_progress_bar()
    for name in arguments.names or ([] if arguments.bfloat16_errors or arguments.save_to else usual):
        if name in quantised.RECIPES:
            quantised.record(name, lambda model: [seeded_case(model, "quantised", length) for length in (7, 40)])
        else:
            write(name, list(others[name]()) if name in others else seeded_cases(name))
    if arguments.save_to:
        saves.save_all(arguments.save_to)
    if arguments.bfloat16_errors:
        write_bfloat16_errors(arguments.bfloat16_errors)


if __name__ == "__main__":
    main()
