"""The process that copies the job's output to where it was going, and into the run folder.

If it died, the job would die of a broken pipe. So it is small, needs only the standard library,
survives every signal that can be caught, and lives until the job's last process closes its output.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import signal
import stat
import termios
import threading
from collections import deque

CHUNK = 1 << 16
SEGMENT_BYTES = 4 << 20  # a log keeps its first segment and its last two
TAIL_BYTES = 1 << 20  # kept in memory too, in case the disk is full or the folder has gone
PENDING_CHUNKS = 512  # more than a pipe holds; ends the flush if a leftover process keeps writing
DONE = b"\0"  # on the reply pipe: ready, or flushed. Any other byte is a signal's number.

# A source, a target, a pipe for what could not be written, and the log's stem.
Channel = tuple[int, int, int, str]
WRITE_FAILED = (
    "torchmedic: the job's output cannot be written ({}); it goes on, and will count as failed\n"
)


class RotatingLog:
    def __init__(self, stem: str) -> None:
        self.stem = stem
        self.segment = -1
        self.room = 0
        self.file = -1
        self.broken = False
        self.tail: deque[bytes] = deque()
        self.tail_bytes = 0

    def write(self, data: bytes) -> None:
        self.tail.append(data)
        self.tail_bytes += len(data)
        while self.tail_bytes > TAIL_BYTES + CHUNK:
            self.tail_bytes -= len(self.tail.popleft())
        if self.broken:
            return
        try:
            if self.room <= 0:
                self._rotate()
            self.room -= len(data)
            self.broken = os.write(self.file, data) < len(data)
        except OSError:
            self.broken = True

    def lost_tail(self) -> bytes:
        is_saved = not self.broken and os.path.exists(f"{self.stem}.{self.segment}.log")
        return b"" if is_saved else b"".join(self.tail)

    def _rotate(self) -> None:
        if self.file >= 0:
            os.close(self.file)
        self.segment += 1
        if self.segment > 2:
            os.unlink(f"{self.stem}.{self.segment - 2}.log")
        self.file = os.open(f"{self.stem}.{self.segment}.log", os.O_WRONLY | os.O_CREAT, 0o600)
        self.room = SEGMENT_BYTES


class Destination:
    """The descriptor to which the job's output would go without torchmedic."""

    def __init__(self, descriptor: int, stderr: int) -> None:
        self.descriptor, self.stderr = descriptor, stderr
        self.error = self.lost_bytes = 0
        # A terminal that has hung up gives EIO, and so does a disk that fails.
        self.gone = {errno.EPIPE, errno.ECONNRESET, *[errno.EIO] * os.isatty(descriptor)}
        is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        # The writing end of a pipe becomes readable when its reader leaves.
        self.hangup = [descriptor] if is_pipe and mode == os.O_WRONLY else []

    def write(self, data: bytes) -> bool:
        """Writes the data. Returns False once the reader has gone, so that the job's pipe closes.

        A pipe cannot pass any other error on, and closing it would kill a job that ignores them.
        """
        error, left = deliver(data, self.descriptor)
        if error in self.gone:
            return False
        if error and not self.error:
            self.error = error
            deliver(WRITE_FAILED.format(os.strerror(error)).encode(), self.stderr)
        self.lost_bytes += left
        return True


def deliver(data: bytes, target: int) -> tuple[int, int]:
    """Writes all the data. Returns an error's number and the bytes not written, or zeros."""
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:
            select.select([], [target], [])
        except OSError as error:
            return error.errno or errno.EIO, len(data)
    return 0, 0


def send_and_close(data: bytes, pipe: int) -> None:
    deliver(data, pipe)
    os.close(pipe)


def copy(source: int, target: Destination, tail: int, stem: str, flush: int, reply: int) -> None:
    log = RotatingLog(stem)

    def step() -> bool:
        try:
            data = os.read(source, CHUNK)
        except OSError:  # how a terminal says that its last writer has left
            return False
        log.write(data)
        return bool(data) and target.write(data)

    flowing = True
    awaited = [source, flush, *target.hangup]
    while flowing and flush not in (ready := select.select(awaited, [], [])[0]):
        flowing = source in ready and step()
    for _ in range(PENDING_CHUNKS):
        if not (flowing and select.select([source], [], [], 0)[0]):
            break
        flowing = step()
    with contextlib.suppress(OSError):
        os.write(reply, DONE)
    # It is read only when the job has ended, which a closed source may have to bring about.
    losses = b"%d %d\n%b" % (target.error, target.lost_bytes, log.lost_tail())
    threading.Thread(target=send_and_close, args=(losses, tail)).start()
    while flowing:
        flowing = step()
    os.close(source)


def copy_window_size(terminal: int, pseudo_terminal: int) -> None:
    with contextlib.suppress(OSError):
        size = fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8))
        fcntl.ioctl(pseudo_terminal, termios.TIOCSWINSZ, size)


def main(channels: list[Channel], flush: int, reply: int, signals: list[int]) -> None:
    """Copies each channel until the job closes it. `flush` closes when the job has ended."""

    def resize(*_: object) -> None:
        for source, target, _tail, _stem in channels:
            copy_window_size(target, source)

    os.set_blocking(reply, False)
    signal.set_wakeup_fd(reply, warn_on_full_buffer=False)
    for number in signals:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGWINCH, resize)
    stderr = channels[-1][1]
    threads = []
    for source, target, tail, stem in channels:
        arguments = source, Destination(target, stderr), tail, stem, flush, reply
        threads.append(threading.Thread(target=copy, args=arguments))
    os.write(reply, DONE)
    for thread in threads:
        thread.start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    for thread in threads:
        thread.join()
