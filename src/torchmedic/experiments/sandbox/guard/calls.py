"""A system call that the kernel holds until it is answered, and the filter that selects them."""

from __future__ import annotations

import errno
import os
import platform
import struct
from collections.abc import Iterable
from dataclasses import dataclass

_AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_NUMBERS = {  # in the order of _AUDIT_ARCH
    "bind": (49, 200),
    "listen": (50, 201),
    "connect": (42, 203),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "execve": (59, 221),
    "kill": (62, 129),
    "pidfd_send_signal": (424, 424),
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "truncate": (76, 45),
    "chmod": (90, None),
    "fchmodat": (268, 53),
    "chown": (92, None),
    "fchownat": (260, 54),
    "utimensat": (280, 88),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "seccomp": (317, 277),
    "io_uring_setup": (425, 425),
}
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY, _ABSENT = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_NUMBER_AT, _ARCH_AT, _ADDRESS_SIZE_AT = 0, 4, 56  # in seccomp_data; the last is sendto's
_PAGE = 4096
AT_CWD = -100


def numbers() -> dict[str, int]:
    if platform.machine() not in _AUDIT_ARCH:
        raise OSError(f"{platform.machine()} processors are not supported")
    column = list(_AUDIT_ARCH).index(platform.machine())
    return {name: number for name, row in _NUMBERS.items() if (number := row[column])}


def seccomp_filter(names: Iterable[str]) -> bytes:
    """Builds a BPF program that holds these calls, and disables io_uring, which bypasses it."""
    known = numbers()
    program = [
        (_LOAD, 0, 0, _ARCH_AT),
        (_IF_EQUAL, 1, 0, _AUDIT_ARCH[platform.machine()]),
        (_RETURN, 0, 0, _ABSENT),
        (_LOAD, 0, 0, _NUMBER_AT),
        (_IF_EQUAL, 0, 1, known["io_uring_setup"]),
        (_RETURN, 0, 0, _ABSENT),
    ]
    for name in known.keys() & names:
        answer = [(_RETURN, 0, 0, _NOTIFY)]
        if name == "sendto":  # every send() is one, with no address
            answer = [(_LOAD, 0, 0, _ADDRESS_SIZE_AT), (_IF_EQUAL, 1, 0, 0), *answer]
            answer.append((_RETURN, 0, 0, _ALLOW))
        program += [(_IF_EQUAL, 0, len(answer), known[name]), *answer]
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)


@dataclass(frozen=True)
class Target:
    """Something outside the sandbox that the job tried to reach."""

    name: str
    is_server: bool = True


class Denied(Exception):
    """The call is not made. It fails with `error`, or seems to succeed if that is 0."""

    def __init__(self, error: int, target: Target | None = None, refusal: str = "") -> None:
        self.error = error
        self.target = target
        self.refusal = refusal  # why the whole job must end


@dataclass(frozen=True)
class Syscall:
    name: str
    pid: int
    arguments: tuple[int, ...]

    def integer(self, position: int) -> int:
        return (self.arguments[position] + 2**31) % 2**32 - 2**31

    def read(self, address: int, size: int) -> bytes:
        """Reads the caller's memory. It returns fewer bytes where the mapping ends sooner."""
        memory = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def string(self, address: int) -> str:
        return os.fsdecode(self.read(address, _PAGE).partition(b"\0")[0])

    def strings(self, address: int) -> list[str]:
        found = []
        for (pointer,) in struct.iter_unpack("=Q", self.read(address, _PAGE) if address else b""):
            if not pointer:
                break
            found.append(self.string(pointer))
        return found

    def absolute(self, path: str, folder: int = AT_CWD) -> str:
        if not path.startswith("/"):
            start = "cwd" if folder == AT_CWD else f"fd/{folder}"
            path = os.path.join(os.readlink(f"/proc/{self.pid}/{start}"), path)
        return os.path.normpath(path)

    def resolved(self, path: str) -> str:
        """Resolves symbolic links in the caller's view of the file system."""
        names, found = path.replace("/proc/self/", f"/proc/{self.pid}/", 1).split("/"), "/"
        for _ in range(_PAGE):  # links may go round in a circle
            if not names:
                break
            found = os.path.normpath(os.path.join(found, names.pop(0)))
            if os.path.islink(entry := f"/proc/{self.pid}/root{found}"):
                target = os.path.join(os.path.dirname(found), os.readlink(entry))
                names, found = [*target.split("/"), *names], "/"
        return found

    def sees(self, path: str) -> bool:
        """Whether it exists among the caller's files, which under an overlay are not ours."""
        return os.path.lexists(f"/proc/{self.pid}/root{path}")


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)
