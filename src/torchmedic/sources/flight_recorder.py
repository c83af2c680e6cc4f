"""Reads a dump of torch.distributed's Flight Recorder: one rank's latest collectives."""

from __future__ import annotations

import array
import functools
import operator
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.base import Frame, Origin, deepest_own
from torchmedic.probe.schema.coalesced import complete_members
from torchmedic.probe.schema.positions import (
    MAX_RANKS,
    CollectiveCall,
    Position,
    ProcessGroup,
    RankRange,
    as_rank_ranges,
)
from torchmedic.sources import folders, isolation
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.ownership import brief, is_own, is_probe
from torchmedic.sources.plain_pickle import load_plain
from torchmedic.sources.unreadable import NotALog, read_whole

MAX_DUMP_BYTES = 64 << 20  # 2,000 entries with their stacks take under 10 MB
MAX_PENDING = 64  # a host can run thousands of collectives ahead of its stuck GPU
MAX_FINISHED = 8
MAX_FRAMES = 200
MAX_TENSORS = 16
DEFAULT_GROUP = "0"

_KEYS = (b"pg_config", b"pg_status", b"collective_seq_id", b"profiling_name", b"nccl_comm_state")
_LINE = operator.itemgetter("line")
_SEND_OR_RECV = re.compile(r"(send|recv) \d{1,7}(?:->|<-)(\d{1,7})")
_RANK_IN_NAME = re.compile(r"(?<!\d)(\d{1,6})(?:\.[A-Za-z]\w*)*$")


class _DumpFrame(Struct, frozen=True, gc=False):
    filename: str
    line: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
    name: str = ""


class _DumpEntry(Struct, gc=False):
    process_group: tuple[str, str] | str = ""
    profiling_name: str = ""
    pg_id: int | None = None
    collective_seq_id: int | None = None
    seq_id: int = 0  # before torch 2.4
    is_p2p: bool = False
    state: str = ""
    retired: bool = False
    timeout_ms: int | None = None
    # Converted only for the few entries that are kept.
    input_sizes: Any = ()
    input_dtypes: Any = ()
    frames: Any = ()

    @property
    def group(self) -> str:
        named = self.process_group
        return (named if isinstance(named, str) else named[0]) or str(self.pg_id)

    @property
    def backend(self) -> str:
        return self.profiling_name.rpartition(":")[0]

    @property
    def sequence(self) -> int:
        return self.seq_id if self.collective_seq_id is None else self.collective_seq_id

    @property
    def is_pending(self) -> bool:
        # gloo leaves `state` at "scheduled" for ever; NCCL retires a call that timed out.
        if self.profiling_name.startswith("nccl") and self.state:
            return self.state != "completed"
        return not self.retired and self.state != "completed"


class _GroupConfig(Struct):
    ranks: str | list[int] = ""


class _GroupStatus(Struct):
    last_enqueued_collective: int = -1


class Dump(Struct):
    entries: list[_DumpEntry] = []
    pg_config: dict[str, _GroupConfig] = {}
    pg_status: dict[str, _GroupStatus] = {}


def is_dump(head: bytes) -> bool:
    if head[:1] == b"\x80":
        return any(key in head for key in _KEYS)
    opening = re.match(rb'\s*\{\s*"(?:comm_lib_version|nccl_\w+|entries|pg_\w+|version)"', head)
    return bool(opening) and any(b'"%s"' % key in head for key in _KEYS)


def read_dump(chunks: Iterator[bytes], source: str, options: ReadOptions) -> Evidence:
    data = read_whole(chunks, MAX_DUMP_BYTES, f"{source}: a Flight Recorder dump")
    numbered = _RANK_IN_NAME.search(os.path.basename(source))
    rank = folders.rank_in(source)
    rank = int(numbered[1]) if rank is None and numbered else rank
    if rank is None:
        raise NotALog(f"{source}: a Flight Recorder dump; its name must end in its rank's number")
    what = f"{source}: not a readable Flight Recorder dump"
    return isolation.call(_read, data, source, rank, options.own_packages, what=what)


def _read(data: bytearray, source: str, rank: int, own_packages: tuple[str, ...]) -> Evidence:
    try:
        plain = load_plain(bytes(data)) if data[:1] == b"\x80" else msgspec.json.decode(data)
        complete_members(plain.get("entries", []))
        position = position_in(msgspec.convert(plain, Dump, strict=False), own_packages)
    except (ValueError, TypeError, AttributeError, RecursionError, msgspec.MsgspecError) as error:
        raise NotALog(f"{source}: not a readable Flight Recorder dump: {error}") from None
    return Evidence([replace(position, origin=Origin(source=source, ranks=(rank,)))])


def position_in(dump: Dump, own_packages: tuple[str, ...]) -> Position:
    """Returns the rank's position. Raises msgspec.ValidationError for a malformed entry."""
    # Under "cpu:gloo,cuda:nccl", each backend counts a group's collectives by itself.
    reached: dict[tuple[str, str], int] = {}
    descriptions: dict[str, str] = {}
    for entry in dump.entries:
        group = entry.group
        if not entry.is_p2p:
            counter = group, entry.backend
            reached[counter] = max(entry.sequence, reached.get(counter, 0))
        if not isinstance(entry.process_group, str):
            descriptions[group] = entry.process_group[1]
    pending = [entry for entry in dump.entries if entry.is_pending]
    counters = _unnamed_counters(dump) if len(pending) == len(dump.entries) else {}
    if "0" in counters and DEFAULT_GROUP in dump.pg_config:  # it is the first on every rank
        reached[DEFAULT_GROUP, ""] = counters.pop("0")
    uncounted = descriptions.keys() - {name for name, _ in reached}
    groups = (
        ProcessGroup(
            name=name,
            description=descriptions.get(name, "").replace("undefined", ""),
            members=_members(dump, name),
            reached=reached.get((name, backend)),
            backend=backend,
        )
        for name, backend in sorted({*reached, *((name, "") for name in uncounted)})
    )
    return Position(
        pending=tuple(_call(entry, dump, own_packages) for entry in pending[:MAX_PENDING]),
        finished=_finished_calls(dump, own_packages),
        groups=tuple(groups),
        counters=tuple(counters.values()),
    )


def _unnamed_counters(dump: Dump) -> dict[str, int]:
    """Returns the collective counts of the groups that no entry of the dump belongs to."""
    named = {str(entry.pg_id) for entry in dump.entries}
    return {
        number: status.last_enqueued_collective
        for number, status in dump.pg_status.items()
        if number not in named
    }


def _members(dump: Dump, group: str) -> tuple[RankRange, ...]:
    # gloo describes only one group, under an empty name.
    config = dump.pg_config.get(group) or dump.pg_config.get("" if group == DEFAULT_GROUP else "-")
    if config is None:
        return ()
    ranks = config.ranks
    return _parse_ranks(ranks) if isinstance(ranks, str) else as_rank_ranges(ranks)


@functools.lru_cache(maxsize=256)  # thousands of ranks repeat the same long list
def _parse_ranks(ranks: str) -> tuple[RankRange, ...]:
    return as_rank_ranges(map(int, re.findall(r"\d{1,7}", ranks)[:MAX_RANKS]))


def _finished_calls(dump: Dump, own_packages: tuple[str, ...]) -> tuple[CollectiveCall, ...]:
    """Returns the latest finished collective of each group, operation and call site."""
    kinds: dict[object, CollectiveCall] = {}
    latest: dict[object, _DumpEntry] = {}
    for entry in reversed(dump.entries):
        if not (entry.is_p2p or entry.is_pending):
            latest.setdefault((entry.group, entry.profiling_name, _lines(entry)), entry)
    for entry in latest.values():
        site = deepest_own(_frames(entry, own_packages))
        kind = (entry.group, entry.profiling_name, site)
        if kind not in kinds:
            call, frames = _call(entry, dump, own_packages), (site,) if site else ()
            kinds[kind] = replace(call, frames=frames, timeout_seconds=None, backend="")
            if len(kinds) == MAX_FINISHED:
                break
    return tuple(reversed(kinds.values()))


def _call(entry: _DumpEntry, dump: Dump, own_packages: tuple[str, ...]) -> CollectiveCall:
    backend, _, operation = entry.profiling_name.rpartition(":")
    peer = None
    if p2p := _SEND_OR_RECV.match(operation):
        members = [rank for run in _members(dump, entry.group) for rank in range(*run)]
        operation, peer = p2p[1], next(iter(members[int(p2p[2]) :]), None)
    shapes = msgspec.convert(_first(entry.input_sizes, MAX_TENSORS), tuple[tuple[int, ...], ...])
    dtypes = msgspec.convert(_first(entry.input_dtypes, 1), list[str])
    is_barrier = operation.endswith("barrier")  # NCCL's is "all_reduce_barrier"
    return CollectiveCall(
        operation="barrier" if is_barrier else operation.strip("_")[:60],
        group=entry.group,
        sequence=0 if entry.is_p2p else entry.sequence,
        backend=backend,
        shapes=() if is_barrier else tuple(shape[:MAX_TENSORS] for shape in shapes),
        dtype="" if is_barrier else "".join(dtypes),
        peer=peer,
        timeout_seconds=entry.timeout_ms and min(entry.timeout_ms, 1 << 50) / 1000,
        frames=_frames(entry, own_packages),
    )


def _lines(entry: _DumpEntry) -> bytes:
    """Returns the stack's line numbers, a far cheaper key than the converted frames."""
    try:
        return array.array("q", map(_LINE, _first(entry.frames, MAX_FRAMES))).tobytes()
    except (TypeError, LookupError, OverflowError):
        raise msgspec.ValidationError("a frame has no line") from None


def _first(items: Any, limit: int) -> Any:
    return items[:limit] if isinstance(items, list | tuple) else ()


def _frames(entry: _DumpEntry, own_packages: tuple[str, ...]) -> tuple[Frame, ...]:
    raw = msgspec.convert(_first(entry.frames, MAX_FRAMES), tuple[_DumpFrame, ...])
    return _stack(raw, own_packages)


@functools.lru_cache(maxsize=4096)
def _stack(raw: tuple[_DumpFrame, ...], own_packages: tuple[str, ...]) -> tuple[Frame, ...]:
    return brief(
        Frame(
            file=frame.filename,
            line=frame.line,
            function=frame.name,
            own=is_own(frame.filename[:1000], own_packages),
        )
        for frame in reversed(raw)
        if frame.filename not in ("", "??") and not is_probe(frame.filename)
    )
