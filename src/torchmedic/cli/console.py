"""Talks to the user on standard error while a command is at work."""

from __future__ import annotations

import contextlib
import sys

from torchmedic.model.user import User
from torchmedic.reports.control_characters import printable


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
