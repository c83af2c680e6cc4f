"""The extra care that NCCL's Flight Recorder needs, which gloo's does not. Private API."""

from __future__ import annotations

import contextlib
import json
import os
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from ...schema.positions import CONNECTING
from .process_groups import group_names

Json = dict[str, Any]
MAX_WAIT_SECONDS, POLL_SECONDS = 0.3, 0.01  # torch's watchdog retires finished calls every 0.1 s
_DISTRIBUTED = os.path.join(os.path.dirname(torch.__file__), "distributed", "")


@contextlib.contextmanager
def ready_for_dump(may_wait: bool) -> Iterator[None]:
    """A dump queries the CUDA events of the calls that the watchdog has not retired.

    It does so without a lock, while the watchdog may be freeing them, and on the calling thread's
    device, which for a new thread is GPU 0 and may have no context yet.
    """
    if not torch.cuda.is_initialized():
        yield
        return
    until = time.monotonic() + MAX_WAIT_SECONDS * may_wait
    while time.monotonic() < until and _has_unretired_calls():
        time.sleep(POLL_SECONDS)
    devices = (torch.cuda.current_device(), *range(torch.cuda.device_count()))
    native: Any = torch._C
    with torch.cuda.device(next(filter(native._cuda_hasPrimaryContext, devices), -1)):
        yield


def _has_unretired_calls() -> bool:
    counters = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    groups = json.loads(counters(False, False)).get("pg_status", {}) if counters else {}
    return any(
        group["last_enqueued_collective"] != group["last_completed_collective"]
        for group in groups.values()
    )


def unrecorded_first_calls(entries: list[Json], innermost: FrameType) -> list[Json]:
    """NCCL counts a group's first collective, waits for all members, and only then records it."""
    if not innermost.f_code.co_filename.startswith(_DISTRIBUTED):
        return []
    recorded = {e["process_group"][0] for e in entries if e["profiling_name"].startswith("nccl")}
    frames = [
        {"filename": frame.f_code.co_filename, "line": line or 0, "name": frame.f_code.co_name}
        for frame, line in traceback.walk_stack(innermost)
    ]
    return [
        {
            "process_group": (name, ""),
            "profiling_name": f"nccl:{CONNECTING}",
            "collective_seq_id": 1,
            "is_p2p": False,
            "state": "scheduled",
            "retired": False,
            "time_created_ns": time.time_ns(),
            "frames": frames,
        }
        for group, name in group_names()
        if name not in recorded and _nccl_calls(group) == 1
    ]


def _nccl_calls(group: Any) -> int:
    with contextlib.suppress(AttributeError, RuntimeError):  # it may be shutting down
        if group._get_backend_name() == "nccl":
            return int(group._get_sequence_number_for_group())
    return 0
