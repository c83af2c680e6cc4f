"""Which GPU the probe touches, on a stand-in for `torch.cuda`."""

import contextlib
import json
from types import SimpleNamespace

import pytest
import torch

from torchmedic.probe.any_rank import _own_index
from torchmedic.probe.watchers.hangs import nccl


@pytest.mark.parametrize(
    ("current", "local_rank", "in_use", "chosen"),
    [
        (2, "1", {1, 2}, 2),  # it called `set_device`
        (0, "3", {3}, 3),  # it only said `.to(f"cuda:{rank}")`
        (0, "3", {0, 3}, 3),  # and loaded a checkpoint on GPU 0
        (0, "", {2}, 2),  # under `mp.spawn`
        (0, "5", {0}, 0),
    ],
)
def test_any_rank_votes_on_the_ranks_own_device(current, local_rank, in_use, chosen, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    cuda = SimpleNamespace(
        current_device=lambda: current, device_count=lambda: 4, memory_allocated=in_use.__contains__
    )
    assert _own_index(cuda) == chosen


@pytest.mark.parametrize(("may_wait", "polls"), [(True, 3), (False, 0)])
def test_a_dump_waits_for_the_watchdog_on_a_device_with_a_context(may_wait, polls, monkeypatch):
    asked, entered = [], []

    def counters(*_):
        asked.append(None)
        status = {"last_enqueued_collective": "3", "last_completed_collective": str(len(asked))}
        return json.dumps({"pg_status": {"0": status}})

    cuda = SimpleNamespace(is_initialized=lambda: True, current_device=int, device_count=lambda: 4)
    cuda.device = lambda index: contextlib.nullcontext(entered.append(index))
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(nccl, "MAX_WAIT_SECONDS", 60)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", (2).__eq__, raising=False)
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", counters, False)
    with nccl.ready_for_dump(may_wait):
        assert (len(asked), entered) == (polls, [2])
