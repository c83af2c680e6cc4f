"""Starts the relay process and talks to it."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import termios
from pathlib import Path

from torchmedic.model.output import LostOutput, Stream
from torchmedic.model.run_folder import segments
from torchmedic.supervisor import relay_process
from torchmedic.supervisor.record import GAPS_FILE
from torchmedic.supervisor.relay_process import DONE, TAIL_BYTES

STDOUT, STDERR = 1, 2
INTERRUPTED = "the run folder could not be written for a while, so evidence may be missing"
_STOPS_AND_SIZE = {signal.SIGTSTP, signal.SIGWINCH}


class Relay:
    """Starts the relay, or raises OSError. The job writes to the descriptors in `outputs`."""

    def __init__(self, record: Path, signals: list[int], quiet: bool) -> None:
        # One channel for one destination keeps the order in which the job wrote.
        merged = quiet or os.path.sameopenfile(STDOUT, STDERR)
        separate: dict[int, Stream] = {STDOUT: "stdout", STDERR: "stderr"}
        names: dict[int, Stream] = {STDERR: "output"} if merged else separate
        targets = {t: os.open(os.devnull, os.O_WRONLY) if quiet else os.dup(t) for t in names}
        ends = {stream: _channel(target) for stream, target in targets.items()}
        self._record = record
        self._tails: dict[Stream, int] = {}
        channels = []
        for stream, name in names.items():
            self._tails[name], tail = os.pipe()
            channels.append((ends[stream][0], targets[stream], tail, str(record / name)))
        flush, self._flush = os.pipe()
        self.replies, reply = os.pipe()
        handed_over = [flush, reply, *(end for channel in channels for end in channel[:3])]
        try:
            self._process = _start(f"main({channels!a}, {flush}, {reply}, {signals})", handed_over)
        finally:
            for end in handed_over:
                os.close(end)
        if os.read(self.replies, 1) != DONE:
            raise OSError("the relay did not start")
        self.outputs = (ends[STDERR if merged else STDOUT][1], ends[STDERR][1])
        self.flowing = len(channels)  # those that have not reported their flush

    def close_outputs(self) -> None:
        for end in set(self.outputs):
            os.close(end)

    def request_flush(self) -> None:
        os.close(self._flush)

    def receive(self) -> list[int]:
        """Returns the signals that reached the relay. Call it when `replies` is readable."""
        data = os.read(self.replies, 256)
        self.flowing = self.flowing - data.count(DONE) if data else 0
        return list(data.replace(DONE, b""))

    def losses(self) -> tuple[dict[str, bytes], tuple[LostOutput, ...]]:
        """Returns, after the flush, the unsaved log tails and the undelivered output."""
        files, lost = {}, []
        for name, descriptor in self._tails.items():
            with open(descriptor, "rb") as pipe:
                head, _, tail = (b"" if self.flowing else pipe.read()).partition(b"\n")
            error, size = map(int, head.split() or (0, 0))
            if error:
                lost.append(LostOutput(stream=name, reason=os.strerror(error), bytes=size))
            if tail:
                after_a_cut = max(dict(segments(self._record, name)), default=0) + 2
                files[f"{name}.{0 if len(tail) < TAIL_BYTES else after_a_cut}.log"] = tail
                files[GAPS_FILE] = f"{INTERRUPTED}\n".encode()
        return files, tuple(lost)


def _channel(target: int) -> tuple[int, int]:
    """Opens a pseudo-terminal for a terminal, so that colours and bars stay, or else a pipe."""
    if not os.isatty(target):
        return os.pipe()
    ours, theirs = os.openpty()
    modes = termios.tcgetattr(target)
    modes[1] &= ~termios.OPOST  # the real terminal translates line ends
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    relay_process.copy_window_size(target, ours)
    return ours, theirs


def _start(call: str, handed_over: list[int]) -> subprocess.Popen[bytes]:
    # Blocked until it has its handlers. Its source comes on standard input and its interpreter's
    # path is resolved, so that `pkill -f torchmedic` does not match it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _STOPS_AND_SIZE)
    try:
        process = subprocess.Popen(
            [os.path.realpath(sys.executable), "-I", "-S", "-"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=handed_over,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert process.stdin
    with process.stdin:
        process.stdin.write(Path(relay_process.__file__).read_bytes() + call.encode())
    return process
