"""Counts the errors that the job catches, by kind and by place."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from ..core.own_code import is_own
from ..core.session import current_session
from ..core.training_loops import TrainingLoops
from . import Record, handlers

MAX_KINDS = 1024

Kind = tuple[Any, ...]
_tallies: dict[Kind, Record] = {}
_last: tuple[Any, ...] = ()


class _Mark:
    """Sits on a finished frame of an error's traceback. An address alone is used again."""

    def __init__(self, top: int, catcher: object) -> None:
        self.top = top  # the frame that the error had reached
        self.catcher = catcher

    def __call__(self, *_: object) -> None:
        """The slot is the frame's trace function."""


def notice(error: Exception, shown: str) -> Record | None:
    """In the shape of `model.raised.Handling`. None if it is not caught, or not news."""
    global _last
    walked = list(traceback.walk_tb(error.__traceback__))
    if (mark := _mark_of(error)) and mark.top == id(walked[0][0]):
        return None
    catch = handlers.catch_of(error)
    place = catch.left[0]
    is_caught = catch.by != "exit" and not (catch.by == "test" and handlers.is_expected_to_fail())
    new = _Mark(id(walked[0][0]), is_caught and (place.file, place.line))
    if any(frame is walked[-1][0] for frame, _ in traceback.walk_stack(sys._getframe())):
        _last = id(error), current_session().progress.events, new
    else:
        walked[-1][0].f_trace = new
    if not is_caught or (mark and mark.catcher == new.catcher):
        return None
    frame, line = next(each for each in reversed(walked) if is_own(each[0]))
    kind = type(error).__name__, frame.f_code.co_filename, line, place.file, place.line
    tally = _tallies.get(kind, {"count": 0})
    # What a skipped batch leaves undone is the same each time.
    is_known = tally["count"] > 1 and not tally["left_loop"]
    step = current_session().progress.steps or current_session().progress.passes * (
        not TrainingLoops.current().has_optimizer
    )
    tally = {
        **(tally if is_known else handlers.describe(error, catch)),
        "kind": repr(kind),
        "shown": shown,
        "count": tally["count"] + 1,
        "first_step": tally.get("first_step", step),
        "last_step": step,
        "in_a_row": 1 + (tally["in_a_row"] if tally.get("last_step") == step else 0),
    }
    if kind in _tallies or len(_tallies) < MAX_KINDS:
        _tallies[kind] = tally
    return tally


def is_noticed(error: Exception) -> bool:
    mark = _mark_of(error)
    return mark is not None and bool(mark.catcher)


def _mark_of(error: Exception) -> _Mark | None:
    *_, (innermost, _line) = traceback.walk_tb(error.__traceback__)
    mark = (
        _last[2]
        if _last[:2] == (id(error), current_session().progress.events)
        else innermost.f_trace
    )
    return mark if isinstance(mark, _Mark) else None
