"""The forms that a snapshot has had since torch 1.13, and one device's part of it."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

ALIVE = "active_allocated"
ROUNDING = 512  # the allocator hands out multiples of this

Amount = Annotated[int, Meta(ge=0, le=2**63 - 1)]  # bytes or microseconds, in torch's 64 bits


class Block(Struct, gc=False):
    size: Amount
    state: str
    address: int
    frames: Any = ()


class Segment(Struct, gc=False):
    address: int
    total_size: Amount
    blocks: list[Block]
    device: int = 0
    is_expandable: bool = False


class Entry(Struct, gc=False):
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
    segments: list[Segment]
    device_traces: list[list[Entry]] = []
    external_annotations: list[Annotation] = []


class Device(NamedTuple):
    name: str
    segments: list[Segment]
    trace: list[Entry]
    annotations: list[Annotation]


def devices_in(plain: Any) -> list[Device]:
    """Those that were used. Raises msgspec.ValidationError for another form."""
    plain = {"segments": plain} if isinstance(plain, list) else plain
    snapshot = msgspec.convert(plain, _Snapshot)
    traces = {number: trace for number, trace in enumerate(snapshot.device_traces) if trace}
    segments: dict[int, list[Segment]] = {}
    for segment in snapshot.segments:
        segments.setdefault(segment.device, []).append(segment)
    return [
        Device(
            f"cuda:{number}",
            segments.get(number, []),
            traces.get(number, []),
            [each for each in snapshot.external_annotations if each.device == number],
        )
        for number in sorted({*segments, *traces})
    ]
