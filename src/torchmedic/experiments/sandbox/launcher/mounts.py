"""Reads and changes the mounts of this process's own namespace."""

from __future__ import annotations

import os
import re
import struct

from .kernel import call

_BIND, _RECURSIVE, _UNBINDABLE, _PRIVATE = 1 << 12, 1 << 14, 1 << 17, 1 << 18
_AT_CWD, _AT_RECURSIVE, _READ_ONLY = -100, 0x8000, 1
_DETACH = 2


def points() -> dict[str, bool]:
    """Returns whether each mount point is writable. Of stacked mounts the last one counts."""
    with open("/proc/self/mountinfo", "rb") as table:
        rows = [line.split(b" ") for line in table]
    return {_unescaped(row[4]): row[5].startswith(b"rw") for row in rows}


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))


def make_private() -> None:
    """Stops later mounts from propagating in, where they would be unprotected."""
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)


def bind(source: str, target: str) -> None:
    call("mount", source, target, None, _BIND | _RECURSIVE, None)


def bind_read_only(source: str, target: str) -> None:
    bind(source, target)
    attributes = struct.pack("=4Q", _READ_ONLY, 0, 0, 0)
    call("mount_setattr", _AT_CWD, target, _AT_RECURSIVE, attributes, len(attributes))


def keep_out_of_binds(point: str) -> None:
    call("mount", None, point, None, _UNBINDABLE, None)


def memory(target: str, options: str = "mode=700") -> None:
    call("mount", "tmpfs", target, "tmpfs", 0, options)


def overlay(lower: str, upper: str, work: str, target: str) -> None:
    # Descriptors stand for the paths, whose commas and colons would be read as separators.
    descriptors: list[int] = []
    try:
        for folder in (lower, upper, work):
            descriptors.append(os.open(folder, os.O_PATH))
        paths = [f"/proc/self/fd/{descriptor}" for descriptor in descriptors]
        # Without "volatile", the job's exit would wait until its discarded writes were on disk.
        options = "lowerdir={},upperdir={},workdir={},userxattr,volatile".format(*paths)
        call("mount", "overlay", target, "overlay", 0, options)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def detach(point: str) -> None:
    call("umount2", point, _DETACH)


def switch_root(root: str) -> None:
    os.chdir(root)
    try:
        call("pivot_root", ".", ".")
    except OSError:  # diskless nodes run from a RAM disk, which cannot be pivoted away
        os.chroot(".")
    else:
        detach(".")
