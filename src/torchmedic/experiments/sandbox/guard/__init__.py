"""Answers the system calls by which a sandboxed job could affect other programs.

The launcher installs a seccomp filter, which every descendant inherits, and hands over its
descriptor. The kernel then holds each selected call until a thread here has allowed or denied it.
Once that thread has gone, these calls fail.
"""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import select
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from torchmedic.experiments.sandbox.guard import calls, escapes, shared_objects, signals
from torchmedic.experiments.sandbox.guard.calls import Denied, Syscall, Target
from torchmedic.experiments.sandbox.guard.shared_objects import SharedObjects
from torchmedic.experiments.sandbox.guard.sockets import Sockets

_RECEIVE, _SEND = 0xC0502100, 0xC0182101  # SECCOMP_IOCTL_NOTIF_*
_REQUEST, _RESPONSE = struct.Struct("=QI4xi12x6Q"), struct.Struct("=QqiI")
_CONTINUE = 1
_POLL_MILLISECONDS = 50
_CLEAN_UP_SECONDS = 2.0  # for the processes that free a killed job's shared memory


class Guard:
    def __init__(
        self,
        scratch: str,
        network: bool,
        shared: Sequence[str],
        objects: SharedObjects | None,
        refuse: Callable[[str], None],
    ) -> None:
        self._job = 0  # the process id of the launcher, which becomes the job
        self._sockets = Sockets(network, [scratch, *shared])
        self._checks: dict[str, Callable[[Syscall], None]] = {
            "execve": lambda call: escapes.check_program(call, network),
            **dict.fromkeys(self._sockets.calls, self._sockets.check),
            **dict.fromkeys(signals.CALLS, lambda call: signals.check(call, self._job, scratch)),
            **(dict.fromkeys(shared_objects.CALLS, objects.check) if objects else {}),
        }
        self._names = {number: name for name, number in calls.numbers().items()}
        self._scratch, self._refuse = scratch, refuse
        self._denied: dict[Target, float] = {}
        self._deadline = float("inf")

    def denied(self) -> dict[Target, float]:
        """Returns what the job has tried to reach outside the sandbox, and when it last did."""
        denied, reached = self._denied.copy(), self._sockets.reached
        return {target: when for target, when in denied.items() if target not in reached}

    @contextlib.contextmanager
    def serving(self) -> Iterator[str]:
        """Yields the abstract address that the launcher is to connect to."""
        address = f"torchmedic-{secrets.token_hex(16)}"
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
            server.bind(f"\0{address}")
            server.listen()
            thread = threading.Thread(target=self._serve, args=[server], daemon=True)
            thread.start()
            try:
                yield address
            finally:
                self._deadline = time.monotonic() + _CLEAN_UP_SECONDS
                server.shutdown(socket.SHUT_RDWR)
                thread.join()

    def _serve(self, server: socket.socket) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the job's
        try:
            with server.accept()[0] as launcher:
                self._job = launcher.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
                number = struct.pack("=H", calls.numbers()["seccomp"])
                launcher.send(number + calls.seccomp_filter(self._checks))
                (listener,) = socket.recv_fds(launcher, 1, 1)[1]
        except (OSError, ValueError):  # the launcher did not get that far, and says why
            return
        os.set_inheritable(listener, False)
        try:
            events = select.poll()
            events.register(listener, select.POLLIN)
            while time.monotonic() < self._deadline:
                for _, event in events.poll(_POLL_MILLISECONDS):
                    if not event & select.POLLIN:  # the last process has ended
                        return
                    with contextlib.suppress(OSError):  # the caller was interrupted or killed
                        self._answer(listener)
            signals.end_leftovers(self._scratch)
        finally:
            os.close(listener)

    def _answer(self, listener: int) -> None:
        import fcntl  # Windows has none

        request = bytearray(_REQUEST.size)
        fcntl.ioctl(listener, _RECEIVE, request)
        cookie, pid, number, *arguments = _REQUEST.unpack(request)
        call = Syscall(self._names[number], pid, tuple(arguments))
        error, flags = 0, 0
        try:
            self._checks[call.name](call)
            flags = _CONTINUE
        except Denied as denied:
            error = denied.error
            if denied.target:
                self._denied[denied.target] = time.monotonic()
            if denied.refusal:
                self._refuse(denied.refusal)
        except Exception:  # what cannot be examined is not allowed
            error = errno.EPERM
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(cookie, 0, -error, flags))
