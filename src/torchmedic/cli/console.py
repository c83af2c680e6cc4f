"""Talks to the user on standard error while a command is at work, and shows its progress."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from torchmedic.model.user import User
from torchmedic.reports.safe_text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

    from torchmedic.model.preflight import Scan

SHOWN_FROM_BYTES = 32 << 20  # less is read before a bar could be seen, or rich be imported


def console_user(agrees: bool = False, reads_pipe: bool = True) -> User:
    """Returns the user at the console. Under `run`, piped input is the job's, not an answer."""

    def ask(question: str) -> bool:
        if not sys.stdin or not (reads_pipe or sys.stdin.isatty()):
            return False
        print(f"torchmedic: {question} [y/N] ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.readline()
        if not (sys.stdin.isatty() and answer):
            print(file=sys.stderr)
        return answer.strip().lower() in ("y", "yes")

    return User(_tell, ask, agrees)


def _tell(text: str) -> None:
    with contextlib.suppress(OSError):
        if sys.stderr:
            print(f"torchmedic: {printable(text)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def reading_bar() -> Iterator[Callable[[int, int | None], None] | None]:
    """Yields a callback for the bytes read and their total, or None without a terminal."""

    def advance(read: int, total: int | None) -> None:
        if max(read, total or 0) >= SHOWN_FROM_BYTES:
            bar.show(read, total)

    with contextlib.closing(_ProgressBar()) as bar:
        yield advance if _has_terminal() else None


@contextlib.contextmanager
def scanning_bar() -> Iterator[Callable[[Scan], None] | None]:
    """Yields a callback for the dataset scan so far, or None without a terminal."""

    def advance(scan: Scan) -> None:
        bad = sum(len(each.samples) for loader in scan.loaders for each in loader.bad)
        words = f"{scan.samples:,}{f' of {scan.total:,}' if scan.total else ''} samples"
        bar.show(scan.samples, scan.total, words + f", {bad:,} bad" * bool(bad))

    with contextlib.closing(_ProgressBar()) as bar:
        yield advance if _has_terminal() else None


def _has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class _ProgressBar:
    """A progress bar that appears at its first update."""

    def __init__(self) -> None:
        self._drawn: Progress | None = None

    def show(self, done: int, total: int | None, words: str = "") -> None:
        """Updates the bar. Without `words`, the figures are shown as bytes."""
        if self._drawn is None:
            from rich import progress
            from rich.console import Console

            in_words = progress.TextColumn("{task.description}", markup=False)
            self._drawn = progress.Progress(
                "reading",
                progress.BarColumn(),
                in_words if words else progress.DownloadColumn(),
                progress.TimeRemainingColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._drawn.add_task("", total=total)
            self._drawn.start()
        self._drawn.update(self._drawn.task_ids[0], completed=done, total=total, description=words)

    def close(self) -> None:
        if self._drawn is not None:
            self._drawn.stop()
