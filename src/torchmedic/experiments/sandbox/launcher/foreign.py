"""Finds what the job may write to but overlayfs cannot copy: entries of another user or group.

Without root only one user and one group exist in the namespace, and a write below a folder of
any other fails with EOVERFLOW. So those are put into the upper layer beforehand.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
from collections.abc import Iterator, Sequence

# Of each folder that the job is likely to write to; a data set must not delay the launch.
_ENTRIES_SEARCHED = 2000
_ENTRIES_PER_FOLDER = 200


def likely_folders(command: Sequence[str]) -> list[str]:
    """Returns the working folder and those that the command names, and wakes their automounts."""
    folders = [os.getcwd()]
    for word in command[1:]:
        if "/" in word:
            path = os.path.realpath(word.rpartition("=")[2])
            while not os.path.isdir(path):
                path = os.path.dirname(path)
            folders.append(path)
    return list(dict.fromkeys(folders))


def entries(likely: Sequence[str]) -> list[str]:
    """Lists such entries, smallest first. Call it outside the namespace, which hides owners."""
    own = (os.geteuid(), os.getegid())
    if own[0] == 0:
        return []
    usual = (os.path.expanduser("~"), "/var/tmp", os.environ.get("TMPDIR") or "/tmp")
    sizes = dict.fromkeys(map(os.path.realpath, (*usual, *likely)), 0)
    for folder in likely:
        for entry in itertools.islice(_breadth_first(folder), _ENTRIES_SEARCHED):
            with contextlib.suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                if (status.st_uid, status.st_gid) != own and os.access(entry, os.W_OK):
                    sizes[entry.path] = 0 if stat.S_ISDIR(status.st_mode) else status.st_size
    return sorted(sizes, key=sizes.__getitem__)


def _breadth_first(top: str) -> Iterator[os.DirEntry[str]]:
    folders = [top]
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            for entry in itertools.islice(listing, _ENTRIES_PER_FOLDER):
                yield entry
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    folders.append(entry.path)
