"""Files that cannot be read, and what to tell their owner."""

from __future__ import annotations

from collections.abc import Iterable

from torchmedic.model.errors import TorchmedicError
from torchmedic.sources.text.blocks import SNIFF_BYTES

MAX_CONTROL_BYTES = 0.04  # random bytes have 0.1

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a checkpoint, not a log; unpack it if it holds logs",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; use `zstdcat FILE | torchmedic explain -`",
    b"\x89PNG": "an image; torchmedic needs the log as text",
    b"\xff\xd8\xff": "an image; torchmedic needs the log as text",
    b"%PDF-": "a PDF; torchmedic needs the log as text",
    b"\x7fELF": "a program or a core dump, not a log",
    **{b"\x80%c" % protocol: "a pickle, not a log" for protocol in range(2, 6)},
}
_CONTROLS = bytes({*range(1, 32), 127} - set(b"\a\b\t\n\v\f\r\x1b"))


class NotALog(TorchmedicError):
    """Fatal for a file that was named alone; among others, that file is passed over."""


class Empty(NotALog):
    pass


def refuse_other_formats(head: bytes, source: str) -> None:
    for mark, what in _OTHER_FORMATS.items():
        if head.startswith(mark):
            raise NotALog(f"{source}: {what}")
    if head[257:262] == b"ustar":
        raise NotALog(f"{source}: a tar archive; unpack it and name the folder")


def refuse_binary(head: bytes, source: str) -> None:
    """`head` is UTF-8. Zero bytes alone prove nothing: a rotated log may start with a hole."""
    sample = head.lstrip(b"\0")[: 4 * SNIFF_BYTES].replace(b"\0", b"")
    controls = len(sample) - len(sample.translate(None, _CONTROLS))
    torn = sample.decode(errors="replace").count("\ufffd")
    unbroken = b"\n" not in sample and b" " not in sample
    if controls > len(sample) * MAX_CONTROL_BYTES or (unbroken and torn > len(sample) // 4):
        raise NotALog(f"{source}: binary data, not a log")


def read_whole(chunks: Iterable[bytes], most_bytes: int, refusal: str) -> bytearray:
    """For a format that cannot be read a piece at a time."""
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > most_bytes:
            raise NotALog(refusal)
    return data
