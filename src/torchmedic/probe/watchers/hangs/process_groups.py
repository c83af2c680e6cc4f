"""This process's place in torch.distributed. It reads torch's private tables of groups."""

from __future__ import annotations

import contextlib
import time
from datetime import timedelta
from typing import Any

import torch

# The counters alone take microseconds; the entries take tens of milliseconds.
_COUNTERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")


class ProcessGroups:
    """Its attributes are the fields of the same names in a `Heartbeat`."""

    def __init__(self) -> None:
        self.rank: int | None = None
        self.size = self.joined_ns = 0
        self.store: tuple[str, int] | None = None
        self.timeout: float | None = None

    def note_timeout(self, timeout: timedelta | None) -> None:
        if timeout:
            seconds = timeout.total_seconds()
            self.timeout = min(seconds, self.timeout or seconds)

    def join(self, group: Any) -> None:
        self.rank, self.size, self.joined_ns = group.rank(), group.size(), time.time_ns()
        store = _world().pg_map.get(group, (None, None))[1]
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        self.store = (store.host, store.port) if hasattr(store, "port") else None


def group_names() -> list[tuple[Any, str]]:
    return list(_world().pg_names.items())


def ranks_by_group() -> dict[str, list[int]]:
    """The global ranks of each group. gloo's dumps do not hold them."""
    return {name: list(_world().pg_group_ranks.get(group, ())) for group, name in group_names()}


def collective_counters() -> list[object]:
    """These change whenever a collective starts or ends, or a tensor is sent."""
    c10d = torch._C._distributed_c10d
    seen = [getattr(c10d, name)(False, False) for name in _COUNTERS if hasattr(c10d, name)]
    for group, _ in group_names():
        with contextlib.suppress(AttributeError, RuntimeError):  # not every backend counts
            seen.append(group._get_sequence_number_for_group())
    return seen


def _world() -> Any:
    return torch.distributed.distributed_c10d._world
