"""Counts the errors that the job catches, by type and by place."""

from __future__ import annotations

import traceback
from dataclasses import replace
from typing import NamedTuple

from ..core.hidden_hook import running_frames
from ..core.own_code import is_own
from ..core.session import SessionState, current_session
from ..core.stepping_lines import Line, TrainingLoops
from ..schema.errors import Handling, Shown
from . import handlers, skipped_work

MAX_KINDS = 1024

ErrorKind = tuple[str, Line, Line]  # the type, the user's line that raised it, and the catching one


class Caught(NamedTuple):
    kind: ErrorKind
    handling: Handling


class _SeenMark:
    """Marks an error as counted, since its address may be used again and it must not be kept.

    It is stored as the trace function of the traceback's innermost frame, which has finished.
    """

    def __init__(self, outermost_frame: int, caught_at: Line | None) -> None:
        self.outermost_frame = outermost_frame  # the id of the one that the error had reached
        self.caught_at = caught_at

    def __call__(self, *_: object) -> None:
        """A trace function must be callable."""


class CaughtErrors(SessionState):
    def __init__(self) -> None:
        self._progress, self._loops = current_session().progress, TrainingLoops.current()
        self._handlings: dict[ErrorKind, Handling] = {}
        # For an error whose innermost frame is still running: by its id and the job's progress.
        self._latest_mark: dict[tuple[int, int], _SeenMark] = {}

    def count(self, error: Exception, shown: Shown) -> Caught | None:
        """Returns None if the job does not catch it, or if it has been counted."""
        walked = list(traceback.walk_tb(error.__traceback__))
        outermost, innermost = walked[0][0], walked[-1][0]
        if (old_mark := self._mark_of(error)) and old_mark.outermost_frame == id(outermost):
            return None
        catch = handlers.catch_of(error)
        catcher = None if catch.by == "test" and handlers.is_expected_to_fail() else catch.by
        caught_at = catch.left[0].file, catch.left[0].line
        mark = _SeenMark(id(outermost), caught_at if catcher else None)
        if innermost in running_frames():
            self._latest_mark = {(id(error), self._progress.events): mark}
        else:
            innermost.f_trace = mark
        if not catcher or (old_mark and old_mark.caught_at == caught_at):
            return None
        frame, line = next(each for each in reversed(walked) if is_own(each[0]))
        kind = type(error).__name__, (frame.f_code.co_filename, line), caught_at
        earlier = self._handlings.get(kind)
        # What a skipped batch leaves undone is the same each time.
        if earlier and earlier.count > 1 and not earlier.left_loop:
            handling = earlier
        else:
            handling = skipped_work.describe(error, catch, catcher)
        step = self._progress.steps or self._progress.passes * (not self._loops.has_optimizer)
        handling = replace(
            handling,
            shown=shown,
            count=earlier.count + 1 if earlier else 1,
            last_step=step,
            in_a_row=earlier.in_a_row + 1 if earlier and earlier.last_step == step else 1,
        )
        if earlier or len(self._handlings) < MAX_KINDS:
            self._handlings[kind] = handling
        return Caught(kind, handling)

    def was_caught(self, error: Exception) -> bool:
        mark = self._mark_of(error)
        return bool(mark and mark.caught_at)

    def _mark_of(self, error: Exception) -> _SeenMark | None:
        *_, (innermost, _line) = traceback.walk_tb(error.__traceback__)
        mark = self._latest_mark.get((id(error), self._progress.events), innermost.f_trace)
        return mark if isinstance(mark, _SeenMark) else None
