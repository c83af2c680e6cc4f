"""The lines that lead to an optimizer step. They tell a training loop from any other loop."""

from __future__ import annotations

import sys
import traceback

from .session import SessionState

Line = tuple[str, int]


class TrainingLoops(SessionState):
    def __init__(self) -> None:
        self.lines: set[Line] = set()
        self.finished: set[Line] = set()  # those of a training that ended without an error
        self.has_optimizer = False
        self._current: set[Line] = set()

    @property
    def latest_has_stepped(self) -> bool:
        """Whether there was a step since the latest optimizer was built."""
        return bool(self._current)

    def stepped(self) -> None:
        walked = traceback.walk_stack(sys._getframe())
        self._current.update((frame.f_code.co_filename, line) for frame, line in walked)
        self.lines |= self._current

    def optimizer_built(self) -> None:
        self.has_optimizer = True
        self.finished |= self._current
        self._current.clear()

    def cut_short(self) -> None:
        """An error has ended the training, so it will not count as finished."""
        self._current.clear()
