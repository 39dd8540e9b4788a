"""What the makers publish of the GPUs that jaxserve knows, by the names that `jaxserve plan --gpu` takes."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    capability: int
    gib: float  # what CUDA offers, rounded down: a little less than the card is sold with
    gigabytes_per_second: int  # the memory's peak bandwidth
    teraflops: float  # in dense bfloat16, with float32 sums
    multiprocessors: int
    device_kind: str  # as JAX reports it

    @property
    def memory(self) -> int:
        return int(self.gib * 2**30)


GPUS = {
    "a100": Gpu("A100 SXM 80GB", 80, 79, 2039, 312, 108, "NVIDIA A100-SXM4-80GB"),
    "a10g": Gpu("A10G", 86, 21.9, 600, 70, 80, "NVIDIA A10G"),
    "rtx3090": Gpu("RTX 3090", 86, 23.5, 936, 71, 82, "NVIDIA GeForce RTX 3090"),
    "l4": Gpu("L4", 89, 21.9, 300, 121, 58, "NVIDIA L4"),
    "l40s": Gpu("L40S", 89, 44, 864, 362, 142, "NVIDIA L40S"),
    "rtx4090": Gpu("RTX 4090", 89, 23.5, 1008, 165.2, 128, "NVIDIA GeForce RTX 4090"),
    "h100": Gpu("H100 SXM 80GB", 90, 79, 3350, 989, 132, "NVIDIA H100 80GB HBM3"),
    "h200": Gpu("H200", 90, 139, 4800, 989, 132, "NVIDIA H200"),
    "b200": Gpu("B200", 100, 178, 7700, 2250, 148, "NVIDIA B200"),
    "b300": Gpu("B300", 103, 267, 7700, 2250, 148, "NVIDIA B300 SXM6 AC"),
    "rtx5090": Gpu("RTX 5090", 120, 31, 1792, 209.5, 170, "NVIDIA GeForce RTX 5090"),
}


def gpu_key(name: str) -> str:
    """`RTX 4090` and `rtx-4090` are `rtx4090`, and so is the name that `nvidia-smi` prints."""
    by_kind = {gpu.device_kind: key for key, gpu in GPUS.items()}
    return by_kind.get(name) or re.sub(r"[\s_-]", "", name.lower())


def parse_gib(size: str) -> float:
    """Cards are sold by the GiB and labelled GB, so both mean the same. 0 if it is no size."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(?:([gm])(?:i?b)?)?", size.strip().lower())
    return float(found[1]) / (1024 if found[2] == "m" else 1) if found else 0
