"""Installs the guard's filter, and hands the guard the descriptor on which it answers."""

from __future__ import annotations

import ctypes
import queue
import socket
import struct
import threading

from .kernel import call

_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER, _NEW_LISTENER = 1, 1 << 3
_INSTRUCTION_BYTES = 8


def confine(guard_address: str) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as guard:
        guard.connect(f"\0{guard_address}")
        message = guard.recv(1 << 16)
        (number,), instructions = struct.unpack_from("=H", message), message[2:]
        memory = ctypes.create_string_buffer(instructions)
        count = len(instructions) // _INSTRUCTION_BYTES
        program = struct.pack("@HP", count, ctypes.addressof(memory))
        # The filter would hold the message that hands it over, but it spares an older thread.
        listeners: queue.SimpleQueue[int] = queue.SimpleQueue()
        sender = threading.Thread(
            target=lambda: guard.sendmsg([b"."], [_rights(listeners.get())]), daemon=True
        )
        sender.start()
        call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        try:
            listeners.put(call("syscall", number, _SET_MODE_FILTER, _NEW_LISTENER, program))
        except OSError as error:
            raise OSError(f"seccomp: {error.strerror}") from None
        sender.join()


def _rights(descriptor: int) -> tuple[int, int, bytes]:
    return socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("=i", descriptor)
