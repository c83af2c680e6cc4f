"""Writes an exception's record: at once in outline, then again with all that was measured."""

from __future__ import annotations

import itertools
import json
import os
import threading
import time
from typing import Any

from torch._utils import ExceptionWrapper

from ..core.quiet_warnings import no_warnings
from ..core.session import current_session
from ..introspect import source
from ..schema.record import to_json
from . import Record, fetching
from .error_context import examine
from .guarded_child import no_collection
from .stack import Stack

# A job may handle an error in every step. Only so many are examined, and only so many kinds kept.
MAX_EXAMINED, MAX_KINDS = 16, 12
WAIT_SECONDS = 5.0
LONGEST_CHAIN = 6
LONGEST_MESSAGE = 20_000
_CARRIED = "_torchmedic_record"
# A launcher's word that a child has failed. The child has its own record.
_RELAYED = {
    "ChildFailedError",
    "ProcessExitedException",
    "ProcessRaisedException",
    "SignalException",
}

Identity = tuple[int, str, str]
_busy = threading.Lock()
_scenes: dict[Identity, Record] = {}  # examined ahead of time: their files may be gone by now
_fatal: set[tuple[int, Identity]] = set()
_kinds: dict[str, tuple[int, Identity, Record]] = {}  # each one's file number, error and record
_examined = itertools.count()


def record(error: Exception, fatal: bool, ends_job: bool, handling: Record | None = None) -> None:
    """Samples are loaded again only if it `ends_job`, which may be known before it is `fatal`."""
    if type(error).__name__ in _RELAYED or not _busy.acquire(timeout=_patience()):
        return
    try:
        if current_session().progress.events:
            current_session().progress.save()
        with no_warnings(), no_collection():
            if fatal:
                _record_fatal(error, ends_job)
            elif handling:
                _record_handled(error, ends_job, handling)
            else:
                _keep_scenes(error, _chain(error, fatal=False, deep=True, may_reload=ends_job))
    finally:
        _busy.release()


def _keep_scenes(error: BaseException | None, described: Record | None) -> None:
    while error and described:
        _scenes[_identity(error)] = described.get("scene", {})
        error, described = _cause(error), described.get("cause")


def _patience() -> float:
    """Two threads may fail together. A fork inherits the lock without its holder."""
    return WAIT_SECONDS if threading.active_count() > 1 else 0


def _record_fatal(error: Exception, ends_job: bool) -> None:
    identity = _identity(error)
    if (os.getpid(), identity) in _fatal:
        return
    _fatal.add((os.getpid(), identity))
    for number, known, _ in _kinds.values():
        if known == identity:
            current_session().writer.remove(f"error-{number}.json")
    head = _head()
    current_session().writer.save(
        "error.json", {**head, "raised": _chain(error, True, False, may_reload=False)}
    )
    raised = _chain(error, fatal=True, deep=True, may_reload=ends_job)
    current_session().writer.save("error.json", {**head, "raised": raised})
    from .capsule.crash import save_for

    save_for(raised)


def _record_handled(error: Exception, ends_job: bool, handling: Record) -> None:
    """Of skipped batches the first one is kept, and of other errors the latest."""
    kind = handling["kind"]
    number, _, saved = _kinds.get(kind, (min(len(_kinds), MAX_KINDS), None, {}))
    if not saved or handling["left_loop"] or ends_job:
        deep = ends_job or next(_examined) < MAX_EXAMINED
        raised = _chain(error, fatal=False, deep=deep, may_reload=ends_job)
        saved = {"step": _head()["step"], "raised": raised}
    if number < MAX_KINDS:
        _kinds[kind] = number, _identity(error), saved
    current_session().writer.save(
        f"error-{number}.json", {**_head(), **saved, "handling": handling}
    )


def _head() -> Record:
    head = {
        "time": time.time(),
        "rank": current_session().progress.rank(),
        "events": current_session().progress.events,
    }
    return {
        **head,
        "step": current_session().progress.steps if current_session().progress.events else None,
    }


def describe(error: BaseException) -> Record:
    """For an exception that its owner hands in."""
    return _chain(error, fatal=True, deep=True, may_reload=False)


def attach_to(wrapper: ExceptionWrapper, error: Exception) -> None:
    """A worker or a replica hands its error on as text. Send its record along with that."""
    stack = Stack(error)
    fetch = fetching.observe(error, stack)
    described = outline(error, stack, with_values=True)
    if not fetch:
        described["scene"] = examine(_message(error), stack, None, False)
    if cause := _cause(error):
        described["cause"] = _chain(cause, True, deep=False, may_reload=False)
    setattr(wrapper, _CARRIED, to_json([described, fetch]))


def _chain(
    error: BaseException, fatal: bool, deep: bool, may_reload: bool, depth: int = 1
) -> Record:
    stack = Stack(error)
    described = outline(error, stack, with_values=deep)
    wrapper = _wrapper_on(stack)
    fetch = fetching.observe(error, stack) if deep else None
    if wrapper is not None:
        original, fetch = json.loads(getattr(wrapper, _CARRIED))
        described = {
            **original,
            "frames": described["frames"] + original["frames"],
            **_via(wrapper),
        }
    elif (cause := _cause(error)) and depth < LONGEST_CHAIN:
        described["cause"] = _chain(cause, fatal, deep, may_reload, depth + 1)
    if deep and "scene" not in described:
        kept = _scenes.get(_identity(error))
        described["scene"] = kept or examine(described["message"], stack, fetch, may_reload)
    return {**described, "fatal": fatal}


def outline(error: BaseException, stack: Stack, with_values: bool) -> Record:
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    return {
        "type": module + kind.__qualname__,
        "message": _message(error),
        "frames": stack.records(with_values),
        "explicit_cause": error.__cause__ is not None,
    }


def _wrapper_on(stack: Stack) -> Any:
    wrappers = (level.locals.get("self") for level in stack.within("torch._utils", "reraise"))
    return next((wrapper for wrapper in wrappers if _CARRIED in source.stored(wrapper)), None)


def _via(wrapper: ExceptionWrapper) -> Record:
    numbers = [int(word) for word in wrapper.where.split() if word.isdecimal()]
    via = "replica" if "replica" in wrapper.where else "worker"
    return {"via": via, "via_id": numbers[0]} if numbers and "pin" not in wrapper.where else {}


def _cause(error: BaseException) -> BaseException | None:
    return error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _message(error: BaseException) -> str:
    try:
        return str(error)[:LONGEST_MESSAGE]
    except Exception:
        return "<exception str() failed>"


def _identity(error: BaseException) -> Identity:
    """Without a reference to it. A later error at the same address has a later step."""
    return id(error), f"{type(error)} {current_session().progress.events}", _message(error)
