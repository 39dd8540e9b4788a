"""What this process may use of the CPU: which instructions, and how many cores."""

import contextlib
import ctypes
import math
import os
import platform
import re
from pathlib import Path

from pallas_kernels.runtime.native.build import INSTRUCTION_SETS, Instructions, UnavailableError

_PROC, _CGROUP, _CPUS = Path("/proc"), Path("/sys/fs/cgroup"), Path("/sys/devices/system/cpu")
_ASK_FOR_TILES = (158, 0x1023, 18)  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


def instruction_sets() -> list[Instructions]:
    """Those that it runs, the best first. JAXSERVE_INSTRUCTIONS leaves one."""
    described = re.search(r"^flags\s*:(.*)", _text(_PROC / "cpuinfo"), re.MULTILINE)
    features, wanted = set(described[1].split() if described else ()), os.environ.get("JAXSERVE_INSTRUCTIONS")
    usable = [
        each
        for each in INSTRUCTION_SETS
        if platform.machine() in each.machines
        and features.issuperset(each.features)
        and ("amx_tile" not in each.features or ctypes.CDLL(None).syscall(*map(ctypes.c_long, _ASK_FOR_TILES)) == 0)
    ]
    if not usable:
        raise UnavailableError("this CPU has neither AVX2 nor NEON")
    if wanted and wanted not in (names := [each.name for each in usable]):
        raise ValueError(f"JAXSERVE_INSTRUCTIONS is {wanted!r}, but this CPU runs only {', '.join(names)}")
    return [each for each in usable if not wanted or each.name == wanted]


def thread_count() -> int:
    """One for each core that it may run on, within a container's limit. JAXSERVE_CPU_THREADS sets another count."""
    if wanted := os.environ.get("JAXSERVE_CPU_THREADS"):
        if not wanted.isdecimal() or not 1 <= int(wanted) <= 256:
            raise ValueError(f"JAXSERVE_CPU_THREADS must be a whole number from 1 to 256, not {wanted!r}")
        return int(wanted)
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_text(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return max(1, int(min(len(cores), _cpu_limit())))  # Past the limit, all threads would be stopped together.


def _cpu_limit() -> float:
    """The tightest quota of its control group and of those above it, in version 2 or 1."""
    limit = math.inf
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files, group = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",), Path(name[1:])
        for folder in (group, *group.parents):
            with contextlib.suppress(ValueError):  # There is no such file, or it says "max".
                said = " ".join(_text(_CGROUP / controllers / folder / file) for file in files)
                quota, period = map(int, said.split())
                limit = min(limit, quota / period) if quota > 0 else limit
    return limit


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
