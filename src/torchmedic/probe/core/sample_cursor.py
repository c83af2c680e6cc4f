"""Follows which sample is being loaded. A worker also leaves that on disk, in case it is killed.

This rests on torch's private fetchers, and on how webdataset's `to_tuple` reads a sample.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from numbers import Integral
from typing import Any

from torch.utils.data import Subset, get_worker_info
from torch.utils.data._utils import fetch

from .loader_state import LoaderState
from .session import current_session
from .side_table import SideTable
from .watcher import Watcher
from .writer import InPlaceFile

# A worker's trail: its state, then its CPU limit, then the keys of its latest batches.
STATUS_FILE = "trail"
KEYS_AT, KEY_SLOT_BYTES, KEY_SLOTS = 64, 16384, 16
IDLE, LOADING, COLLATING = b"i", b"s", b"c"
UNKNOWN = -1
# The stages that may follow `to_tuple` and still leave its samples in their order.
_KEEP_ORDER = {"_map", "_map_tuple", "_batched"}

Args = tuple[Any, ...]


class Cursor:
    """Where one fetcher stands."""

    def __init__(self, dataset: Any) -> None:
        self.row: int | None = None  # within the batch
        self.batches = 0  # finished
        self.trail = _open_trail() if get_worker_info() else None
        self.one_by_one = loads_one_by_one(dataset)
        self.keyed = _to_tuple_keeps_order(dataset)
        self.stream_batch = _stream_batch_size(dataset) if self.keyed else None
        self.read_ahead: list[str] = []  # keys that belong to the next batch

    def mark(self, stage: bytes, index: Any = UNKNOWN) -> None:
        if self.trail:
            whole = type(index) is int or isinstance(index, Integral)
            self.trail.write(b"%b %29d\n" % (stage, index if whole else UNKNOWN))


class _Followed(list[Any]):
    """A batch's indices that note which of them is being read. Only torch's own code sees it."""

    __slots__ = ("cursor",)
    cursor: Cursor

    def __iter__(self) -> Iterator[Any]:
        cursor = self.cursor
        for cursor.row, index in enumerate(super().__iter__()):
            if cursor.trail:
                cursor.mark(LOADING, index)
            yield index
        cursor.mark(COLLATING)


cursors: SideTable[Cursor] = SideTable()
_keys: list[str] = []  # those that `to_tuple` has dropped during this fetch
_trail: InPlaceFile | None = None
_watching_keys = False


def install(watcher: Watcher) -> None:
    def constructed(args: Args, _: None) -> None:
        global _watching_keys
        if get_worker_info() and _trail is None:  # elsewhere the traceback shows the index
            mapped = fetch._MapDatasetFetcher
            watcher.wrap(mapped, "fetch", before=_fetching_indices, after=_fetched)
        cursor = Cursor(args[0].dataset)
        cursors.put(args[0], cursor)
        if cursor.keyed and not _watching_keys:
            _watching_keys = True
            watcher.wrap(sys.modules["webdataset.filters"], "getfirst", after=_key_read)

    watcher.wrap(fetch._BaseDatasetFetcher, "__init__", after=constructed)
    watcher.wrap(fetch._IterableDatasetFetcher, "fetch", before=_fetching_next, after=_fetched)


def _fetching_indices(args: Args, _: object) -> Args | None:
    fetcher, indices = args
    if (cursor := cursors.get(fetcher)) is None:
        return None
    cursor.row = None
    if not (fetcher.auto_collation and cursor.one_by_one and type(indices) is list):
        cursor.mark(LOADING, indices)
        return None
    followed = _Followed(indices)
    followed.cursor = cursor
    return fetcher, followed


def _fetching_next(args: Args, _: object) -> None:
    _keys.clear()
    if cursor := cursors.get(args[0]):
        _keys.extend(cursor.read_ahead)
        cursor.mark(LOADING)


def _fetched(args: Args, _: object) -> None:
    if (cursor := cursors.get(args[0])) is None:
        return
    if cursor.trail:
        cursor.mark(IDLE)
    if size := cursor.stream_batch:
        # `batched` hands on a batch only once it has read the first sample of the next.
        cursor.read_ahead = _keys[-1:] if len(_keys) > size else []
        del _keys[size if len(_keys) <= size + 1 and not args[0].auto_collation else 0 :]
    if not cursor.keyed:
        _keys.clear()
    elif cursor.trail and len(line := json.dumps([cursor.batches, _keys])) < KEY_SLOT_BYTES:
        cursor.trail.write(line.encode() + b"\n", _key_slot(cursor.batches))
    cursor.batches += 1


def _key_read(args: Args, _: object) -> None:
    callers = (sys._getframe(2).f_code.co_name, sys._getframe(3).f_code.co_name)
    if "_to_tuple" in callers and len(_keys) < KEY_SLOT_BYTES:
        key = str(args[0].get("__key__"))
        if not _keys or _keys[-1] != key:  # it is called for each field
            _keys.append(key)


def keys_just_read() -> list[str]:
    """Those of the batch that this process has just fetched."""
    return list(_keys)


def keys_of_latest(feed: LoaderState, number: int) -> list[str] | None:
    """The keys of the batch that is being delivered, which has this number among its worker's."""
    if not feed.workers:
        return keys_just_read() or None
    if feed.worker is None or "webdataset" not in sys.modules:
        return None
    slot = current_session().writer.read(
        STATUS_FILE, feed.pids[feed.worker], _key_slot(number), KEY_SLOT_BYTES
    )
    line = slot.partition(b"\n")[0]
    return json.loads(line)[1] if line.startswith(b"[%d," % number) else None


def last_state(pid: int) -> tuple[bytes, int | None, int | None] | None:
    """A worker's stage, the index that it was loading, and its CPU limit in seconds."""
    words = current_session().writer.read(STATUS_FILE, pid, 0, KEYS_AT).strip(b"\0").split()
    if len(words) != 3:
        return None
    index, limit = (None if int(word) == UNKNOWN else int(word) for word in words[1:])
    return words[0], index, limit


def _key_slot(batch: int) -> int:
    return KEYS_AT + batch % KEY_SLOTS * KEY_SLOT_BYTES


def _open_trail() -> InPlaceFile:
    global _trail
    if _trail is None:
        _trail = current_session().writer.open_in_place(STATUS_FILE)
        _trail.write(b"%b %29d\n%d\n" % (IDLE, UNKNOWN, _cpu_limit()))
    return _trail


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


def _stream_batch_size(dataset: Any) -> int | None:
    for stage in dataset.pipeline[::-1]:
        if getattr(getattr(stage, "f", None), "__name__", "") == "_batched":
            return int(stage.args[0] if stage.args else stage.kw.get("batchsize", 20))
    return None


def _to_tuple_keeps_order(dataset: Any) -> bool:
    library = sys.modules.get("webdataset")
    if library is None or not isinstance(dataset, library.DataPipeline):
        return False
    stages = [getattr(getattr(stage, "f", None), "__name__", "") for stage in dataset.pipeline]
    return "_to_tuple" in stages and set(stages[stages.index("_to_tuple") + 1 :]) <= _KEEP_ORDER
