"""Refuses files that cannot be read, with a message that says what they are."""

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
    """A file cannot be read. It is fatal if that is the only file; otherwise it is skipped."""


class EmptyFile(NotALog):
    pass


def refuse_other_formats(head: bytes, source: str) -> None:
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise NotALog(f"{source}: {what}")
    if head[257:262] == b"ustar":
        raise NotALog(f"{source}: a tar archive; unpack it and name the folder")


def refuse_binary(head: bytes, source: str) -> None:
    """Raises for binary data. Zero bytes do not count: a rotated log may start with a hole."""
    sample = head.lstrip(b"\0")[: 4 * SNIFF_BYTES].replace(b"\0", b"")
    controls = len(sample) - len(sample.translate(None, _CONTROLS))
    invalid = sample.decode(errors="replace").count("\ufffd")
    unbroken = b"\n" not in sample and b" " not in sample
    if controls > len(sample) * MAX_CONTROL_BYTES or (unbroken and invalid > len(sample) // 4):
        raise NotALog(f"{source}: binary data, not a log")


def read_whole(chunks: Iterable[bytes], limit: int, what: str, advice: str = "") -> bytearray:
    """Joins the chunks, for a format that cannot be streamed. Raises past `limit` bytes."""
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > limit:
            size = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
            raise NotALog(f"{what} of over {size}" + (advice and f"; {advice}"))
    return data
