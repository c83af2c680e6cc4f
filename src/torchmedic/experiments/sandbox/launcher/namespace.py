"""Enters a user, a mount and an IPC namespace in which this process keeps its identity."""

from __future__ import annotations

import os
from pathlib import Path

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
        if not Path(f"/proc/self/{name}").read_text():
            if name == "gid_map":
                Path("/proc/self/setgroups").write_text("deny")
            Path(f"/proc/self/{name}").write_text(f"{own} {own} 1")
    mounts.make_private()


def _unshare_with_all_ids() -> None:
    """Unshares with every id mapped, so that root still reaches other users' files."""
    job = os.getpid()  # only a process outside the namespace may write such a map
    wait, release = os.pipe()
    helper = os.fork()
    if helper == 0:
        try:
            os.close(release)
            os.read(wait, 1)
            for name in ("uid_map", "gid_map"):
                ranges = map(str.split, Path(f"/proc/self/{name}").read_text().splitlines())
                lines = [f"{first} {first} {count}\n" for first, _, count in ranges]
                Path(f"/proc/{job}/{name}").write_text("".join(lines))
        finally:
            os._exit(0)
    try:
        call("unshare", _NEW_USER | _NEW_MOUNT | _NEW_IPC)
    finally:
        os.close(release)
        os.waitpid(helper, 0)
