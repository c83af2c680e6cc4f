"""Cuts a forked child off from all that it shares with the job and the world. Linux only."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import stat
import sys
from typing import Any

from . import seccomp

MAX_COPIED_BYTES = 64 << 20
_MEMORY_DEVICES = ("/dev/shm/", "/dev/zero")
_PLAIN_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_PROT_NONE, _MREMAP_TO_ADDRESS = 0, 3


def confine(channel: int) -> bool:
    """From here on the process can write only to `channel`, and dies of SIGSYS if it tries more.

    Returns False if it may also die of SIGSEGV, at shared memory that was too large to copy.
    """
    signal.signal(signal.SIGSYS, signal.SIG_DFL)
    sys.dont_write_bytecode = True
    unreadable = _detach_descriptors(channel)
    all_copied = _detach_shared_memory()
    sys.addaudithook(_refuse_special_files)
    seccomp.install(writable=(1, 2, channel), unreadable=unreadable)
    return all_copied


def _detach_descriptors(keep: int) -> list[int]:
    """Files are opened again, read-only and with their own offsets. Returns the others."""
    null, unreadable = os.open(os.devnull, os.O_RDWR), []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        link = f"/proc/self/fd/{descriptor}"
        if descriptor in (keep, null) or not os.path.lexists(link):  # the listing's own
            continue
        try:
            if descriptor in (1, 2) or not (os.path.isfile(link) or os.path.isdir(link)):
                raise OSError
            own = os.open(link, os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        except OSError:
            own = os.dup(null)
            unreadable += [descriptor] * (descriptor not in (1, 2))
        os.dup2(own, descriptor)
        os.close(own)
    return unreadable


def _detach_shared_memory() -> bool:
    """Small mappings become private copies, large ones read-only, and a device's unreachable."""
    with open("/proc/self/maps", errors="replace") as maps:
        rows = [line.split(maxsplit=5) for line in maps]
    shared = []
    for span, rights, _offset, _device, _inode, *name in rows:
        if rights[1] == "w" and rights[3] == "s":
            start, end = (int(address, 16) for address in span.split("-"))
            shared.append((end - start, start, "".join(name)))
    room, all_copied = MAX_COPIED_BYTES, True
    for size, start, file in sorted(shared):
        in_memory = file.startswith(_MEMORY_DEVICES)
        is_device = file.startswith(("/dev/", "anon_inode")) and not in_memory
        if is_device or size > room:
            _call_libc("mprotect", start, size, _PROT_NONE if is_device else mmap.PROT_READ)
            all_copied = False
        else:
            room -= size
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            copy = _call_libc("mmap", 0, size, access, flags, -1, 0)
            ctypes.memmove(copy, start, size)
            _call_libc("mremap", copy, size, size, _MREMAP_TO_ADDRESS, start)
    return all_copied


def _call_libc(name: str, *arguments: int) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    function.restype = ctypes.c_int if name == "mprotect" else ctypes.c_long
    result: int = function(*map(ctypes.c_long, arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), name)
    return result


def _refuse_special_files(event: str, arguments: tuple[Any, ...]) -> None:
    """Reading a named pipe or a terminal consumes it, and seccomp cannot see a path."""
    if event == "open" and not isinstance(path := arguments[0], int):
        try:
            mode = os.stat(path).st_mode
        except (OSError, ValueError):
            return
        if (stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)) and os.fsdecode(path) not in _PLAIN_DEVICES:
            os.kill(os.getpid(), signal.SIGSYS)
