"""Protects what Landlock cannot: other programs' shared memory, FIFOs and queues, what was
downloaded into a cache before, and the modes and times of files.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from collections.abc import Sequence
from pathlib import Path

from torchmedic.experiments.sandbox.guard.calls import AT_CWD, Denied, Syscall, Target, is_within

_FOLDERS = ("/dev/shm", "/dev/mqueue", "/dev/hugepages")
# Where each call has its paths. In the first kind, a folder's descriptor stands before each.
_AT_PATHS = {
    **dict.fromkeys(("openat", "unlinkat", "fchmodat", "fchownat", "utimensat"), (1,)),
    **dict.fromkeys(("renameat", "renameat2"), (1, 3)),
}
_PATHS = {
    **_AT_PATHS,
    **dict.fromkeys(("open", "creat", "truncate", "unlink", "chmod", "chown"), (0,)),
    "rename": (0, 1),
}
_METADATA = ("chmod", "fchmodat", "chown", "fchownat", "utimensat")
_SYSTEM_V = ("shmget", "semget", "msgget")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
CALLS = (*_PATHS, *_SYSTEM_V, "mq_open", "mq_unlink")


def existing() -> list[str]:
    """Lists other programs' shared objects. Landlock leaves their folders open to the job."""
    return [str(path) for folder in _FOLDERS for path in Path(folder).glob("*")]


class SharedObjects:
    def __init__(
        self, others: Sequence[str], writable: Sequence[str], downloads: Sequence[str]
    ) -> None:
        self._others, self._writable, self._downloads = set(others), writable, downloads
        self._launched = time.time()
        self._keys = {name: _keys(name.removesuffix("get")) for name in _SYSTEM_V}

    def check(self, call: Syscall) -> None:
        if call.name in _SYSTEM_V:
            if (key := call.integer(0)) in self._keys[call.name]:
                raise _denied(f"the System V object with key {key}")
        elif call.name.startswith("mq_"):
            raise _denied(f"the message queue /{call.string(call.arguments[0])}")
        else:
            with contextlib.suppress(OSError):  # the call then fails too, or Landlock decides
                for position in _PATHS[call.name]:
                    self._check_path(call, position)

    def _check_path(self, call: Syscall, position: int) -> None:
        folder = call.integer(position - 1) if call.name in _AT_PATHS else AT_CWD
        path = call.absolute(call.string(call.arguments[position]), folder)
        if is_within(path, ("/proc", "/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr")):
            return
        opens = call.name.startswith("open")
        is_fifo = opens and os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode)
        if opens and not is_fifo and not call.integer(position + 1) & _WRITING:
            return
        # Removing a link leaves what it leads to alone.
        follows = not call.name.startswith(("unlink", "rename"))
        parent, name = os.path.split(path)
        path = os.path.realpath(path) if follows else os.path.join(os.path.realpath(parent), name)
        if is_within(path, self._downloads) and call.name not in _METADATA:
            status = os.lstat(path)  # an empty file is a lock
            is_old = status.st_size and status.st_ctime < self._launched
            if is_old and not stat.S_ISDIR(status.st_mode):
                raise _denied(f"the cached file {path}")
        if is_within(path, self._writable):
            return
        is_others = "/".join(path.split("/")[:4]) in self._others
        if is_others or (is_fifo and not is_within(path, _FOLDERS)):
            raise _denied(path)
        if call.name in (*_METADATA, "truncate") and not is_within(path, _FOLDERS):
            raise Denied(errno.EACCES)  # Landlock allows these; truncate before Linux 6.2


def _denied(name: str) -> Denied:
    return Denied(errno.EACCES, Target(name, is_server=False))


def _keys(kind: str) -> set[int]:
    table = Path("/proc/sysvipc", kind)
    rows = table.read_text().splitlines()[1:] if table.exists() else []
    return {int(row.split()[0]) for row in rows} - {0}  # 0 is a private object's
