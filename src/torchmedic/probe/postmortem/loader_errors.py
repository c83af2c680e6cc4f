"""Settles which sample made a loader fail. This runs in the process that owns the loader."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from ..core import sample_cursor
from ..core.batch_fields import field_name
from ..core.loader_state import LoaderState
from ..core.loaders import LOADER_MODULES, Loaders
from ..introspect import datasets, source
from ..schema.base import Frame
from ..schema.error_context import (
    Batch,
    CollateDifference,
    ErrorContext,
    LoadFailure,
    ReloadResult,
    SampleId,
)
from . import guarded_child
from .fetch_state import ABSENT, FetchState, Signature, form_at, signature
from .stack import Stack, crash_frames

RELOAD_SECONDS = 4.0
DYING_SECONDS = 0.5
OTHERS_TRIED = 24
MAX_ODD_SHARE = 0.25  # above this the samples vary by nature, and none is at fault


def examine_fetch(fetch: FetchState, stack: Stack, may_reload: bool) -> ErrorContext:
    """The context of an error that was raised while a batch was loaded or collated."""
    frames = stack.within(LOADER_MODULES, "_next_data", "_process_data")
    loader = Loaders.current().state_of(frames[0].locals.get("self")) if frames else None
    if loader is None:
        return ErrorContext(loading=fetch.failure)
    return _FailedBatch(fetch, loader, may_reload).context()


def compare_forms(
    field: str, counts: Counter[str], max_forms: int | None = None
) -> tuple[CollateDifference, bool]:
    """Also returns whether the odd forms are so rare that their samples are at fault."""
    (usual, usual_count), *others = counts.most_common(max_forms)
    odd, compared = tuple(form for form, _ in others), counts.total()
    difference = CollateDifference(
        field=field, usual=usual, usual_count=usual_count, odd=odd, compared=compared
    )
    return difference, compared - usual_count <= MAX_ODD_SHARE * compared


class _FailedBatch:
    def __init__(self, fetch: FetchState, loader: LoaderState, may_reload: bool) -> None:
        self._fetch, self._loader = fetch, loader
        self._indices = datasets.indices_of(loader, loader.ordered.get(None))
        self._may_reload = bool(
            may_reload and self._indices and guarded_child.is_available() and loader.source()
        )

    def context(self) -> ErrorContext:
        fetch, loader, indices = self._fetch, self._loader, self._indices
        in_sample = fetch.failure.stage == "sample"
        rows, reload = self._raising_rows() if in_sample or self._may_fail_alone() else ([], None)
        if in_sample or rows:
            sample = next(iter(self._ids(rows if fetch.row is None else [fetch.row])), None)
            failure = replace(fetch.failure, stage="sample", reloaded=reload, sample=sample)
        else:
            rows, difference = self._odd_rows()
            failure = replace(fetch.failure, difference=difference)
        about = indices[rows[0] if rows else 0] if indices else None
        batch = Batch(
            loader=datasets.loader_record(loader, about),
            number=fetch.batch or 0,
            size=len(indices) or len(fetch.forms) or None,
            samples=tuple(datasets.sample_ids(loader, indices)),
        )
        return ErrorContext(loading=failure, batch=batch, bad_samples=tuple(self._ids(rows)))

    def _may_fail_alone(self) -> bool:
        """A collate function that tokenizes or decodes may fail on one sample by itself."""
        has_own_collate = self._loader.batched and not self._loader.keeps_order
        return self._may_reload and has_own_collate and not {"None", ABSENT} & {*self._fetch.forms}

    def _ids(self, rows: list[int]) -> list[SampleId]:
        fetch, loader = self._fetch, self._loader
        if not loader.iterable:
            chosen = [self._indices[row] for row in rows if row < len(self._indices)]
            return datasets.sample_ids(loader, chosen, beside=next(iter(chosen), None))
        if fetch.key and rows:
            return [fetch.key]
        if fetch.batch is None:
            return []
        return datasets.positions(loader, fetch.failure.worker, fetch.batch, rows)

    def _other_indices(self) -> list[int]:
        return [n for n in datasets.spread(self._loader, OTHERS_TRIED) if n not in self._indices]

    def _odd_rows(self) -> tuple[list[int], CollateDifference | None]:
        path, forms = self._fetch.path, self._fetch.forms
        if not forms:
            return [], None

        def work() -> Iterator[str]:
            for index in self._other_indices():
                yield form_at(_load(self._loader, index), path)

        others = guarded_child.in_child(work, RELOAD_SECONDS).answers if self._may_reload else []
        found, is_rare = compare_forms(field_name(path or ()), Counter([*forms, *others]))
        return [row for row, form in enumerate(forms) if is_rare and form != found.usual], found

    def _raising_rows(self) -> tuple[list[int], ReloadResult | None]:
        fetch = self._fetch
        observed = [] if fetch.row is None else [fetch.row]
        suspects = observed or list(range(len(self._indices)))
        if not self._may_reload:
            return observed, None

        def work() -> Iterator[Signature | None]:
            for index in [*(self._indices[row] for row in suspects), *self._other_indices()]:
                yield _raised_by(self._loader, index, collated=fetch.failure.stage == "collate")

        answers = guarded_child.in_child(work, RELOAD_SECONDS).answers
        ours, others = answers[: len(suspects)], answers[len(suspects) :]
        if len(ours) < len(suspects) or not all(_is_same(e, fetch.error) for e in ours if e):
            return observed, None  # the child lacks something that the loader had
        rows = [row for row, raised in zip(suspects, ours, strict=True) if raised]
        return [] if others and all(others) else rows, ReloadResult(
            result="raises" if rows else "loads",
            others_tried=len(others),
            others_failed=sum(_is_same(each, fetch.error) for each in others if each),
        )


def _is_same(one: Signature, other: Signature) -> bool:
    """Whether two errors are of one type, and have the same line or the same message."""
    return one[0] == other[0] and (one[1] == other[1] or one[2] == other[2] != "")


def dead_worker(message: str, stack: Stack) -> int | None:
    """The pid of the worker whose death this error reports."""
    if named := re.match(r"DataLoader worker \(pid(?:\(s\))? (\d+)", message):
        return int(named[1])
    # A worker that dies with a batch in the queue breaks the handing over of its tensors.
    if stack.within("torch.multiprocessing.reductions", "rebuild_storage_fd"):
        for frame in stack.within(LOADER_MODULES, "_try_get_data"):
            workers = source.attribute(frame.locals.get("self"), "_workers")
            ended = wait([worker.sentinel for worker in workers], DYING_SECONDS)
            return next((worker.pid for worker in workers if worker.sentinel in ended), None)
    return None


def examine_dead_worker(pid: int, may_reload: bool) -> ErrorContext:
    """The context of a worker that ended without an exception."""
    loader = next((each for each in reversed(Loaders.current().recent) if pid in each.pids), None)
    if loader is None or (status := sample_cursor.worker_status(pid)) is None:
        return ErrorContext()
    stage, index, cpu_limit = status
    ids = () if index is None else tuple(datasets.sample_ids(loader, [index]))
    failure = LoadFailure(
        stage=stage,
        worker=loader.pids.index(pid),
        sample=next(iter(ids), None),
        worker_died=True,
        exit_status=_exit_status(pid),
        cpu_limit=cpu_limit,
        frames=crash_frames(pid),
    )
    if ids and may_reload and guarded_child.is_available():
        reload, frames = _reload_fatal(loader, index)
        failure = replace(failure, reloaded=reload, frames=failure.frames or frames)
    is_confirmed = failure.reloaded and failure.reloaded.result != "loads"
    batch = Batch(loader=datasets.loader_record(loader, index), number=0)
    return ErrorContext(loading=failure, batch=batch, bad_samples=ids if is_confirmed else ())


def _exit_status(pid: int) -> int | None:
    """The worker is left unreaped, for torch to find."""
    try:
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (AttributeError, ChildProcessError):  # not on this system, or already reaped
        return None
    return ended and ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1)


def _reload_fatal(
    loader: LoaderState, suspect: Any
) -> tuple[ReloadResult | None, tuple[Frame, ...]]:
    """Others go first: if they do not load in the child either, the suspect proves nothing."""

    def work() -> Iterator[Any]:
        others = [index for index in datasets.spread(loader, 3) if index != suspect][:2]
        yield len(others)
        for index in (*others, suspect):
            start = time.monotonic()
            yield _raised_by(loader, index), time.monotonic() - start

    answers, ending, frames = guarded_child.in_child(work, RELOAD_SECONDS)
    if ending == "blocked" or not answers:
        return None, ()
    others, *answers = answers
    if len(answers) < others or any(raised for raised, _ in answers):
        return None, ()
    slowest = max((seconds for _, seconds in answers[:others]), default=0.0)
    if ending == "hangs" and not guarded_child.is_stuck(RELOAD_SECONDS, usual_seconds=slowest):
        return None, ()
    ending = "dies" if ending == "finishes" else ending  # with no answer: it raised SystemExit
    return ReloadResult(
        result="loads" if len(answers) > others else ending,
        seconds=RELOAD_SECONDS,
        others_tried=others,
    ), frames


def _load(loader: LoaderState, index: Any) -> Any:
    return datasets.load((loader.source() or [None])[0], index)


def _raised_by(loader: LoaderState, index: Any, collated: bool = False) -> Signature | None:
    try:
        sample = _load(loader, index)
        if collated and (held := loader.source()):
            held[1]([sample])
    except Exception as error:
        return signature(error)
    return None
