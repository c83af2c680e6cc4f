"""The schema of a CUDA memory snapshot, split by device."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

ALIVE = "active_allocated"
ROUNDING = 512  # the allocator hands out multiples of this

Amount = Annotated[int, Meta(ge=0, le=2**63 - 1)]  # bytes or microseconds, in torch's 64 bits


class _BlockHistory(Struct, gc=False):
    frames: Any = ()


class SegmentBlock(Struct, gc=False):
    size: Amount
    state: str
    address: int = -1  # before torch 2.1 blocks only follow each other
    frames: Any = ()
    history: list[_BlockHistory] = []  # where the frames were before torch 2.1


class MemorySegment(Struct, gc=False):
    address: int
    total_size: Amount
    blocks: list[SegmentBlock]
    device: int = 0
    is_expandable: bool = False


class TraceEntry(Struct, gc=False):
    action: str
    addr: int = 0
    size: Amount = 0
    time_us: Amount | None = None  # from torch 2.2
    device_free: Amount | None = None
    frames: Any = ()


class Annotation(Struct, gc=False):
    name: str = ""
    stage: str = ""
    device: int = 0
    time_us: Amount = 0


class _Snapshot(Struct):
    segments: list[MemorySegment]
    device_traces: list[list[TraceEntry]] = []
    external_annotations: list[Annotation] = []


class DeviceData(NamedTuple):
    name: str
    segments: list[MemorySegment]
    trace: list[TraceEntry]
    annotations: list[Annotation]


def devices_in(plain: Any) -> list[DeviceData]:
    """Returns the devices that were used. Raises msgspec.ValidationError for malformed data."""
    plain = {"segments": plain} if isinstance(plain, list) else plain
    snapshot = msgspec.convert(plain, _Snapshot)
    traces = {number: trace for number, trace in enumerate(snapshot.device_traces) if trace}
    segments: dict[int, list[MemorySegment]] = {}
    for segment in snapshot.segments:
        segments.setdefault(segment.device, []).append(segment)
        address = segment.address
        for block in segment.blocks:
            block.address = address if block.address < 0 else block.address
            block.frames = block.frames or (block.history[0].frames if block.history else ())
            address += block.size
    return [
        DeviceData(
            f"cuda:{number}",
            segments.get(number, []),
            traces.get(number, []),
            [each for each in snapshot.external_annotations if each.device == number],
        )
        for number in sorted({*segments, *traces})
    ]
