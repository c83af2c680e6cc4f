"""Logs exported as JSON records, by Docker, Kubernetes, CloudWatch, Loki, Kaggle and the like."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

import msgspec

from torchmedic.sources.refusals import read_whole
from torchmedic.sources.text.blocks import CHUNK_BYTES, whole_lines

LARGEST_DOCUMENT = 16 << 20  # bytes of JSON that is not one record to a line
DEEPEST_RECORD = 3

TEXT_KEYS = ("log", "message", "MESSAGE", "msg", "textPayload", "text", "line", "body", "data")
TRACE_KEYS = ("exc_info", "exception", "stack_trace", "traceback", "exc_text")
NESTING_KEYS = ("jsonPayload", "_source", "record", "fields")
RANK_KEYS = ("rank", "global_rank", "rank_id")
WRITER_KEYS = ("pod", "pod_name", "logStreamName", "container_name", "hostname", "host", "node")

_WHO_KEYS = {"kubernetes", *RANK_KEYS, *WRITER_KEYS}
_KEYED = rf'"(?:{"|".join(TEXT_KEYS)})"\s*:\s*"'.encode()
_RECORD_A_LINE = re.compile(rb"\s*\[?\s*\{[^\n]*\},?[ \t\r]*(?:\n|$)")
_LIST_OF_RECORDS = re.compile(rb'\s*(?:\{\s*"(?:events|entries|logs)"\s*:\s*)?\[\s*\{')


def is_export(head: bytes) -> bool:
    sample = head[:65536]
    starts_so = _RECORD_A_LINE.match(sample) or _LIST_OF_RECORDS.match(sample)
    return bool(starts_so and re.search(_KEYED, sample))


def exported_text(head: bytes, chunks: Iterable[bytes], source: str) -> Iterator[bytes]:
    """One line for each record, so that line numbers stay those of the file."""
    first = _record(head.lstrip().partition(b"\n")[0])
    if _LIST_OF_RECORDS.match(head) and not (first and _text(first) is not None):
        yield from _from_document(chunks, source)
        return
    for block in whole_lines(chunks):
        yield b"".join(map(_from_line, block.splitlines(keepends=True)))


def _from_document(chunks: Iterable[bytes], source: str) -> Iterator[bytes]:
    data = read_whole(
        chunks,
        LARGEST_DOCUMENT,
        f"{source}: one JSON value of over {LARGEST_DOCUMENT >> 20} MiB; "
        "export it as JSON lines (`jq -c '.[]'`)",
    )
    text = data.decode(errors="replace")
    decoder, between = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    position, lines = text.index("[") + 1, bytearray()
    # Record by record, so that a cut-off export still gives what it has.
    while (gap := between.match(text, position)) and text.startswith("{", gap.end()):
        try:
            record, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            break
        lines += _line_of(record) or b"\n"
        if len(lines) > CHUNK_BYTES:
            yield bytes(lines)
            lines.clear()
    yield bytes(lines)


def _from_line(line: bytes) -> bytes:
    record = _record(line)
    return (record and _line_of(record)) or line


def _record(line: bytes) -> dict[str, object] | None:
    try:
        record = msgspec.json.decode(line.strip(b"[], \t\r\n"))
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _text(record: dict[str, object], depth: int = 1) -> str | None:
    for key in TEXT_KEYS:
        if isinstance(text := record.get(key), str):
            if record.keys().isdisjoint(TRACE_KEYS):
                return text
            traces = [trace for name in TRACE_KEYS if isinstance(trace := record.get(name), str)]
            return "\n".join([text, *traces])
    for key in NESTING_KEYS if depth < DEEPEST_RECORD else ():
        if isinstance(inner := record.get(key), dict):
            return _text(inner, depth + 1)
    return None


def _line_of(record: dict[str, object]) -> bytes | None:
    text = _text(record)
    if text is None:
        return None
    prefix = "" if _WHO_KEYS.isdisjoint(record) else _prefix(record)
    text = text.removesuffix("\n")
    if "\n" not in text:
        return f"{prefix}{text}\n".encode(errors="replace")
    # A carriage return parts the lines without counting them; the space keeps the blank ones.
    lines = (f"{prefix}{line or ' '}" for line in text.split("\n"))
    return "\r".join(lines).encode(errors="replace") + b"\n"


def _prefix(record: dict[str, object]) -> str:
    """Who wrote the record, in the words of prefixes that the text reader knows."""
    inner = record.get("kubernetes")
    names = inner if isinstance(inner, dict) else record
    writer = next((names[key] for key in WRITER_KEYS if names.get(key)), None)
    rank = next((str(record[key]) for key in RANK_KEYS if key in record), "")
    pod = (
        f"[pod/{re.sub(r'[^A-Za-z0-9./-]', '-', writer[:200])}] " if isinstance(writer, str) else ""
    )
    return pod + (f"[rank{rank}]: " if rank.isascii() and rank.isdigit() else "")
