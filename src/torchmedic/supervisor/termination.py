"""Ends a job, and leaves none of its processes behind."""

from __future__ import annotations

import contextlib
import subprocess
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

GRACE_SECONDS = 5.0


def process_tree(pid: int) -> list[psutil.Process]:
    """Returns the process and then all its descendants, or nothing if it has ended."""
    import psutil

    with contextlib.suppress(psutil.Error):
        first = psutil.Process(pid)
        return [first, *first.children(recursive=True)]
    return []


def end_job(job: subprocess.Popen[bytes]) -> None:
    """Terminates the job and its descendants, and kills those that outlast the grace period."""
    import psutil

    # Listed first: once a launcher has gone, its ranks are nobody's children.
    descendants = process_tree(job.pid)[1:]

    def alive(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return False

    job.terminate()
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline and (job.poll() is None or any(map(alive, descendants))):
        time.sleep(0.05)
    job.kill()
    for process in filter(alive, descendants):
        with contextlib.suppress(psutil.Error):
            process.kill()
    job.wait()


def kill_job(pid: int) -> None:
    """Kills all processes at once, so that none sees another die or saves a checkpoint."""
    import psutil

    processes = [each for each in process_tree(pid) if not _cleans_up(each)]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                act(process)


def _cleans_up(process: psutil.Process) -> bool:
    """Whether the process frees the job's shared memory after it, and then exits by itself."""
    import psutil

    with contextlib.suppress(psutil.Error):
        command = " ".join(process.cmdline())
        return "multiprocessing.resource_tracker" in command or "torch_shm_manager" in command
    return False
