"""Runs the dataset's code again where it cannot hurt: in a forked child that can only read."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, NoReturn

import torch

from ..core.quiet_warnings import no_warnings
from ..core.session import current_session
from ..schema.base import Frame
from ..schema.record import to_json
from . import confinement, seccomp
from .stack import dumped_frames

MAX_GROWTH = 2 << 30  # bytes; a sample that got a worker killed must not get the machine killed
POLL_SECONDS = 0.02
DUMP_SECONDS = 0.3
STUCK_FACTOR = 50  # a sample that is less slow than this only shows a slow dataset
_ANSWER = "\x1e"  # sets our lines apart from faulthandler's
_CONFINED, _ALL_COPIED, _END = b"\x02", b"\x03", b"\x04"

# "blocked" says nothing about the work: the child could not be confined, or that stopped it.
ChildEnding = Literal["finishes", "dies", "hangs", "grows", "blocked"]


class ChildOutcome(NamedTuple):
    answers: list[Any]
    ending: ChildEnding
    frames: tuple[Frame, ...] = ()  # where it stood, unless it finished


def is_available() -> bool:
    return seccomp.is_supported() and "reload" not in current_session().settings.disabled


def is_stuck(seconds: float, usual_seconds: float) -> bool:
    """Whether a sample that has been loading for so long is at fault, and not just slow."""
    return seconds > STUCK_FACTOR * usual_seconds


def in_child(work: Callable[[], Iterator[Any]], seconds: float) -> ChildOutcome:
    """Collects what `work` yields, up to where it ends or is stopped."""
    reader, writer = os.pipe()
    with no_warnings(), no_child_signals(), no_collection():  # Python warns of a fork with threads
        try:
            pid = os.fork()
        except (OSError, RuntimeError):  # no memory, or the interpreter is shutting down
            os.close(reader)
            os.close(writer)
            return ChildOutcome([], "blocked")
        if pid == 0:
            _run_confined(work, writer)
        os.close(writer)
        try:
            text, ending = _collect(pid, reader, seconds)
        finally:
            os.close(reader)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            status = _reap(pid)
    lines = text.decode(errors="replace").split("\n")[:-1]
    answers = [json.loads(line[1:]) for line in lines if line.startswith(_ANSWER)]
    if ending == "finishes" and not text.endswith(_END):
        own_fault = status != -signal.SIGSEGV or text.startswith(_CONFINED + _ALL_COPIED)
        ending = "dies" if own_fault and status not in (None, -signal.SIGSYS) else "blocked"
    if ending == "blocked" or not text.startswith(_CONFINED):
        return ChildOutcome(answers, "blocked")
    return ChildOutcome(answers, ending, dumped_frames("\n".join(lines)))


def _reap(pid: int) -> int | None:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:
        return None


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """A collection runs the job's finalizers, and frees memory that a failed device may own."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def no_child_signals() -> Iterator[None]:
    """torch's handler would raise again for a dead worker, and the job's might reap our child."""
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    swapped = callable(handler) and threading.current_thread() is threading.main_thread()
    if swapped:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        if swapped:
            signal.signal(signal.SIGCHLD, handler)


def _collect(pid: int, reader: int, seconds: float) -> tuple[bytes, ChildEnding]:
    text = bytearray()
    ending: ChildEnding = "finishes"
    deadline = time.monotonic() + seconds
    max_bytes = _resident_bytes(os.getpid()) + MAX_GROWTH
    waiting = select.poll()
    waiting.register(reader, select.POLLIN)
    while True:
        if waiting.poll(POLL_SECONDS * 1000):
            if not (data := os.read(reader, 1 << 16)):
                return bytes(text), ending
            text += data
        late = time.monotonic() > deadline
        if ending != "finishes" and late:
            return bytes(text), ending
        if ending == "finishes" and (late or _resident_bytes(pid) > max_bytes):
            ending, deadline = "hangs" if late else "grows", time.monotonic() + DUMP_SECONDS
            os.kill(pid, signal.SIGUSR2)  # it writes its stack and dies


def _resident_bytes(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/statm") as figures:
            return int(figures.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except (OSError, IndexError):
        return 0


def _run_confined(work: Callable[[], Iterator[Any]], writer: int) -> NoReturn:
    try:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if number == signal.SIGUSR2 or callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        sys.settrace(None)
        torch.set_num_threads(1)  # the parent's thread pool did not come along
        faulthandler.enable(writer, all_threads=False)
        faulthandler.register(signal.SIGUSR2, writer, all_threads=False, chain=True)
        os.write(writer, _CONFINED + (_ALL_COPIED if confinement.confine(writer) else b"") + b"\n")
        gc.freeze()  # the job's garbage is the job's to finalize
        gc.enable()
        for answer in work():
            os.write(writer, f"{_ANSWER}{to_json(answer)}\n".encode())
    finally:
        with contextlib.suppress(OSError):
            os.write(writer, _END)
        os._exit(0)
