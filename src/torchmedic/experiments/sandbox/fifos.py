"""Finds a job that waits at another program's FIFO, of which an overlay shows a dead copy."""

from __future__ import annotations

import contextlib
from pathlib import Path

from torchmedic.experiments.sandbox.guard.calls import Call, numbers
from torchmedic.supervisor.ending import process_tree

_WAITING = ("wait_for_partner", "fifo_open")  # where the kernel holds such a process


def awaited(job: int) -> str:
    """The path of such a FIFO, or ""."""
    for process in process_tree(job):
        with contextlib.suppress(OSError, ValueError):
            if Path(f"/proc/{process.pid}/wchan").read_text() in _WAITING:
                number, *rest = Path(f"/proc/{process.pid}/syscall").read_text().split()
                call = Call("openat", process.pid, tuple(int(word, 16) for word in rest))
                if int(number) == numbers()["openat"]:
                    path = call.absolute(call.string(call.arguments[1]), call.integer(0))
                    if _is_a_copy(path, process.pid):
                        return path
    return ""


def _is_a_copy(path: str, pid: int) -> bool:
    """One that the job has made is not there for us, and one in a shared folder is the same."""
    return Path(path).is_fifo() and not Path(path).samefile(f"/proc/{pid}/root{path}")
