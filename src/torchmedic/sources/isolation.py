"""Runs a reader in a child process, under limits of time and memory.

A few hundred bytes of pickle or marshal data can take for ever to load, or crash the interpreter.
One child serves file after file, until it dies or the `closing` block ends.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchmedic.model.evidence import Evidence
from torchmedic.sources.unreadable import NotALog

if TYPE_CHECKING:  # `closing` surrounds every input, and few need a child
    import subprocess

# Real files take under 0.1 s for each MB, and about ten times their size in memory.
BASE_SECONDS, SECONDS_PER_MB = 1.0, 0.5
BASE_BYTES, BYTES_PER_BYTE = 1 << 30, 25
IDLE_SECONDS = 86_400  # between two files

_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_lock = threading.Lock()
_children: dict[int, subprocess.Popen[bytes]] = {}  # by parent, so that a fork starts its own


def call(
    reader: Callable[..., Evidence], data: bytes | bytearray, *arguments: Any, what: str
) -> Evidence:
    """Returns `reader(data, *arguments)`. `what` starts the error if it exceeds a limit."""
    import pickle

    seconds = BASE_SECONDS + SECONDS_PER_MB * len(data) / 1e6
    memory = BASE_BYTES + BYTES_PER_BYTE * len(data)
    with _lock:
        child = _children.get(os.getpid()) or _start()
        assert child.stdin and child.stdout
        try:
            pickle.dump((reader, (data, *arguments), seconds, memory), child.stdin, protocol=5)
            child.stdin.flush()
            answer: Evidence | Exception = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            _stop()
            raise NotALog(
                f"{what}: loading it crashed, or took over {seconds:,.0f} s "
                f"or {memory / 2**30:,.0f} GiB of memory"
            ) from None
        except BaseException:  # after Ctrl-C, its answer must not be taken for the next file's
            _stop()
            raise
    if isinstance(answer, Exception):
        raise answer
    return answer


@contextlib.contextmanager
def closing() -> Iterator[None]:
    try:
        yield
    finally:
        with _lock:
            _stop()


def _start() -> subprocess.Popen[bytes]:
    import subprocess

    paths = [*map(str, sys.path), str(Path(__file__).parents[2])]
    child = _children[os.getpid()] = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _MAIN, *paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    return child


def _stop() -> None:
    if child := _children.pop(os.getpid(), None):
        with contextlib.suppress(OSError), child:
            child.kill()


def serve() -> None:
    """Runs the child's loop, which ends with an EOFError when the parent exits."""
    import pickle

    gc.disable()  # it would walk the growing data again and again, and find no garbage
    while True:
        reader, arguments, seconds, memory = pickle.load(sys.stdin.buffer)
        _limit_memory(memory)
        _limit_time(seconds)
        try:
            answer = reader(*arguments)
        except MemoryError:
            raise
        except Exception as error:
            answer = error
        message = pickle.dumps(answer)
        _limit_time(IDLE_SECONDS)
        sys.stdout.buffer.write(message)
        sys.stdout.buffer.flush()
        del answer, arguments
        gc.collect(0)


def _limit_time(seconds: float) -> None:
    # Both end the process without needing the GIL. CPU time is the same on a busy machine.
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(5 * seconds, exit=True)  # by the clock
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _limit_memory(size: int) -> None:
    """Limits the address space on Linux. No other system enforces such a limit."""
    if sys.platform == "linux":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (size if hard < 0 else min(size, hard), hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
