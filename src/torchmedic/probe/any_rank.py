"""`torchmedic.any_rank`. It is called by the job's own code, with or without the probe."""

from __future__ import annotations

import os
import sys
from typing import Any


def any_rank(flag: object, group: Any = None) -> bool:
    """True on every rank if `flag` is true on at least one. Every rank must call it.

        if torchmedic.any_rank(val_loss > best):
            break

    Without a process group it returns `bool(flag)`.
    """
    if "torch" not in sys.modules:
        return bool(flag)
    import torch
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) < 2:
        return bool(flag)
    # "cpu:gloo,cuda:nccl": the CPU if the group serves it, else this rank's accelerator.
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    device = torch.device("cpu")
    if "cpu" not in devices:
        bound = getattr(group or dist.group.WORLD, "bound_device_id", None)
        device = bound or torch.device(devices[0], _own_index(getattr(torch, devices[0])))
    votes = torch.tensor([int(bool(flag))], dtype=torch.int32, device=device)
    dist.all_reduce(votes, op=dist.ReduceOp.MAX, group=group)
    return bool(votes.item())


def _own_index(accelerator: Any) -> int:
    """In a job that never calls `set_device`, device 0 is the current one on every rank."""
    if current := accelerator.current_device():
        return int(current)
    count = accelerator.device_count()
    likely = (int(os.environ.get("LOCAL_RANK") or 0) % count, *range(count))
    return next((index for index in likely if accelerator.memory_allocated(index)), 0)
