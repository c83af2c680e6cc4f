"""Finds a job that is blocked on another program's FIFO, which an overlay disconnects."""

from __future__ import annotations

import contextlib
from pathlib import Path

from torchmedic.experiments.sandbox.guard.calls import Syscall, numbers
from torchmedic.supervisor.termination import process_tree

_WAITING = ("wait_for_partner", "fifo_open")  # where the kernel holds such a process


def awaited(job: int) -> str:
    """Returns the path of the FIFO that the job is blocked on, or ""."""
    for process in process_tree(job):
        with contextlib.suppress(OSError, ValueError):
            if Path(f"/proc/{process.pid}/wchan").read_text() in _WAITING:
                number, *rest = Path(f"/proc/{process.pid}/syscall").read_text().split()
                call = Syscall("openat", process.pid, tuple(int(word, 16) for word in rest))
                if int(number) == numbers()["openat"]:
                    path = call.absolute(call.string(call.arguments[1]), call.integer(0))
                    if _is_a_copy(path, process.pid):
                        return path
    return ""


def _is_a_copy(path: str, pid: int) -> bool:
    """Whether the job sees an overlay's copy of the FIFO, and not its own or a shared one."""
    return Path(path).is_fifo() and not Path(path).samefile(f"/proc/{pid}/root{path}")
