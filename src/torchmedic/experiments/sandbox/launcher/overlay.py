"""Builds a second view of all files, whose changes land in the scratch folder, and moves into it.

In a user namespace overlayfs refuses a folder that has a mount below it. Such a folder, "/" for
one, gets a stand-in, and each of its entries is treated in turn. Nothing is in the view unless it
was put there, so whatever goes wrong leaves a file read-only or missing, never unprotected.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from . import foreign, mounts, namespace

_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
_SHARED_MEMORY, _OTHER_SHARED = "/dev/shm", ("/dev/mqueue", "/dev/hugepages")
_COPIED_BYTES = 128 << 20  # files that no overlay can cover are copied, at every launch
_OVERLAYS = 500  # about a tenth of a second; a cluster's /home may hold thousands of folders


def confine(scratch: str, writable: Sequence[str], command: Sequence[str]) -> None:
    directory = os.getcwd()
    likely = foreign.likely_folders(command)
    foreign_entries = foreign.entries(likely)
    namespace.enter()
    view = _OverlayRoot(os.path.join(scratch, "layers"), [*likely, scratch], foreign_entries)
    view.show("/", writable_mount=True)
    view.cover_shown(directory)
    for folder in _KERNEL_FOLDERS:
        if os.path.isdir(folder):
            mounts.bind(folder, view.root + folder)
    view.cover_shared_memory()
    for path in _listening_sockets():  # no socket works through an overlay; the guard decides
        with contextlib.suppress(OSError):
            mounts.bind(path, view.root + path)
    os.makedirs(view.root + view.layers, exist_ok=True)
    mounts.memory(view.root + view.layers)  # a job that walks /tmp must not meet the layers
    for folder in writable:
        if not os.path.isdir(view.root + folder) and os.path.isdir(folder):
            os.makedirs(view.root + folder)
        mounts.bind(folder, view.root + folder)
    mounts.switch_root(view.root)
    os.chdir(directory)


class _OverlayRoot:
    def __init__(self, layers: str, likely: Sequence[str], foreign_entries: Sequence[str]) -> None:
        self.layers = layers
        self.root = os.path.join(layers, "root")
        self._points = mounts.points()
        self._above_mounts = {above for point in self._points for above in _ancestors(point)}
        self._likely = {*likely, *(above for path in likely for above in _ancestors(path))}
        self._foreign = foreign_entries
        self._uncovered: list[str] = []
        self._overlays = 0
        self._bytes_left = _COPIED_BYTES
        _prepare_layers(layers)
        os.mkdir(self.root)
        mounts.bind(self.root, self.root)
        mounts.keep_out_of_binds(self.root)

    def show(self, path: str, writable_mount: bool) -> None:
        target = self.root + path
        writable_mount = self._points.get(path, writable_mount)
        try:
            status = os.lstat(path)
        except OSError:  # gone by now, or another user's FUSE mount
            return
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(path), target)
        elif stat.S_ISFIFO(status.st_mode):  # a read-only mount would not close it
            os.mkfifo(target)
        elif not stat.S_ISDIR(status.st_mode):
            if not (writable_mount and self._copy(path, target)):
                open(target, "x").close()
                mounts.bind_read_only(path, target)
        else:
            _make_like(path, target)
            if path in _KERNEL_FOLDERS:
                return
            if path in self._above_mounts:
                self._show_entries(path, writable_mount)
            elif writable_mount:
                self._uncovered.append(path)
            else:
                mounts.bind_read_only(path, target)

    def _show_entries(self, folder: str, writable_mount: bool) -> None:
        try:
            paths = [os.path.join(folder, name) for name in os.listdir(folder)]
        except OSError:
            mounts.bind_read_only(folder, self.root + folder)
            return
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                self.show(path, writable_mount)

    def cover_shown(self, directory: str) -> None:
        """Mounts the limited overlays: first on the job's folders, last on crowded parents'."""
        siblings = Counter(map(os.path.dirname, self._uncovered))

        def priority(folder: str) -> tuple[bool, int]:
            return not folder.startswith(directory + "/"), siblings[os.path.dirname(folder)]

        for folder in sorted(self._uncovered, key=priority):
            with contextlib.suppress(FileNotFoundError):  # gone by now
                self.cover(folder)

    def cover(self, folder: str) -> None:
        if self._overlays < _OVERLAYS or folder in self._likely:
            self._overlays += 1
            upper = os.path.join(self.layers, f"upper-{self._overlays}")
            work = os.path.join(self.layers, f"work-{self._overlays}")
            with contextlib.suppress(OSError):
                os.mkdir(work)
                _make_like(folder, upper)
                self._copy_foreign_entries(folder, upper)
                mounts.overlay(folder, upper, work, self.root + folder)
                return
        mounts.bind_read_only(folder, self.root + folder)

    def cover_shared_memory(self) -> None:
        """Gives the job a private /dev/shm of the same size, in which it can read the real one."""
        for folder in filter(os.path.isdir, _OTHER_SHARED):
            mounts.memory(self.root + folder)
        if not os.path.isdir(_SHARED_MEMORY) or os.path.islink(_SHARED_MEMORY):
            return
        room = f"size={shutil.disk_usage(_SHARED_MEMORY).total}"
        layer = os.path.join(self.layers, "memory")
        upper, work = f"{layer}/upper", f"{layer}/work"
        os.mkdir(layer)
        mounts.memory(layer, room)
        os.mkdir(work)
        _make_like(_SHARED_MEMORY, upper)
        try:
            mounts.overlay(_SHARED_MEMORY, upper, work, self.root + _SHARED_MEMORY)
        except OSError:  # it has a mount below it
            mounts.memory(self.root + _SHARED_MEMORY, room)

    def _copy_foreign_entries(self, folder: str, upper: str) -> None:
        for entry in self._foreign:
            if entry.startswith(folder + "/"):
                for path in (*_ancestors(entry), entry):
                    if path.startswith(folder + "/") and not os.path.islink(path):
                        copy = upper + path.removeprefix(folder)
                        if os.path.isdir(path):
                            _make_like(path, copy)
                        else:
                            self._copy(path, copy)

    def _copy(self, path: str, target: str) -> bool:
        """Copies a file that the job could change, while the byte budget lasts."""
        try:
            status = os.lstat(path)
            if not stat.S_ISREG(status.st_mode) or status.st_size > self._bytes_left:
                return False
            if not os.access(path, os.W_OK):
                return False
            shutil.copy2(path, target)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(target)
            return False
        self._bytes_left -= status.st_size
        return True


def _listening_sockets() -> set[str]:
    with open("/proc/net/unix", errors="surrogateescape") as table:
        names = {"".join(line.rstrip("\n").split(None, 7)[7:]) for line in table}
    paths = {os.path.realpath(name) for name in names if name.startswith("/")}
    return {path for path in paths if os.access(path, os.W_OK) and Path(path).is_socket()}


def _prepare_layers(layers: str) -> None:
    """Makes the layers' folder: on disk, or in memory if the disk (NFS, overlayfs) cannot."""
    os.mkdir(layers)
    try:
        _try_overlay(layers)
    except OSError:
        mounts.memory(layers)
        _try_overlay(layers)


def _try_overlay(layers: str) -> None:
    lower, upper, work, target = folders = [f"{layers}/trial-{number}" for number in range(4)]
    for folder in (*folders, f"{lower}/folder"):
        os.mkdir(folder)
    mounts.overlay(lower, upper, work, target)
    try:
        os.rmdir(f"{target}/folder")
    finally:
        mounts.detach(target)


def _make_like(folder: str, copy: str) -> None:
    os.makedirs(copy, exist_ok=True)
    status = os.stat(folder)
    with contextlib.suppress(OSError):  # only root can give a folder away
        os.chown(copy, status.st_uid, status.st_gid)
    os.chmod(copy, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)


def _ancestors(path: str) -> list[str]:
    """Returns the folders above the path, from "/" down."""
    names = path.split("/")
    return ["/".join(names[:depth]) or "/" for depth in range(1, len(names))]
