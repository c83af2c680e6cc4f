"""Follows which sample is being loaded. A worker also leaves that on disk, in case it is killed.

This rests on torch's private fetchers.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any

from torch.utils.data import Subset, get_worker_info
from torch.utils.data._utils import fetch

from . import events, integration
from .events import Args
from .loader_state import LoaderState
from .session import SessionState, current_session
from .side_table import SideTable
from .watcher import Watcher
from .writer import InPlaceFile

if TYPE_CHECKING:
    from ..schema.error_context import LoadStage

# A worker's status: its stage and index, then its CPU limit, then the keys of its latest batches.
STATUS_FILE = "scratch"
KEYS_AT, KEY_SLOT_BYTES, KEY_SLOTS = 64, 16384, 16
IDLE, LOADING, COLLATING = b"i", b"s", b"c"
_STAGES: dict[bytes, LoadStage] = {LOADING: "sample", COLLATING: "collate"}
UNKNOWN = -1


class Cursor:
    """Where one fetcher stands."""

    def __init__(self, dataset: Any, status: InPlaceFile | None, keys: list[str]) -> None:
        self.row: int | None = None  # within the batch
        self.batches = 0  # finished
        self.status = status  # only in a worker
        self.one_by_one = loads_one_by_one(dataset)
        self.stream_batch = integration.ask(lambda each: each.follow_keys(dataset, keys))
        self.has_keys = self.stream_batch is not None
        self.read_ahead: list[str] = []  # keys that belong to the next batch

    def mark(self, stage: bytes, index: Any = UNKNOWN) -> None:
        if self.status:
            whole = type(index) is int or isinstance(index, Integral)
            self.status.write(b"%b %29d\n" % (stage, index if whole else UNKNOWN))


class _TrackedIndices(list[Any]):
    """A batch's indices that note which of them is being read. Only torch's own code sees it."""

    __slots__ = ("cursor",)
    cursor: Cursor

    def __iter__(self) -> Iterator[Any]:
        cursor = self.cursor
        for cursor.row, index in enumerate(super().__iter__()):
            if cursor.status:
                cursor.mark(LOADING, index)
            yield index
        cursor.mark(COLLATING)


def install(watcher: Watcher) -> None:
    SampleCursors.current().install(watcher)


class SampleCursors(SessionState):
    def __init__(self) -> None:
        self.by_fetcher: SideTable[Cursor] = SideTable()
        self.keys: list[str] = []  # of the samples in this process's last fetch
        self._status: InPlaceFile | None = None

    def install(self, watcher: Watcher) -> None:
        self._watcher = watcher
        watcher.subscribe(events.fetcher_built, self._fetcher_built)
        streaming = fetch._IterableDatasetFetcher
        watcher.wrap(streaming, "fetch", before=self._fetching_next, after=self._fetched)

    def _fetcher_built(self, fetcher: Any) -> None:
        watcher = self._watcher
        if get_worker_info() and self._status is None:  # elsewhere the traceback shows the index
            mapped = fetch._MapDatasetFetcher
            watcher.wrap(mapped, "fetch", before=self._fetching_indices, after=self._fetched)
            self._status = watcher.session.writer.open_in_place(STATUS_FILE)
            self._status.write(b"%b %29d\n%d\n" % (IDLE, UNKNOWN, _cpu_limit()))
        self.by_fetcher.put(fetcher, Cursor(fetcher.dataset, self._status, self.keys))

    def _fetching_indices(self, args: Args, _: object) -> Args | None:
        fetcher, indices = args
        if (cursor := self.by_fetcher.get(fetcher)) is None:
            return None
        cursor.row = None
        if not (fetcher.auto_collation and cursor.one_by_one and type(indices) is list):
            cursor.mark(LOADING, indices)
            return None
        tracked = _TrackedIndices(indices)
        tracked.cursor = cursor
        return fetcher, tracked

    def _fetching_next(self, args: Args, _: object) -> None:
        self.keys.clear()
        if cursor := self.by_fetcher.get(args[0]):
            self.keys += cursor.read_ahead
            cursor.mark(LOADING)

    def _fetched(self, args: Args, _: object) -> None:
        if (cursor := self.by_fetcher.get(args[0])) is None:
            return
        keys = self.keys
        if cursor.status:
            cursor.mark(IDLE)
        if size := cursor.stream_batch:
            # The dataset hands on a batch only once it has read the first sample of the next.
            cursor.read_ahead = keys[-1:] if len(keys) > size else []
            del keys[size if len(keys) <= size + 1 and not args[0].auto_collation else 0 :]
        if not cursor.has_keys:
            keys.clear()
        elif cursor.status and len(line := json.dumps([cursor.batches, keys])) < KEY_SLOT_BYTES:
            cursor.status.write(line.encode() + b"\n", _key_slot(cursor.batches))
        cursor.batches += 1


def keys_of_latest(loader: LoaderState, number: int) -> list[str] | None:
    """The keys of the batch that is being delivered, which has this number among its worker's."""
    if not loader.workers:
        return list(SampleCursors.current().keys) or None
    if loader.worker is None or not loader.has_keys:
        return None
    pid, writer = loader.pids[loader.worker], current_session().writer
    line = writer.read(STATUS_FILE, pid, _key_slot(number), KEY_SLOT_BYTES).partition(b"\n")[0]
    return json.loads(line)[1] if line.startswith(b"[%d," % number) else None


def worker_status(pid: int) -> tuple[LoadStage, int | None, int | None] | None:
    """A worker's stage, the index that it was loading, and its CPU limit in seconds."""
    words = current_session().writer.read(STATUS_FILE, pid, 0, KEYS_AT).strip(b"\0").split()
    if len(words) != 3:
        return None
    index, limit = (None if int(word) == UNKNOWN else int(word) for word in words[1:])
    return _STAGES.get(words[0], "idle"), index, limit


def _key_slot(batch: int) -> int:
    return KEYS_AT + batch % KEY_SLOTS * KEY_SLOT_BYTES


def _cpu_limit() -> int:
    if sys.platform == "win32":
        return UNKNOWN
    import resource

    limit = resource.getrlimit(resource.RLIMIT_CPU)[0]
    return UNKNOWN if limit == resource.RLIM_INFINITY else limit


def loads_one_by_one(dataset: Any) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    # A wrapper may hand on its inner dataset's `__getitems__` through `__getattr__`.
    return not hasattr(type(dataset), "__getitems__") and not hasattr(type(dataset), "__getattr__")
