"""A seccomp filter that lets a process read files and compute, and ends it at any other call.

A call that merely failed would send the job's code down its error path, and the result would be
taken for the sample's. So the process dies of SIGSYS instead.
"""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import struct
import sys
from collections.abc import Iterable

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# Each call with its numbers on those two. -1: there is no such call.
_ALLOWED = """
    close 3 57  stat 4 -1  fstat 5 80  lstat 6 -1  newfstatat 262 79  statx 332 291
    statfs 137 43  fstatfs 138 44  access 21 -1  faccessat 269 48  faccessat2 439 439
    readlink 89 -1  readlinkat 267 78  getdents64 217 61  getcwd 79 17  fadvise64 221 223
    mmap 9 222  munmap 11 215  mremap 25 216  mprotect 10 226  madvise 28 233  brk 12 214
    mbind 237 235  get_mempolicy 239 236  futex 202 98  sched_yield 24 124
    sched_getaffinity 204 123  getcpu 309 168  nanosleep 35 101  clock_nanosleep 230 115
    select 23 -1  pselect6 270 72  clock_gettime 228 113  clock_getres 229 114
    gettimeofday 96 169  times 100 153  getrusage 98 165  sysinfo 99 179  uname 63 160
    getrandom 318 278  getpid 39 172  gettid 186 178  getppid 110 173  getuid 102 174
    geteuid 107 175  getgid 104 176  getegid 108 177  getrlimit 97 163  prctl 157 167
    rt_sigaction 13 134  rt_sigprocmask 14 135  rt_sigreturn 15 139  sigaltstack 131 132
    restart_syscall 219 128  set_robust_list 273 99  rseq 334 293  exit 60 93  exit_group 231 94
"""
_CHECKED = """
    read 0 63  pread64 17 67  readv 19 65  preadv 295 69  lseek 8 62  dup 32 23  write 1 64
    writev 20 66  open 2 -1  openat 257 56  prlimit64 302 261  clone 56 220  clone3 435 435
    kill 62 129  tgkill 234 131  ioctl 16 29  fcntl 72 25  flock 73 32
"""
_READS = ("read", "pread64", "readv", "preadv", "lseek", "dup")
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in the kernel's `seccomp_data`
_ALLOW, _TRAP, _ERRNO = 0x7FFF0000, 0x00030000, 0x00050000
_PRETEND = _ERRNO | 0  # the call is not made, and returns 0
_CLONE_THREAD = 0x10000
_HARMLESS_IOCTLS = (0x5401, 0x802C542A, 0x5413, 0x5450, 0x5451)  # isatty, size, close-on-exec
_HARMLESS_FCNTLS = (0, 1, 2, 3, 4, 1030)  # duplicate, get and set flags
_LOCKING_FCNTLS = (6, 7, 37, 38)
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 4, 22, 38, 2

Program = list[tuple[int, int, int, int]]  # operation, jump if true, jump if false, operand


def is_supported() -> bool:
    return sys.platform == "linux" and platform.machine() in _ARCHITECTURES


def install(writable: Iterable[int], unreadable: Iterable[int]) -> None:
    """For good, in this thread and those that it starts. The arguments are descriptors."""
    program = _program(list(writable), list(unreadable))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    for arguments in (
        (_PR_SET_DUMPABLE, 0, None),
        (_PR_SET_NO_NEW_PRIVS, 1, None),
        (_PR_SET_SECCOMP, _MODE_FILTER, header),
    ):
        if prctl(arguments[0], ctypes.c_ulong(arguments[1]), arguments[2], None, None):
            raise OSError(ctypes.get_errno(), "seccomp was refused")


def _program(writable: list[int], unreadable: list[int]) -> Program:
    writes = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
    checks = {
        **dict.fromkeys(("write", "writev"), _by_value(0, dict.fromkeys(writable, _ALLOW))),
        **dict.fromkeys(("kill", "tgkill"), _by_value(0, {os.getpid(): _ALLOW})),
        "open": _by_bits(1, writes, _TRAP, _ALLOW),
        "openat": _by_bits(2, writes, _TRAP, _ALLOW),
        "prlimit64": _by_value(0, {0: _ALLOW}),
        "clone": _by_bits(0, _CLONE_THREAD, _ALLOW, _TRAP),
        "clone3": [_returning(_ERRNO | errno.ENOSYS)],  # libc then uses `clone`
        "ioctl": _by_value(1, dict.fromkeys(_HARMLESS_IOCTLS, _ALLOW)),
        # HDF5 and LMDB lock what they read. A real lock could hold up another process.
        "flock": [_returning(_PRETEND)],
        "fcntl": _by_value(
            1, dict.fromkeys(_HARMLESS_FCNTLS, _ALLOW) | dict.fromkeys(_LOCKING_FCNTLS, _PRETEND)
        ),
    }
    numbers = _numbers(_CHECKED)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, _ARCHITECTURES[platform.machine()])]
    program += [_returning(_TRAP), (_LOAD, 0, 0, _NUMBER)]
    for number in _numbers(_ALLOWED).values():
        program += _case(number, [_returning(_ALLOW)])
    for name, check in checks.items():
        program += _case(numbers[name], check) if name in numbers else []
    # The reads come last and share one check, which may be too long to jump over.
    program += [(_IF_EQUAL, len(_READS) - at, 0, numbers[name]) for at, name in enumerate(_READS)]
    return [*program, _returning(_TRAP), *_by_value(0, dict.fromkeys(unreadable, _TRAP), _ALLOW)]


def _numbers(table: str) -> dict[str, int]:
    words, column = table.split(), 1 + list(_ARCHITECTURES).index(platform.machine())
    pairs = zip(words[::3], map(int, words[column::3]), strict=True)
    return {name: number for name, number in pairs if number >= 0}


def _returning(action: int) -> tuple[int, int, int, int]:
    return _RETURN, 0, 0, action


def _case(value: int, then: Program) -> Program:
    return [(_IF_EQUAL, 0, len(then), value), *then]


def _by_value(argument: int, actions: dict[int, int], otherwise: int = _TRAP) -> Program:
    program = [(_LOAD, 0, 0, _ARGUMENTS + 8 * argument)]
    for value, action in actions.items():
        program += _case(value, [_returning(action)])
    return [*program, _returning(otherwise)]


def _by_bits(argument: int, bits: int, if_any: int, if_none: int) -> Program:
    test = [(_LOAD, 0, 0, _ARGUMENTS + 8 * argument), (_IF_ANY_BIT, 0, 1, bits)]
    return [*test, _returning(if_any), _returning(if_none)]
