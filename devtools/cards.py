"""What XLA must be told of a card that is not there, beyond the facts in `jaxserve.config.gpus`."""

NVLINKS = {80: 12, 90: 18, 100: 18, 103: 18}  # by compute capability; the other cards have none
L2_MIB_AND_GIGAHERTZ = {
    "a100": (40, 1.41),
    "a10g": (6, 1.71),
    "rtx3090": (6, 1.70),
    "l4": (48, 2.04),
    "l40s": (96, 2.52),
    "rtx4090": (72, 2.52),
    "h100": (50, 1.98),
    "h200": (50, 1.98),
    "b200": (126, 1.96),
    "b300": (126, 2.03),
    "rtx5090": (96, 2.41),
}


def shared_memory(capability):
    """Bytes that one block may opt in to."""
    return 1024 * {80: 163, 90: 227, 100: 227, 103: 227}.get(capability, 99)


def threads_per_multiprocessor(capability):
    return 2048 if capability in (80, 90, 100, 103) else 1536
