"""Notices the errors that the job catches.

Python has no hook for that which costs nothing. So this asks for the current exception when the
job prints or logs. Where it may say nothing, its calls are followed for a moment: after a loop
over a loader has ended early, and after batches that led to no backward pass. If its source shows
a silent handler around the training, also up to the first backward pass, and after an error has
passed through a context manager, as under Trainer or Lightning.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import linecache
import logging
import os
import re
import sys
import threading
import traceback
import weakref
from concurrent.futures import Future
from time import perf_counter
from types import FrameType
from typing import Any

import torch
from torch.utils.data import dataloader, get_worker_info

from .. import REPLAY, TRIAL
from ..core import events
from ..core.backward_passes import BackwardPasses
from ..core.loader_state import LoaderState
from ..core.own_code import is_own
from ..core.scheduler import TimeBudget
from ..core.session import current_session
from ..core.sheet import call_after
from ..core.training_loops import TrainingLoops
from ..core.watcher import Watcher
from ..introspect import frame_tracer
from . import errors

IDLE_BATCHES = (2, 8, 32, 128)  # a loader may read one ahead
CLEAN_BATCHES, MAX_CLEAN_BATCHES = 4, 32  # each error has this many more batches followed
MAX_ASKED = MAX_BLOCKS = 64
MAX_WAIT_SECONDS = 5.0
_CATCHES = re.compile(
    r"^\s*except\b(?! (KeyboardInterrupt|ImportError|ModuleNotFoundError|StopIteration)\b)"
    r"|\bsuppress\(|^( *)finally:.*\n(\2 .*\n)*\2 +(return\b|[\w.]*exit\()",
    re.MULTILINE,
)

Args = tuple[Any, ...]
_asked: dict[str, None] = {}
_dying: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def install(watcher: Watcher) -> None:
    if os.environ.get(REPLAY) or os.environ.get(TRIAL) or not watcher.session.is_enabled("steps"):
        return
    _note_training_lines(watcher)
    for stream in {sys.__stdout__, sys.__stderr__}:
        if type(stream) is io.TextIOWrapper:
            watcher.at_end(watcher.wrap(stream, "write", after=_said))
    watcher.wrap(logging.Logger, "callHandlers", after=_said)
    watcher.wrap(threading, "excepthook", before=_thread_dying, after=_thread_died)
    watcher.at_end(_await_dying_threads)
    watcher.wrap(Future, "set_exception", before=_task_failed)
    watcher.wrap(Future, "result", failed=_result_raised)
    watcher.wrap(Future, "exception", after=_result_raised)
    follower = Follower(watcher)
    watcher.wrap(torch.optim.Optimizer, "__init__", after=follower.optimizer_built)
    watcher.subscribe(events.epoch_started, follower.epoch_began)


def _note_training_lines(watcher: Watcher) -> None:
    def now_and_later() -> None:
        TrainingLoops.current().stepped()
        call_after(current_session().progress.steps, repeating)

    def built(*_: object) -> None:
        TrainingLoops.current().optimizer_built()
        if not due:
            due.append(True)
            call_after(1, once)

    def stepped() -> None:
        due.clear()
        TrainingLoops.current().stepped()

    due: list[bool] = []
    once, repeating = watcher.guard(stepped), watcher.guard(now_and_later)
    call_after(1, repeating)
    watcher.wrap(torch.optim.Optimizer, "__init__", after=built)


def _said(*_: object) -> None:
    error = sys.exc_info()[1]
    if isinstance(error, Exception) and _has_handlers(sys._getframe()):
        errors.handled(error, "text")


def _thread_dying(*_: object) -> None:
    _dying.add(threading.current_thread())


def _await_dying_threads() -> None:
    """Python does not wait for a daemon thread, whose death may be why the job ends."""
    for thread in list(_dying):
        if thread.daemon and thread is not threading.current_thread():
            thread.join(MAX_WAIT_SECONDS)


def _thread_died(args: Args, _: object) -> None:
    errors.handled(args[0].exc_value, "traceback")


def _task_failed(args: Args, _: object) -> None:
    if args[1:] and args[1] is sys.exc_info()[1]:
        errors.handled(args[1], "nothing")


def _result_raised(args: Args, error: object) -> None:
    """By its text, since the task may have run in another process."""
    if isinstance(error, Exception) and error is args[0]._exception and len(_asked) < MAX_ASKED:
        from ..introspect.source import text_of

        if (text := f"{type(error).__name__}: {text_of(error)[:200]}") not in _asked:
            _asked[text] = None
            current_session().writer.save("asked.json", list(_asked))


def _has_handlers(frame: FrameType) -> bool:
    """A quick test, which spares most jobs the reading of their source."""
    files = {each.f_code.co_filename for each, _ in traceback.walk_stack(frame) if is_own(each)}
    return any(map(_file_has_handlers, files))


@functools.cache
def _file_has_handlers(file: str) -> bool:
    return bool(_CATCHES.search("".join(linecache.getlines(file))))


class Follower:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._tracer = frame_tracer.Tracer(watcher)
        self._allowance = TimeBudget(free_seconds=0.5, share=0.001)
        self._iterators: set[weakref.ref[Any]] = set()
        self._counts_batches = self._has_read_source = self._awaits_backward = False
        self._thread: int | None = None  # the one that is being followed
        self._began = 0.0
        self._brief = self._done = self._first_batch_due = False
        self._progress: object = None
        self._idle = self._clean_left = self._blocks_left = 0

    def optimizer_built(self, *_: object) -> None:
        if self._has_read_source or not _has_handlers(sys._getframe()):
            return
        from ..postmortem.handlers import silences_training

        self._has_read_source = True
        if silences_training(sys._getframe()):
            for kind in (contextlib._GeneratorContextManager, contextlib.nullcontext):
                self._watcher.wrap(kind, "__exit__", before=self._leaving_block)
            if not (current_session().progress.steps or current_session().progress.passes):
                self._follow_to_backward()
                self._first_batch_due = True

    def _follow_to_backward(self) -> None:
        self._follow(brief=False)
        self._awaits_backward = True

    def _leaving_block(self, args: Args, _: object) -> None:
        if args[2:] and isinstance(args[2], Exception) and self._blocks_left < MAX_BLOCKS:
            self._blocks_left += 1
            self._follow_if_caught()

    def epoch_began(self, feed: LoaderState) -> None:
        iterator = feed.iterator and feed.iterator()
        if iterator is None or get_worker_info() or not _has_handlers(sys._getframe()):
            return
        self._idle = 0
        gone = self._watcher.finalizer(functools.partial(self._iterator_gone, feed))
        self._iterators.add(weakref.ref(iterator, gone))
        if not self._counts_batches:
            self._counts_batches = True
            kind = dataloader._BaseDataLoaderIter
            self._watcher.wrap(kind, "__next__", before=self._fetching, failed=self._not_fetched)

    def _fetching(self, *_: object) -> None:
        self._stop()
        latest = BackwardPasses.current().recent[-1] if BackwardPasses.current().recent else None
        now = current_session().progress.steps, id(latest)
        self._idle, self._progress = self._idle + 1 if now == self._progress else 0, now
        if not (TrainingLoops.current().has_optimizer and torch.is_grad_enabled()):
            return
        is_first, self._first_batch_due = self._first_batch_due, False
        if is_first and not _is_own_loop(sys._getframe()):  # Lightning steps without a loss too
            self._follow_to_backward()
        elif self._clean_left:
            self._clean_left -= 1
            self._follow(brief=False)
        elif self._idle in IDLE_BATCHES and self._may_follow():
            self._follow(brief=False)

    def _may_follow(self) -> bool:
        return perf_counter() >= self._allowance.due_at and _is_own_loop(sys._getframe())

    def _not_fetched(self, _: Args, error: BaseException) -> None:
        if isinstance(error, StopIteration):
            self._stop()
        elif isinstance(error, Exception):
            self._follow_if_caught()

    def _iterator_gone(self, feed: LoaderState, reference: weakref.ref[Any]) -> None:
        """An error on its way up is out of a callback's reach, so `break` looks the same."""
        self._iterators.discard(reference)
        if not (feed.ended or sys.is_finalizing()):
            self._follow_if_caught()

    def _follow_if_caught(self) -> None:
        from ..postmortem.handlers import may_be_caught

        if not self._is_following() and may_be_caught(sys._getframe()):
            self._follow(brief=True)
        self._brief = True

    def _follow(self, brief: bool) -> None:
        """`brief`: only up to the job's next line. Else up to the next batch."""
        frame_tracer.stop_all()  # another watcher may await a step that is not coming
        if self._tracer.start(self._see, is_own):
            self._thread, self._began = threading.get_ident(), perf_counter()
            self._brief, self._done, self._awaits_backward = brief, False, False

    def _see(self, frame: FrameType, event: str) -> bool:
        self._done |= self._awaits_backward and frame.f_code.co_name == "backward"
        if event == "call" and self._done:  # not in the job's frame: see `drop_snapshot`
            self._stop()
            return False
        error = sys.exc_info()[1]
        settled = event == "line" or (event == "call" and frame.f_code.co_name == "__exit__")
        if settled and isinstance(error, Exception) and not self._done:
            if errors.handled(error, "nothing"):
                self._done = True
                self._clean_left = min(self._clean_left + CLEAN_BATCHES, MAX_CLEAN_BATCHES)
                self._began = perf_counter()  # a job that fails is not held to the allowance
        elif event == "line" and self._brief and error is None and is_own(frame):
            self._done = self._done or not _is_leaving(frame)
            if self._done and sys.version_info >= (3, 11) and not self._clean_left:
                self._stop()
                return False
        return is_own(frame)

    def _is_following(self) -> bool:
        return self._thread == threading.get_ident() and self._tracer.follows(self._see)

    def _stop(self) -> None:
        if self._thread is not None and self._is_following():
            self._thread = None
            self._tracer.stop()
            if not self._awaits_backward:
                self._allowance.spend(self._began)


def _is_leaving(frame: FrameType) -> bool:
    """A generator that wraps the loader runs its last lines before the error is caught."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _is_own_loop(frame: FrameType) -> bool:
    """Trainer fetches a whole step's batches in a row."""
    own = ((each, line) for each, line in traceback.walk_stack(frame) if is_own(each))
    lines = (linecache.getline(each.f_code.co_filename, line) for each, line in own)
    return bool(re.search(r"\bfor\b|\bnext\(", next(lines, "")))
