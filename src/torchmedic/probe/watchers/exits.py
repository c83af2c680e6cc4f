"""Records how this process ends, since a shell, a pipe or a parent may hide its exit status.

A file says that it is running. One that is left behind shows that the process was killed.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from typing import Any

import torch

from .. import ENDED, REPLAY, RUNNING, TRIAL
from ..core import crash_stacks
from ..core.own_code import frame_at, site_of
from ..core.probe_frames import is_ours
from ..core.session import Hook, current_session
from ..core.sheet import call_after
from ..core.watcher import Watcher

_ENDING_SIGNALS = {getattr(signal, f"SIG{name}", 0) for name in ("TERM", "KILL", "INT", "HUP")}

Args = tuple[Any, ...]
_born = time.time()
_first_pid = os.getpid()
_announced = 0  # the pid that has done so


def install(watcher: Watcher) -> None:
    # Ray ends its idle workers from native code.
    if os.environ.get(REPLAY) or os.environ.get(TRIAL) or os.environ.get("RAY_RAYLET_PID"):
        return

    def forked() -> None:
        global _born
        _born = time.time()
        call_after(1, watcher.guard(_announce))  # most forks are loader workers

    _announce()
    watcher.at_end(_ending)
    watcher.at_end(_have_status_saved)
    watcher.wrap(torch.optim.Optimizer, "__init__", after=_announce)
    watcher.wrap(sys, "exit", before=_exit_asked)
    hooks: dict[str, Hook] = {"_exit": _exiting_at_once, "execv": _ending, "execve": _ending}
    hooks |= {"kill": _signalling, "killpg": _signalling}
    for name in (name for name in hooks if hasattr(os, name)):
        watcher.wrap(os, name, before=hooks[name])
        getattr(os, name).__module__ = "os"  # where pickle finds the wrapper
    if hasattr(os, "fork"):
        watcher.wrap(os, "waitpid", after=_waited)
        os.waitpid.__module__ = "os"
        os.register_at_fork(after_in_child=watcher.guard(forked))


def _announce(*_: object) -> None:
    global _announced
    if _announced != os.getpid():
        _announced = os.getpid()
        if _announced != _first_pid:
            crash_stacks.arm_in_fork()
        told = {
            "born": _born,
            "argv": [str(word)[:200] for word in getattr(sys, "argv", ())[:1]],
            "forked": _announced != _first_pid,
            "restarted": os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0",
        }
        current_session().writer.save(RUNNING, told)


def _ending(*_: object) -> None:
    if _announced == os.getpid():
        if current_session().progress.events or current_session().progress.passes:
            current_session().progress.save()
        _mark_ended(_announced)
        if not (
            current_session().progress.events
            or current_session().progress.passes
            or hasattr(sys, "last_value")
        ):
            current_session().writer.remove(ENDED)


def _have_status_saved() -> None:
    """Python never tells the status of `raise SystemExit(1)`. glibc passes it to `on_exit` hooks,
    with one more argument, and `fputc` takes just these two.
    """
    is_exiting = not threading.main_thread().is_alive()  # else only a watch ends
    if is_exiting and _status_matters() and sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        path = os.fsencode(current_session().writer.path("status"))
        if hasattr(libc, "on_exit") and (file := libc.fopen(path, b"we")):
            os.chmod(path, 0o600)
            libc.on_exit(libc.fputc, ctypes.c_void_p(file))


def _status_matters() -> bool:
    """Not before any training, and not once the job has asked this process to end."""
    has_trained = _announced == os.getpid() and bool(current_session().progress.events)
    return has_trained and os.path.exists(current_session().writer.path(RUNNING))


def _mark_ended(pid: int) -> None:
    with contextlib.suppress(OSError):  # a rename needs no room on the disk
        os.replace(
            current_session().writer.path(RUNNING, pid), current_session().writer.path(ENDED, pid)
        )


def _exit_asked(args: Args, _: object) -> None:
    code = args[0] if args else None
    if isinstance(sys.exc_info()[1], KeyboardInterrupt):
        _mark_ended(os.getpid())
    elif code and threading.current_thread() is threading.main_thread():
        _save_exit(code if type(code) is int else 1, "sys.exit")


def _exiting_at_once(args: Args, _: object) -> None:
    if args and type(args[0]) is int:
        _save_exit(args[0], "os._exit")
        _ending()


def _save_exit(status: int, call: str) -> None:
    if not _status_matters():
        return
    frame: Any = sys._getframe(1)
    while frame and is_ours(frame.f_code):
        frame = frame.f_back
    # multiprocessing passes on a status that was decided earlier.
    relayed = frame and str(frame.f_globals.get("__name__")).startswith("multiprocessing.")
    if relayed and (not status or current_session().writer.read("exit.json", _announced, size=1)):
        return
    if not status:
        from ..postmortem.handlers import in_training_loop

        if not (frame and in_training_loop(frame)):
            return
    told = {} if relayed else {"call": call, "at": frame_at(site_of(frame))}
    current_session().writer.save(
        "exit.json", {"status": status, "events": current_session().progress.events, **told}
    )


def _signalling(args: Args, _: object) -> None:
    """The job means to end this process."""
    pid, number = (*args, None, None)[:2]
    if number in _ENDING_SIGNALS and type(pid) is int and pid not in (0, os.getpid()):
        _mark_ended(abs(pid))


def _waited(_: Args, result: tuple[int, int]) -> None:
    pid, status = result
    if (
        pid > 0
        and os.WIFSIGNALED(status)
        and os.path.exists(current_session().writer.path(RUNNING, pid))
    ):
        current_session().writer.save(f"child-{pid}.json", os.WTERMSIG(status))
