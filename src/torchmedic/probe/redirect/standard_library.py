"""Sends `open` and `os` through the shadow. shutil, pathlib, glob and the rest build on them."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from .replacement import Call, at, is_path, plainly, replace, replace_all
from .shadow import Shadow

_FLAGS_OF_MODE = {
    "w": os.O_CREAT | os.O_TRUNC,
    "a": os.O_CREAT,
    "x": os.O_CREAT | os.O_EXCL,
    "+": os.O_RDWR,
}


def redirect_files(shadow: Shadow) -> None:
    def open_file(original: Call, file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        if is_path(file):
            flags = sum(flag for letter, flag in _FLAGS_OF_MODE.items() if letter in mode)
            file = plainly(shadow.for_opening, file, flags)
        return original(file, mode, *rest, **options)

    def open_descriptor(original: Call, path: Any, flags: int, *rest: Any, **options: Any) -> Any:
        return original(plainly(shadow.for_opening, path, flags), flags, *rest, **options)

    def names(path: Any) -> Any:
        found = None if isinstance(path, int) else plainly(shadow.names, path or ".")
        return found and ([*map(os.fsencode, found)] if isinstance(path, bytes) else found)

    def listdir(original: Call, path: Any = ".") -> Any:
        return original(path) if (found := names(path)) is None else found

    def scandir(original: Call, path: Any = ".") -> Any:
        found = names(path)
        return original(path) if found is None else _Listing(_Entry(path, one) for one in found)

    def unlink(original: Call, path: Any, **_: None) -> None:
        plainly(shadow.remove, original, path, folder=False)

    def rmdir(original: Call, path: Any, **_: None) -> None:
        plainly(shadow.remove, original, path, folder=True)

    def rename(original: Call, src: Any, dst: Any, **_: None) -> None:
        if not plainly(shadow.rename, src, dst):
            move_by_copying(os.fsdecode(src), os.fsdecode(dst))

    def link(original: Call, src: Any, dst: Any, **_: Any) -> None:
        """A hard link to a real file would be a way to change it, so it is a copy."""
        old, new = plainly(shadow.for_reading, src), plainly(shadow.for_creating, dst)
        try:
            original(old, new)
        except OSError:
            plainly(importlib.import_module("shutil").copy2, old, new)

    read, read_link = at(shadow.for_reading), at(shadow.for_reading, follow=False)
    change = at(shadow.for_writing)
    replace_all(builtins, open=open_file)
    replace_all(io, open=open_file)
    replace_all(os, open=open_descriptor, listdir=listdir, scandir=scandir)
    replace_all(os, stat=read, access=read, chdir=read, statvfs=read)
    replace_all(os, listxattr=read, getxattr=read, lstat=read_link, readlink=read_link)
    replace_all(os, truncate=change, chmod=change, chown=change, utime=change, setxattr=change)
    replace_all(os, unlink=unlink, remove=unlink, rmdir=rmdir, rename=rename, replace=rename)
    replace_all(os, mkdir=at(shadow.for_creating), link=link)
    replace(os, "symlink", at(shadow.for_creating, position=1))
    # Only functions that take a path are redirected, and rmtree chooses between paths and
    # descriptors as it is imported.
    if "shutil" in sys.modules:
        importlib.reload(sys.modules["shutil"])


def move_by_copying(source: str, target: str) -> None:
    import shutil

    if stat.S_ISDIR(os.lstat(source).st_mode):
        if os.path.lexists(target):
            os.rmdir(target)  # fails unless it is an empty folder, as a rename does
        os.stat(os.path.dirname(os.path.abspath(target)))
        shutil.copytree(source, target, symlinks=True)
        shutil.rmtree(source)
    else:
        if os.path.lexists(target):
            os.unlink(target)
        shutil.copy2(source, target, follow_symlinks=False)
        os.unlink(source)


class _Listing(Iterator["_Entry"], contextlib.AbstractContextManager["_Listing"]):
    def __init__(self, entries: Iterable[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class _Entry:
    """An `os.DirEntry` of a folder that the job has changed."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())
