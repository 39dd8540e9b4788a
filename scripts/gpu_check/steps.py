"""The list of steps. A new kernel adds a line here; a new seeded architecture joins by itself."""

import sys

from gpu_check.runner import Step

# Attention layers of published models, as arguments of `attention_inputs`.
ATTENTION_SHAPES = {
    "SmolLM2-135M": {"heads": 9, "kv_heads": 3, "dim": 64},
    "Llama-3.1-8B": {"heads": 32, "kv_heads": 8, "dim": 128},
    "Qwen3.5-35B-A3B": {"heads": 16, "kv_heads": 2, "dim": 256},
    "Gemma-4-31B sliding": {"heads": 32, "kv_heads": 16, "dim": 256, "window": 1024},
    "Gemma-4-31B full": {"heads": 32, "kv_heads": 4, "dim": 512},
}

# The keys of `benchmark.tables.TABLES`, which cannot be imported without JAX.
TILE_TABLES = (
    "attention",
    "16-bit products",
    "FP8 products",
    "the gated delta rule",
    "Mosaic attention",
    "the 16-bit Mosaic MoE",
    "the FP8 Mosaic MoE",
)


def list_steps(rehearse: bool, tune: bool) -> list[Step]:
    def call(function: str, *arguments: str) -> list[str]:
        return [sys.executable, "-u", "-m", "gpu_check.worker", "cpu" if rehearse else "gpu", function, *arguments]

    def speed(name: str, seconds: float, *problems: str) -> Step:
        return Step(f"speed of {name}", call("benchmark.speed.run", *problems), seconds, timed=True)

    device = Step("device", call("device.describe"), 60, required=True)
    if tune:
        return [
            device,
            *(Step(f"tiles of {x}", call("benchmark.tuning.run", x), 3600, timed=True) for x in TILE_TABLES),
        ]
    return [
        device,
        Step("attention cases", call("kernels.attention_cases"), 240),
        Step("large pool", call("kernels.large_pool"), 90),
        Step("fused cases", call("fused.cases"), 120),
        Step("large pool, with rotation", call("fused.large_pool"), 60),
        Step("MoE and FP8 cases", call("moe.cases"), 180),
        Step("Mosaic attention cases", call("kernels.mosaic_cases"), 300),
        Step("Mosaic MoE cases", call("moe.mosaic_cases"), 180),
        Step("gated delta cases", call("delta.cases"), 180),
        Step("large state pool", call("delta.large_pool"), 90),
        Step("long prefills, repeated", call("repeats.long_prefills"), 180),
        *(Step(f"model {name}", call("models.architecture", name), 240) for name in _architectures()),
        speed("a small step's products", 120, "products.small_linears"),
        speed("the norm", 60, "rows.norms"),
        speed("the cache write", 90, "rows.writes"),
        *(speed(f"attention, {name}", 150, "attention.problems", name) for name in ATTENTION_SHAPES),
        speed("the FP8 linear", 120, "products.fp8_linears"),
        speed("routing", 60, "products.routings"),
        speed("the MoE", 240, "products.mixtures"),
        speed("the gated delta rule", 240, "recurrent.problems"),
    ]


def _architectures() -> tuple[str, ...]:
    try:
        from tests.support.seeded import ARCHITECTURES
    except ImportError:
        return ("(any)",)  # That step fails with the same error, and the kernels are still checked.
    return ARCHITECTURES
