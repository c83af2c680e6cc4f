"""Keeps a launch script's `pkill -f train.py` from ending the real job, or anything else."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path

import psutil

from torchmedic.experiments.sandbox.guard.calls import Denied, Syscall
from torchmedic.probe.redirect import PLAN

CALLS = ("kill", "pidfd_send_signal")


def check(call: Syscall, job: int, scratch: str) -> None:
    """Drops a signal to a process outside the job. To the sender it seems to succeed."""
    target = call.integer(0)
    if call.integer(1) == 0:  # only asks whether it is there
        return
    if call.name == "pidfd_send_signal":
        found = re.search(r"Pid:\s+(\d+)", Path(f"/proc/{call.pid}/fdinfo/{target}").read_text())
        if not found:  # it has ended
            return
        target = int(found[1])
    if target == -1 or not _is_own(abs(target) or os.getpgid(call.pid), job, scratch):
        raise Denied(0)


def end_leftovers(scratch: str) -> None:
    """Kills the job's background processes, which would keep its ports and its GPU."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if _has_plan(process, scratch):
                process.kill()


def _has_plan(process: psutil.Process, scratch: str) -> bool:
    """Whether the process has this sandbox's variable, which even a detached daemon keeps."""
    plan = process.environ().get(PLAN, "")
    return json.dumps(f"{scratch}/job") in plan


def _is_own(pid: int, job: int, scratch: str) -> bool:
    try:
        process = psutil.Process(pid)
        if any(each.pid == job for each in (process, *process.parents())):
            return True
        return _has_plan(process, scratch)
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False
