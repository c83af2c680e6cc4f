"""Enters a user, a mount and an IPC namespace in which this process keeps its identity."""

from __future__ import annotations

import os

from . import mounts
from .kernel import call

_NEW_USER, _NEW_MOUNT, _NEW_IPC = 0x10000000, 0x20000, 0x8000000


def enter() -> None:
    uid, gid = os.geteuid(), os.getegid()
    if uid == 0:
        _unshare_with_all_ids()
    else:
        call("unshare", _NEW_USER | _NEW_MOUNT | _NEW_IPC)
    for name, own in (("uid_map", uid), ("gid_map", gid)):
        if not _read(f"/proc/self/{name}"):
            if name == "gid_map":
                _write("/proc/self/setgroups", "deny")
            _write(f"/proc/self/{name}", f"{own} {own} 1")
    mounts.make_private()


def _unshare_with_all_ids() -> None:
    """Root must still reach other users' files, and only a process outside can grant that."""
    job = os.getpid()
    wait, release = os.pipe()
    outsider = os.fork()
    if outsider == 0:
        try:
            os.close(release)
            os.read(wait, 1)
            for name in ("uid_map", "gid_map"):
                ranges = map(str.split, _read(f"/proc/self/{name}").splitlines())
                lines = [f"{first} {first} {count}\n" for first, _, count in ranges]
                _write(f"/proc/{job}/{name}", "".join(lines))
        finally:
            os._exit(0)
    try:
        call("unshare", _NEW_USER | _NEW_MOUNT | _NEW_IPC)
    finally:
        os.close(release)
        os.waitpid(outsider, 0)


def _read(path: str) -> str:
    with open(path) as file:
        return file.read()


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
