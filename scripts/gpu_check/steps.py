"""The list of steps. A new kernel adds a line here; a new seeded architecture joins by itself."""

import sys

from gpu_check.runner import Step

# Attention layers of published models, as arguments of `attention_inputs`.
ATTENTION_SHAPES = {
    "SmolLM2-135M": {"heads": 9, "kv_heads": 3, "dim": 64},
    "Llama-3.1-8B": {"heads": 32, "kv_heads": 8, "dim": 128},
    "Gemma-4-31B sliding": {"heads": 32, "kv_heads": 16, "dim": 256, "window": 1024},
    "Gemma-4-31B full": {"heads": 32, "kv_heads": 4, "dim": 512},
}


def list_steps(rehearse: bool) -> list[Step]:
    def call(function: str, *arguments: str) -> list[str]:
        return [sys.executable, "-u", "-m", "gpu_check.worker", "cpu" if rehearse else "gpu", function, *arguments]

    return [
        Step("device", call("device.describe"), 60, required=True),
        Step("attention cases", call("kernels.attention_cases"), 240),
        Step("large pool", call("kernels.large_pool"), 90),
        Step("MoE and FP8 cases", call("moe.cases"), 180),
        Step("Mosaic attention cases", call("kernels.mosaic_cases"), 300),
        Step("Mosaic MoE cases", call("moe.mosaic_cases"), 180),
        Step("gated delta cases", call("delta.cases"), 180),
        Step("large state pool", call("delta.large_pool"), 90),
        *(Step(f"model {name}", call("models.architecture", name), 240) for name in _architectures()),
        Step("speed of the cache write", call("kernels.write_speed"), 60, timed=True),
        *(
            Step(f"speed of attention, {name}", call("kernels.attention_speed", name), 120, timed=True)
            for name in ATTENTION_SHAPES
        ),
        Step("speed of the FP8 linear", call("moe.linear_speed"), 90, timed=True),
        Step("speed of the MoE", call("moe.mixture_speed"), 200, timed=True),
        Step("speed of the gated delta rule", call("delta.speed"), 180, timed=True),
    ]


def _architectures() -> tuple[str, ...]:
    try:
        from tests.support.seeded import ARCHITECTURES
    except ImportError:
        return ("(any)",)  # That step fails with the same error, and the kernels are still checked.
    return ARCHITECTURES
