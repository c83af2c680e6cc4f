"""This process's files in the run folder, written as things happen. No write ever raises."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import sys

import torch

from .. import BELL, FOLDER, PROCESSES, host_name

# A job may start any number of processes. One that finds this many files saves only its errors,
# and one that finds twice as many saves nothing.
MAX_FILES = 4096
FILES_A_RANK = 512  # more for each further rank: it has about 15, and 16 for each loader worker
CROWDED = "the job started so many processes that the later ones were not recorded in full"
_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")
# A job that closes all its descriptors gets low numbers again. Ours must not be among them.
HIGH_DESCRIPTOR = 700
_CREATE = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)

folder = os.environ.get(FOLDER, "")
host = host_name()
_slates: list[Slate] = []
_fingerprints: set[str] = set()
_closed = False


def path(kind: str, pid: int | None = None) -> str:
    return os.path.join(folder, f"{host}-{pid or os.getpid()}.{kind}")


def announce() -> None:
    """The first process says that the probe attached, and to what."""
    versions = {"torch": str(torch.__version__), "python": sys.version.split()[0]}
    with contextlib.suppress(OSError):
        _write(os.path.join(folder, "attached.json"), os.O_EXCL, json.dumps(versions))


def save(kind: str, record: object) -> None:
    """Replace a file whole, so that a kill leaves the earlier version."""
    draft = f"{kind}.draft"  # another thread may be saving another kind
    try:
        if _has_room(for_errors=True):
            _write(path(draft), os.O_TRUNC, text := json.dumps(record))
            os.replace(path(draft), path(kind))
            if kind.startswith("error"):
                _save_fingerprints(text)
    except OSError:
        remove(draft)
        with contextlib.suppress(OSError):  # an empty file tells the reader that a fact was lost
            _write(path(kind), 0, "")


@functools.lru_cache(maxsize=1)  # a job may catch an error in every batch
def _secrets(environment: tuple[tuple[str, str], ...], arguments: tuple[str, ...]) -> set[str]:
    from .credentials import secrets_in

    return secrets_in(dict(environment), arguments)


def _save_fingerprints(recorded: str) -> None:
    """The supervisor does not know the secrets that a script or a .env file gave the job."""
    from .credentials import FINGERPRINTS, fingerprint, is_safe_to_fingerprint

    secrets = _secrets(tuple(os.environ.items()), tuple(map(str, sys.argv)))
    found = {fingerprint(each) for each in secrets if is_safe_to_fingerprint(each, recorded)}
    if new := found - _fingerprints:
        _fingerprints.update(new)
        with contextlib.suppress(OSError):
            _write(path(FINGERPRINTS), os.O_APPEND, "\n".join([*new, ""]))


def gap(text: str) -> None:
    with contextlib.suppress(OSError):
        if _has_room():
            _write(path("gaps"), os.O_APPEND, " ".join(text.split())[:400] + "\n")


def add_process(start: object = None) -> None:
    """Put this process on the list, with what it knows of the attempt that it begins."""
    with contextlib.suppress(OSError):
        if _has_room(for_errors=True) and start:
            _add_line(f"{host}-{os.getpid()} {json.dumps(start)}")


def earlier_processes() -> list[str]:
    """Those that were put on the list before this one."""
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, PROCESSES)) as file:
        names = [line.split()[0] for line in file if line.strip()]
        return names[: names.index(f"{host}-{os.getpid()}")]
    return []  # this one is not on the list either, and will write nothing


def ring_bell() -> None:
    with contextlib.suppress(OSError):
        _write(os.path.join(folder, BELL), os.O_APPEND, "!")


def open_shared(name: str) -> int:
    """A descriptor of a file that all processes append to, or -1."""
    try:
        return _raised(os.open(os.path.join(folder, name), _CREATE | os.O_APPEND, 0o600))
    except OSError:
        return -1


def read(kind: str, pid: int, offset: int = 0, size: int = -1) -> bytes:
    try:
        with open(path(kind, pid), "rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError:
        return b""


def remove(kind: str, pid: int | None = None) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path(kind, pid))


class Slate:
    """A file that is overwritten in place, cheaply enough for every step."""

    def __init__(self, kind: str) -> None:
        self.descriptor = -1
        with contextlib.suppress(OSError):
            if _has_room():
                self.descriptor = _raised(os.open(path(kind), _CREATE | os.O_TRUNC, 0o600))
                _slates.append(self)

    def write(self, data: bytes, offset: int = 0) -> None:
        if self.descriptor >= 0:
            try:
                _write_at(self.descriptor, data, offset)
            except OSError as error:
                # A full disk may clear, but a descriptor that the job has closed is not ours.
                if error.errno == errno.EBADF:
                    self.descriptor = -1

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            with contextlib.suppress(OSError):
                os.close(descriptor)


def close() -> None:
    """When a watch ends. A thread that has not yet noticed writes nothing more."""
    global _closed
    _closed = True
    while _slates:
        _slates.pop().close()


def _raised(descriptor: int) -> int:
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        low, descriptor = (
            descriptor,
            fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR),
        )
        os.close(low)
    return descriptor


def _seek_and_write(descriptor: int, data: bytes, offset: int) -> int:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, data)


_write_at = getattr(os, "pwrite", _seek_and_write)


def _has_room(for_errors: bool = False) -> bool:
    pid = os.getpid()
    found = not _closed and (_found_room(pid, 1) or (for_errors and _found_room(pid, 2)))
    if found:
        _list_once(pid)
    return found


@functools.cache
def _list_once(pid: int) -> None:
    with contextlib.suppress(OSError):
        _add_line(f"{host}-{pid}")


def _add_line(line: str) -> None:
    _write(os.path.join(folder, PROCESSES), os.O_APPEND, line + "\n")


@functools.cache
def _found_room(_pid: int, multiple: int) -> bool:
    """Asked once, so that a process which is being recorded stays so.

    A folder that many ranks share is slow to list. So only one process in that many counts the
    files, by lot, and leaves word for the others.
    """
    ranks = expected_ranks()
    most = multiple * (MAX_FILES + FILES_A_RANK * (ranks - 1))
    word = os.path.join(folder, f"over-{most}.gaps")
    if os.path.exists(word):
        return False
    if int.from_bytes(os.urandom(4), "big") % ranks or len(os.listdir(folder)) < most:
        return True
    _write(word, 0, CROWDED + "\n")
    return False


def expected_ranks() -> int:
    with contextlib.suppress(Exception):  # there may be no process group, or no such module
        return max(torch.distributed.get_world_size(), 1)
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return max([1, *(int(size) for size in sizes if size.isdecimal())])


def _write(file: str, flags: int, text: str) -> None:
    with open(os.open(file, _CREATE | flags, 0o600), "wb") as stream:
        stream.write(text.encode(errors="replace"))
