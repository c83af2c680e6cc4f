"""Settles which sample made a loader fail. This runs in the process that owns the loader."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import wait
from typing import Any

from ..core import crash_stacks, loaders, sample_cursor
from ..core.batch_fields import field_name
from ..core.loader_state import LoaderState
from ..core.loaders import Loaders
from ..core.session import current_session
from ..introspect import datasets, source
from . import Record, guarded_child
from .fetching import ABSENT, form_at, signature
from .stack import Stack, dumped_frames

RETRIAL_SECONDS = 4.0
DYING_SECONDS = 0.5
OTHERS_TRIED = 24
ODD_SHARE = 0.25  # above this the samples vary by nature, and none is at fault
SLOWER_THAN_OTHERS = 50  # times; less is a slow dataset, not a stuck sample


def feed_on(stack: Stack) -> LoaderState | None:
    levels = stack.within(loaders.LOADER_MODULES, "_next_data", "_process_data")
    return Loaders.current().state_of(levels[0].locals.get("self")) if levels else None


def of_fetch(seen: Record, feed: LoaderState | None, may_reload: bool) -> Record:
    """The scene of an error that `fetching.observe` saw."""
    loading: Record = {
        key: seen[key] for key in ("stage", "worker", "file", "file_bytes") if key in seen
    }
    if feed is None:
        return {"loading": loading}
    indices = datasets.indices_of(feed, feed.ordered.get(None))
    may_reload = (
        may_reload and bool(indices) and guarded_child.available() and feed.source() is not None
    )
    if seen["stage"] == "sample":
        rows, loading["retrial"] = _raising_rows(seen, feed, indices, may_reload)
    elif may_reload and (alone := _failing_alone(seen, feed, indices)):
        (rows, loading["retrial"]), loading["stage"] = alone, "sample"
    else:
        rows, loading["oddity"] = _odd_rows(seen, feed, indices, may_reload)
    guilty = _named(rows, seen, feed, indices)
    if loading["stage"] == "sample":
        observed = _named(rows if seen.get("row") is None else [seen["row"]], seen, feed, indices)
        loading["sample"] = next(iter(observed), None)
    about = indices[rows[0]] if rows and indices else next(iter(indices), None)
    batch = {
        "loader": datasets.loader_record(feed, about),
        "number": seen["batch"] or 0,
        "size": len(indices) or len(seen.get("forms", ())) or None,
        "samples": datasets.sample_ids(feed, indices),
    }
    return {"loading": loading, "batch": batch, "guilty": guilty}


def _named(rows: list[int], seen: Record, feed: LoaderState, indices: list[Any]) -> list[Any]:
    if not feed.iterable:
        chosen = [indices[row] for row in rows if row < len(indices)]
        return datasets.sample_ids(feed, chosen, beside=next(iter(chosen), None))
    if seen.get("key") and rows:
        return [seen["key"]]
    if seen["batch"] is None:
        return []
    return datasets.positions(feed, seen["worker"], seen["batch"], rows)


def _odd_rows(
    seen: Record, feed: LoaderState, indices: list[Any], may_reload: bool
) -> tuple[list[int], Record | None]:
    if "forms" not in seen:
        return [], None
    path, forms = None if seen["path"] is None else tuple(seen["path"]), seen["forms"]

    def work() -> Iterator[str]:
        for index in datasets.spread(feed, OTHERS_TRIED):
            if index not in indices:
                yield form_at(_load(feed, index), path)

    others = guarded_child.in_child(work, RETRIAL_SECONDS).answers if may_reload else []
    counts = Counter([*forms, *others])
    (usual, usual_count), *odd = counts.most_common()
    compared = len(forms) + len(others)
    oddity = {
        "field": field_name(path or ()),
        "usual": usual,
        "usual_count": usual_count,
        "odd": [form for form, _ in odd],
        "compared": compared,
    }
    rare = compared - usual_count <= ODD_SHARE * compared
    return [row for row, form in enumerate(forms) if rare and form != usual], oddity


def _failing_alone(
    seen: Record, feed: LoaderState, indices: list[Any]
) -> tuple[list[int], Record | None] | None:
    """A collate function that tokenizes or decodes may fail on one sample, whatever the others."""
    if feed.keeps_order or not feed.batched or {"None", ABSENT} & set(seen.get("forms", ())):
        return None
    rows, retrial = _raising_rows(seen, feed, indices, may_reload=True)
    return (rows, retrial) if rows else None


def _raising_rows(
    seen: Record, feed: LoaderState, indices: list[Any], may_reload: bool
) -> tuple[list[int], Record | None]:
    observed = [] if seen.get("row") is None else [seen["row"]]
    suspects = observed or list(range(len(indices)))
    if not may_reload:
        return observed, None

    def work() -> Iterator[list[str] | None]:
        others = [index for index in datasets.spread(feed, OTHERS_TRIED) if index not in indices]
        for index in [*(indices[row] for row in suspects), *others]:
            yield _raised_by(feed, index, collated=seen["stage"] == "collate")

    answers = guarded_child.in_child(work, RETRIAL_SECONDS).answers
    ours, theirs = answers[: len(suspects)], answers[len(suspects) :]
    error = seen["error"]
    if len(ours) < len(suspects) or not all(_is_same(each, error) for each in ours if each):
        return observed, None  # the child lacks something that the loader had
    rows = [row for row, raised in zip(suspects, ours, strict=True) if raised]
    retrial = {
        "result": "raises" if rows else "loads",
        "others_tried": len(theirs),
        "others_failed": sum(_is_same(each, error) for each in theirs if each),
    }
    return [] if theirs and all(theirs) else rows, retrial


def _is_same(one: list[str], other: list[str]) -> bool:
    """Of one type, and with the same line or the same message."""
    return one[0] == other[0] and (one[1] == other[1] or one[2] == other[2] != "")


def dead_worker(message: str, stack: Stack) -> int | None:
    """The pid of the worker whose death this error reports."""
    if named := re.match(r"DataLoader worker \(pid(?:\(s\))? (\d+)", message):
        return int(named[1])
    # A worker that dies with a batch in the queue breaks the handing over of its tensors.
    if stack.within("torch.multiprocessing.reductions", "rebuild_storage_fd"):
        for level in stack.within(loaders.LOADER_MODULES, "_try_get_data"):
            workers = source.attribute(level.locals.get("self"), "_workers")
            ended = wait([worker.sentinel for worker in workers], DYING_SECONDS)
            return next((worker.pid for worker in workers if worker.sentinel in ended), None)
    return None


def of_dead_worker(pid: int, may_reload: bool) -> Record:
    """The scene of a worker that ended without an exception."""
    feed = next((feed for feed in reversed(Loaders.current().recent) if pid in feed.pids), None)
    if feed is None or (state := sample_cursor.last_state(pid)) is None:
        return {}
    stage, index, cpu_limit = state
    loading: Record = {
        "stage": {sample_cursor.LOADING: "sample", sample_cursor.COLLATING: "collate"}.get(
            stage, "idle"
        ),
        "worker": feed.pids.index(pid),
        "sample": None if index is None else next(iter(datasets.sample_ids(feed, [index])), None),
        "worker_died": True,
        "exit_status": _exit_status(pid),
        "cpu_limit": cpu_limit,
        "frames": dumped_frames(
            current_session().writer.read(crash_stacks.CRASH, pid).decode(errors="replace")
        ),
    }
    guilty = []
    if loading["sample"] is not None and may_reload and guarded_child.available():
        loading["retrial"], frames = _retry_fatal(feed, index)
        loading["frames"] = loading["frames"] or frames
        if loading["retrial"] and loading["retrial"]["result"] != "loads":
            guilty = [loading["sample"]]
    batch = {"loader": datasets.loader_record(feed, index), "number": 0}
    return {"loading": loading, "batch": batch, "guilty": guilty}


def _exit_status(pid: int) -> int | None:
    """The worker is left unreaped, for torch to find."""
    try:
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (AttributeError, ChildProcessError):  # not on this system, or already reaped
        return None
    return ended and ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1)


def _retry_fatal(feed: LoaderState, suspect: Any) -> tuple[Record | None, list[Record]]:
    """Others go first: if they do not load in the child either, the suspect proves nothing."""

    def work() -> Iterator[Any]:
        others = [index for index in datasets.spread(feed, 3) if index != suspect][:2]
        yield len(others)
        for index in (*others, suspect):
            start = time.monotonic()
            yield _raised_by(feed, index), time.monotonic() - start

    answers, ending, frames = guarded_child.in_child(work, RETRIAL_SECONDS)
    if ending == "blocked" or not answers:
        return None, []
    others, *answers = answers
    if len(answers) < others or any(raised for raised, _ in answers):
        return None, []
    slowest = max((seconds for _, seconds in answers[:others]), default=0.0)
    if ending == "hangs" and slowest * SLOWER_THAN_OTHERS > RETRIAL_SECONDS:
        return None, []
    result = "loads" if len(answers) > others else ending
    return {"result": result, "seconds": RETRIAL_SECONDS, "others_tried": others}, frames


def _load(feed: LoaderState, index: Any) -> Any:
    return datasets.load((feed.source() or [None])[0], index)


def _raised_by(feed: LoaderState, index: Any, collated: bool = False) -> list[str] | None:
    try:
        sample = _load(feed, index)
        if collated and (origin := feed.source()):
            origin[1]([sample])
    except Exception as error:
        return signature(error)
    return None
