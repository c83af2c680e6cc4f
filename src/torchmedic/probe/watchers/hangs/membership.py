"""This process's place in torch.distributed. It reads torch's private tables of groups."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import torch

# The counters alone take microseconds; the entries take tens of milliseconds.
_COUNTERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")


class Membership:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.rank: int | None = None
        self.size = 0
        self.joined_ns = 0
        self.store: tuple[str, int] | None = None
        self.timeout: float | None = None  # the shortest of any group

    def note_timeout(self, _args: object, keywords: dict[str, Any]) -> None:
        if seconds := keywords.get("timeout") and keywords["timeout"].total_seconds():
            self.timeout = min(seconds, self.timeout or seconds)

    def join(self, group: Any) -> None:
        self.rank, self.size, self.joined_ns = group.rank(), group.size(), time.time_ns()
        store = _world().pg_map.get(group, (None, None))[1]
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        self.store = (store.host, store.port) if hasattr(store, "port") else None

    def groups(self) -> dict[str, list[int]]:
        """The global ranks of each group. gloo's dumps do not hold them."""
        world = _world()
        names = list(world.pg_names.items())
        return {name: list(world.pg_group_ranks.get(group, ())) for group, name in names}

    def counters(self) -> list[object]:
        """These change whenever a collective starts or ends, or a tensor is sent."""
        c10d = torch._C._distributed_c10d
        seen = [getattr(c10d, name)(False, False) for name in _COUNTERS if hasattr(c10d, name)]
        for group in list(_world().pg_names):
            with contextlib.suppress(AttributeError, RuntimeError):  # not every backend counts
                seen.append(group._get_sequence_number_for_group())
        return seen


def _world() -> Any:
    return torch.distributed.distributed_c10d._world


membership = Membership()
