"""Launches a kernel on a GPU, or interprets its source on a CPU."""

import os
from pathlib import Path


def user_cache() -> Path:
    """Where compiled code is kept. `Path.home` would raise for a user who has none, as in some containers."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxserve")  # noqa: PTH111
