"""The GPUs that `jaxserve plan` knows, by the names that `--gpu` takes."""

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    capability: int
    gib: int  # what CUDA offers, rounded down: a little less than the card is sold with
    gigabytes_per_second: int  # the memory's peak bandwidth


GPUS = {
    "a100": Gpu("A100 SXM 80GB", 80, 79, 2039),
    "h100": Gpu("H100 SXM 80GB", 90, 79, 3350),
    "h200": Gpu("H200", 90, 139, 4800),
    "b200": Gpu("B200", 100, 178, 7700),
    "rtx5090": Gpu("RTX 5090", 120, 31, 1792),
}
