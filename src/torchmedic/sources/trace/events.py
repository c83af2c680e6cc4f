"""Decodes the few fields of a Chrome trace that are used."""

from __future__ import annotations

import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

_Number = Annotated[int, Meta(ge=-(2**62), le=2**62)]  # fits an array of signed 64-bit numbers

# Kineto prints its JSON by hand, and has printed each of these.
_BARE_VALUE = re.compile(rb'(":\s*)(?:-?(?:inf(?:inity)?|nan)|N/A|)(?=\s*[,}])', re.IGNORECASE)
_ESCAPE = re.compile(rb'\\(?:["\\/]|u[0-9a-fA-F]{4})|(\\)')
_NAME = re.compile(rb'("name":\s*")(.*?)(",\s*"(?:pid|ph|cat)")', re.DOTALL)
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)


class Arguments(Struct, frozen=True, gc=False):
    correlation: _Number | None = None  # joins a kernel to the call that launched it
    device: _Number | None = None
    sequence: _Number | None = field(name="Sequence number", default=None)
    index: _Number | None = field(name="Ev Idx", default=None)
    stack: str | list[str] | None = field(name="Call stack", default=None)
    compile_id: str | None = None
    address: int | None = field(name="Addr", default=None)
    bytes: _Number | None = field(name="Bytes", default=None)
    total: _Number | None = field(name="Total Allocated", default=None)
    device_type: int | None = field(name="Device Type", default=None)
    device_id: int | None = field(name="Device Id", default=None)


class TraceEvent(Struct, gc=False):
    """One event of the trace. Its times are microseconds."""

    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = 0.0
    dur: float = 0.0
    args: Arguments | None = None


class DeviceProperties(Struct):
    id: int = 0
    name: str = ""


class Distributed(Struct):
    rank: Annotated[int, Meta(ge=0)] | None = None
    world_size: int | None = None


class TraceHeader(Struct):
    """The trace's metadata, beside its events."""

    devices: list[DeviceProperties] = []
    distributed: Distributed = field(default_factory=Distributed)

    def take(self, key: bytes, value: bytes) -> None:
        try:
            if key == b"deviceProperties":
                self.devices = msgspec.json.decode(value, type=list[DeviceProperties], strict=False)
            elif key == b"distributedInfo":
                self.distributed = msgspec.json.decode(value, type=Distributed, strict=False)
        except UNREADABLE:
            pass  # they only give names to things


UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

decode_many = msgspec.json.Decoder(list[TraceEvent], strict=False).decode
decode_one = msgspec.json.Decoder(TraceEvent, strict=False).decode


def repaired(text: bytes) -> TraceEvent | None:
    """Decodes an event with `inf`, a Windows path, invalid UTF-8 or quotes in its name."""
    text = text.decode(errors="replace").encode().translate(_CONTROLS_TO_SPACES)
    text = _ESCAPE.sub(lambda found: b"/" if found[1] else found[0], text)
    text = _NAME.sub(lambda m: m[1] + re.sub(rb'\\?"', b"'", m[2]) + m[3], text, count=1)
    without_arguments = re.sub(rb'(?s),\s*"args"\s*:.*', b"}", text)
    for attempt in (_BARE_VALUE.sub(rb"\1null", text), without_arguments):
        try:
            return decode_one(attempt)
        except UNREADABLE:
            continue
    return None
