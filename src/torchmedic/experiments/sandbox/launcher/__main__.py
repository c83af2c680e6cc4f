"""Usage: launcher KIND SCRATCH GUARD WRITABLE... -- COMMAND..."""

from __future__ import annotations

import errno
import importlib
import os
import signal
import sys

SETUP_FAILED, NOT_EXECUTABLE, NOT_FOUND = 125, 126, 127  # as with env and timeout


def main(kind: str, scratch: str, guard: str, *rest: str) -> int:
    writable, command = rest[: rest.index("--")], rest[rest.index("--") + 1 :]
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[0] = os.path.dirname(here)
    try:
        variables = _variables_as_given()
        package = os.path.basename(here)
        seccomp = importlib.import_module(f"{package}.seccomp")
        importlib.import_module(f"{package}.{kind}").confine(scratch, writable, command)
        seccomp.confine(guard)
    except Exception as error:
        print(f"torchmedic: no sandbox, so the job was not started: {error}", file=sys.stderr)
        return SETUP_FAILED
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script without a #! line
            os.execve("/bin/sh", ["/bin/sh", *command], variables)
        print(f"torchmedic: {command[0]}: {error.strerror}", file=sys.stderr)
        return NOT_FOUND if error.errno == errno.ENOENT else NOT_EXECUTABLE


def _variables_as_given() -> dict[bytes, bytes]:
    """Returns the original variables: in the C locale Python adds LC_CTYPE to `os.environ`."""
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    return {name: value for name, _, value in entries if name}


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
