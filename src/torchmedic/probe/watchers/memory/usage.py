"""How much memory the process uses, and how much more it may have. Nothing waits for a GPU."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from collections.abc import Iterator

import torch

from ...schema.memory import HOST, MemoryLimit

UNLIMITED = 1 << 60  # cgroup v1 writes a huge number for no limit
# The controller's folder, and its files for the limit and the usage.
_V1 = ("/memory", "memory.limit_in_bytes", "memory.usage_in_bytes")
_V2 = ("", "memory.max", "memory.current")


def in_use() -> dict[str, int]:
    used = {HOST: resident(os.getpid()) or _peak_resident()}
    if torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):  # a plugged-in allocator, such as RMM, has no count
            for index in range(torch.cuda.device_count()):
                if allocated := torch.cuda.memory_allocated(index):
                    used[f"cuda:{index}"] = allocated
    return used


def resident(pid: int) -> int:
    """Without mapped files: the kernel takes those back before it kills."""
    pages = _text(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0


def nearest_limit(device: str, used: int) -> MemoryLimit | None:
    if device != HOST:
        total = torch.cuda.get_device_properties(device).total_memory
        return MemoryLimit(free=total - used, limit=total, kind="device")
    limits = (*_ram_limits(), *cgroup_limits(), *_address_space_limits())
    return min(limits, key=lambda each: (each.free, each.limit, each.kind), default=None)


def _peak_resident() -> int:
    if sys.platform != "darwin":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _ram_limits() -> Iterator[MemoryLimit]:
    kib = _table("/proc/meminfo")
    if "MemAvailable:" in kib:
        yield MemoryLimit(free=kib["MemAvailable:"] << 10, limit=kib["MemTotal:"] << 10, kind="ram")


def cgroup_limits(
    membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup"
) -> Iterator[MemoryLimit]:
    """Slurm and Kubernetes set the limit on a group above the process's own."""
    for row in _text(membership).splitlines():
        _, controllers, path = row.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file = _V1 if controllers else _V2
        parts = path.rstrip("/").split("/")
        for depth in range(len(parts), 0, -1):
            folder = root + mount + "/".join(parts[:depth])
            limit = _text(f"{folder}/{limit_file}").strip()
            if limit.isdecimal() and int(limit) < UNLIMITED:
                stat, prefix = _table(f"{folder}/memory.stat"), "total_" * bool(controllers)
                cached = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                used = int(_text(f"{folder}/{usage_file}") or 0) - cached
                yield MemoryLimit(free=max(int(limit) - used, 0), limit=int(limit), kind="cgroup")


def _address_space_limits() -> Iterator[MemoryLimit]:
    if sys.platform == "linux":
        import resource

        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit > 0 and (pages := _text("/proc/self/statm").split()):
            free = max(limit - int(pages[0]) * mmap.PAGESIZE, 0)
            yield MemoryLimit(free=free, limit=limit, kind="address-space")


def _table(path: str) -> dict[str, int]:
    rows = (row.split() for row in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(1 << 14).decode(errors="replace")
    except OSError:
        return ""
