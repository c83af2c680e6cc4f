"""A copy-on-write view of the files, kept in a folder. Call it with the redirection off."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_GONE = ".torchmedic-gone"  # in a shadow folder: an empty file for each real entry deleted
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MAX_LINKS = 40  # as in Linux


class _Place(NamedTuple):
    seen: str  # the path as the job sees it, without links
    content: str  # where that is, or would be
    changed: bool  # whether the way there leads through the shadow


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))


class Shadow:
    """The job's view of the files. All of it is on disk, so the job's processes share it."""

    def __init__(self, root: str, writable: Sequence[str], others: Sequence[str]) -> None:
        """`others` are the entries that /dev/shm and the like had at the launch."""
        self._root, self._others = root, set(others)
        self._direct = tuple(f"{folder}/" for folder in (*writable, "/proc", "/sys"))

    def _find(self, path: Any, follow: bool = True) -> _Place:
        given = os.fsdecode(path)
        if not given:
            raise _error(errno.ENOENT, path)
        given = given if given.startswith("/") else f"{os.getcwd()}/{given}"
        names = given.removeprefix(self._root).split("/")
        seen, deleted, links, changed = "", False, 0, given.startswith(self._root)
        while names:
            name = names.pop(0)
            if name in ("", "."):
                continue
            if name == "..":
                names, seen, deleted = [*os.path.dirname(seen).split("/"), *names], "", False
                continue
            if seen == "/proc" or (seen == "/dev" and name != "shm"):  # their links are no paths
                special = "/".join([seen, name, *names])
                return _Place(special, special, changed)
            deleted = deleted or _exists(f"{self._root}{seen}/{_GONE}/{name}")
            seen = f"{seen}/{name}"
            content = self._content(seen, deleted)
            changed = changed or content != seen
            if (follow or names) and os.path.islink(content):
                if (links := links + 1) > _MAX_LINKS:
                    raise _error(errno.ELOOP, path)
                target = os.path.join(os.path.dirname(seen), os.readlink(content))
                names = [*target.removeprefix(self._root).split("/"), *names]
                seen, deleted = "", False
        return _Place(seen or "/", self._content(seen or "/", deleted), changed)

    def _content(self, seen: str, deleted: bool) -> str:
        copy = self._root + seen
        if self._is_direct(seen) or not (deleted or _exists(copy)):
            return seen
        return seen if not deleted and os.path.isdir(copy) and os.path.isdir(seen) else copy

    def _is_direct(self, seen: str) -> bool:
        if f"{seen}/".startswith(self._direct):
            return True
        return f"{seen}/".startswith("/dev/") and "/".join(seen.split("/")[:4]) not in self._others

    def for_reading(self, path: Any, follow: bool = True) -> Any:
        place = self._find(path, follow)
        return place.content if place.changed else path

    def for_overwriting(self, path: Any) -> Any:
        return self.for_writing(path, keep=False)

    def for_writing(self, path: Any, keep: bool = True, follow: bool = True) -> Any:
        seen, content, _ = self._find(path, follow)
        if self._is_direct(seen):
            return seen
        if not os.path.isdir(self._find(os.path.dirname(seen)).content):
            raise _error(errno.ENOENT, path)
        copy = self._root + seen
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if content == seen and _exists(seen):
            if os.path.isdir(seen):
                os.makedirs(copy, exist_ok=True)
            elif keep and (os.path.isfile(seen) or os.path.islink(seen)):
                _shutil().copy2(seen, copy, follow_symlinks=False)
        return copy

    def for_creating(self, path: Any) -> Any:
        if _exists(self._find(path, follow=False).content):
            raise _error(errno.EEXIST, path)
        return self.for_writing(path, follow=False)

    def for_opening(self, path: Any, flags: int) -> Any:
        if not flags & _WRITING:
            return self.for_reading(path)
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return self.for_creating(path)
        return self.for_writing(path, keep=not (flags & os.O_TRUNC and flags & os.O_CREAT))

    def names(self, path: Any) -> list[str] | None:
        """None for a folder that the job has not changed."""
        seen, content, _ = self._find(path)
        copy = self._root + seen
        if self._is_direct(seen) or not os.path.isdir(copy):
            return None if self.for_reading(path) is path else os.listdir(content)
        gone = os.listdir(f"{copy}/{_GONE}") if _exists(f"{copy}/{_GONE}") else ()
        names = set(os.listdir(content)).difference(gone).union(os.listdir(copy))
        return sorted(names - {_GONE})

    def remove(self, original: Callable[[str], object], path: Any, folder: bool) -> None:
        seen, content, _ = self._find(path, follow=False)
        if self._is_direct(seen):
            original(seen)
            return
        if stat.S_ISDIR(os.lstat(content).st_mode) != folder:
            raise _error(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and (os.listdir(content) if (names := self.names(path)) is None else names):
            raise _error(errno.ENOTEMPTY, path)
        copy = self._root + seen
        if _exists(seen):
            markers = os.path.join(os.path.dirname(copy), _GONE)
            os.makedirs(markers, exist_ok=True)
            open(os.path.join(markers, os.path.basename(seen)), "w").close()
        if _exists(copy):
            (_shutil().rmtree if folder else os.unlink)(copy)

    def rename(self, source: Any, target: Any) -> bool:
        """False where it takes a copy: the source is real, or the target is a folder."""
        old, new = (self._find(path, follow=False) for path in (source, target))
        os.lstat(old.content)
        if old.seen == new.seen:
            return True
        if new.seen.startswith(f"{old.seen}/"):
            raise _error(errno.EINVAL, source)
        if self._is_direct(old.seen) != self._is_direct(new.seen):
            return False
        if not self._is_direct(old.seen) and (_exists(old.seen) or os.path.isdir(new.seen)):
            return False
        try:
            os.replace(old.content, self.for_writing(target, keep=False, follow=False))
        except OSError as error:
            if error.errno != errno.EXDEV:  # the first Landlock allows no move between folders
                raise
            return False
        return True


def _shutil() -> Any:
    """Late, so that it is imported with the replacements in place."""
    import shutil

    return shutil


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK, follow_symlinks=False)
