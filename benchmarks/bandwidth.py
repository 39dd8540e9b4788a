"""How near one stream on this CPU comes to the speed of its memory. Keep the machine otherwise idle.

    .venv/bin/python -m benchmarks.bandwidth [MODEL]

The weights are random, so a model needs only its config and tokenizer. The default is Qwen3.5-2B from
../shared/models, which takes 9 GB. Each round reads plain memory, and then decodes with each form of the weights.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from devtools.shapes import weightless_checkpoint

MODELS = Path(__file__).resolve().parents[2] / "shared" / "models"
PROBE_BYTES = 1 << 30
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
FORMS = {  # as `hf_overrides`
    "16 bits": {},
    "4 bits": {"quantization_config": GPTQ},
    "4 bits, head too": {"quantization_config": GPTQ | {"lm_head": True}, "tie_word_embeddings": False},
}


def memory_probe(folder: Path) -> Callable[[], float]:
    """Gives bytes a second, on as many threads as the kernels have, in the best of several patterns."""
    from pallas_kernels.runtime import native
    from pallas_kernels.runtime.native.build import compiler

    source, library = Path(__file__).with_name("read_memory.cc"), folder / "read_memory.so"
    subprocess.run([*compiler(), "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    read = ctypes.CDLL(str(library)).read_memory
    read.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
    # Streams that lie a power of two apart would contend for the same places in the caches.
    parts = np.ones((native.threads(), PROBE_BYTES // 8 // native.threads() - 8 * 8 * 521), np.uint64)
    threads = ThreadPoolExecutor(len(parts))

    def speed(streams: int) -> float:
        started = time.perf_counter()
        list(threads.map(lambda part: read(part.ctypes.data, len(part), streams), parts))
        return parts.nbytes / (time.perf_counter() - started)

    return lambda: max(map(speed, (1, 2, 4, 8)))


def decoder(model: str, overrides: dict[str, object], tokens: int) -> tuple[Callable[[], float], int]:
    """What gives the seconds of a new token, and the bytes of weights that it reads."""
    from jaxserve import LLM, SamplingParams
    from jaxserve.weights.loading import weight_bytes
    from jaxserve.weights.weight import part_bytes

    options = {"max_model_len": 512, "max_num_seqs": 1, "language_model_only": True, "enable_prefix_caching": False}
    llm = LLM(model, load_format="dummy", hf_overrides=overrides, check_kernels=False, **options)
    loaded = llm._local.between_steps(lambda worker: worker._model)
    looked_up = part_bytes(loaded.model.embed_tokens, loaded.split) if loaded.lm_head else 0

    def seconds(new_tokens: int) -> float:
        params, started = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True), time.perf_counter()
        llm.generate({"prompt_token_ids": [100, 101]}, params, use_tqdm=False)
        return time.perf_counter() - started

    seconds(3)  # It compiles.
    return lambda: (seconds(1 + tokens) - seconds(1)) / tokens, weight_bytes(loaded) - looked_up


def main(arguments: argparse.Namespace, folder: Path) -> None:
    model = arguments.model or str(weightless_checkpoint(MODELS, "Qwen3.5-2B", folder / "model"))
    probe, decoders = memory_probe(folder), {name: decoder(model, FORMS[name], arguments.tokens) for name in FORMS}
    rounds = [(probe(), *(run() for run, _ in decoders.values())) for _ in range(arguments.rounds)]
    bandwidth, *steps = map(statistics.median, zip(*rounds, strict=True))
    print(f"memory: {bandwidth / 1e9:.1f} GB/s ({', '.join(f'{each[0] / 1e9:.1f}' for each in rounds)})")
    for (name, (_, size)), step in zip(decoders.items(), steps, strict=True):
        reading = f"{size / 1e9:.2f} GB at {size / step / 1e9:.1f} GB/s, {size / step / bandwidth:.0%} of memory's"
        print(f"{name}: {step * 1e3:.1f} ms a token, {reading}; {steps[0] / step:.2f} times as fast as 16 bits")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a model that is not quantised")
    parser.add_argument("--tokens", type=int, default=16, help="new tokens in a round")
    parser.add_argument("--rounds", type=int, default=5)
    os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
