"""Reads logs that were exported as JSON records, by Docker, CloudWatch, Loki and the like."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator

import msgspec

from torchmedic.sources.data_files import lines_of_json, without_strings
from torchmedic.sources.patterns import lazy_regex
from torchmedic.sources.text.blocks import CHUNK_BYTES
from torchmedic.sources.text.generated_text import is_data_key, is_data_record
from torchmedic.sources.unreadable import read_whole

MAX_DOCUMENT_BYTES = 16 << 20  # bytes of JSON that is not one record to a line
MAX_RECORD_DEPTH = 3

LOG_KEYS = ("log", "message", "MESSAGE", "msg", "textPayload", "py_callstack")
TEXT_KEYS = (*LOG_KEYS, "text", "line", "body", "data", "event")  # datasets have these too
TRACE_KEYS = ("exc_info", "exception", "stack_trace", "traceback", "exc_text", "stack")
NESTING_KEYS = ("jsonPayload", "_source", "record", "fields", "message")
# What a logger or a collector adds to each record.
_LOGGER_KEY = lazy_regex(
    r"(?i)(?:log[._]?)?level(?:name|no)?|severity\w*|logger\w*|stream(?:_name)?|kubernetes"
    r"|[@_]*(?:asc|realtime_)?time(?:stamp)?|ts"
)
RANK_KEYS = ("rank", "global_rank", "rank_id")
WRITER_KEYS = ("pod", "pod_name", "logStreamName", "container_name", "hostname", "host", "node")

LEVEL_KEYS = ("level", "levelname", "severity", "log.level", "lvl")
STATED_LEVELS = ("WARNING", "WARN", "ERROR", "CRITICAL", "FATAL")

_TRACEBACK_LINE = lazy_regex(
    r"\s|$|Traceback|During handling|The above|[\w.]+(?:Error|Exception)\b"
)
_LEVEL = lazy_regex(r"(?i)trace|debug|info|notice|warn(?:ing)?|error|critical|fatal")
_LOG_START = lazy_regex(rf'\s*\{{.{{0,500}}?"(?:{"|".join(LOG_KEYS)})"\s*:\s*"'.encode())
_LOG_FIELD = lazy_regex(rf'\s*"(?:{"|".join(LOG_KEYS)}|stack)"\s*:\s*"'.encode())
_IDENTITY_KEYS = {"kubernetes", *RANK_KEYS, *WRITER_KEYS}
_LIST_OF_RECORDS = lazy_regex(rb'\s*(?:\{\s*"(?:events|entries|logs)"\s*:\s*)?\[\s*\{')


def exported_text(head: bytes, chunks: Iterable[bytes], source: str) -> Iterator[bytes]:
    """Yields one line for each record, so that line numbers stay those of the file.

    Of a record that is data and not a log entry, only the keys and the numbers are kept.
    """
    first = _record(head.lstrip().partition(b"\n")[0])
    if not (first and _text(first) is not None) and _is_a_list_of_log_records(head):
        yield from _from_document(chunks, source)
        return
    # The fields of one record, each on a line of its own.
    fields = _LOG_FIELD if not _is_data(head[:65536]) else None
    for lines in lines_of_json(chunks):
        texts = {
            line: line if fields and fields.match(line) else _from_line(line) for line in set(lines)
        }
        yield b"".join(map(texts.__getitem__, lines))


def _is_a_list_of_log_records(head: bytes) -> bool:
    if not (opening := _LIST_OF_RECORDS.match(head)):
        return False
    text = head[opening.end() - 1 :].decode(errors="replace")
    try:
        return _text(json.JSONDecoder(strict=False).raw_decode(text)[0]) is not None
    except (ValueError, RecursionError):
        return False


def _is_data(text: bytes) -> bool:
    return is_data_record(text.decode(errors="replace"))


def _from_document(chunks: Iterable[bytes], source: str) -> Iterator[bytes]:
    advice = "export it as JSON lines (`jq -c '.[]'`)"
    data = read_whole(chunks, MAX_DOCUMENT_BYTES, f"{source}: one JSON value", advice)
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
    if record is None:  # a collector may have cut it short
        return line if _LOG_START.match(line) and not _is_data(line) else without_strings(line)
    return _line_of(record) or (line if _has_a_level(record) else without_strings(line))


def _has_a_level(record: dict[str, object]) -> bool:
    levels = map(record.get, LEVEL_KEYS)
    return any(isinstance(level, str) and _LEVEL.fullmatch(level) for level in levels)


def _is_logged(record: dict[str, object], key: str) -> bool:
    """Whether the text under this key is a log message, and not a dataset's or a result's."""
    if record.get("stream") in ("stdout", "stderr") or _are_log_keys(key, *record):
        return True
    return _has_a_level(record)


@functools.lru_cache(maxsize=256)
def _are_log_keys(text_key: str, *keys: str) -> bool:
    if any(map(is_data_key, keys)):
        return False
    return text_key in LOG_KEYS or any(map(_LOGGER_KEY.fullmatch, keys))


def _record(line: bytes) -> dict[str, object] | None:
    try:
        record = msgspec.json.decode(line.strip(b"[], \t\r\n"))
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _text(record: dict[str, object], depth: int = 1) -> str | None:
    if isinstance(info := record.get("extraInfo"), dict):  # torchrun's error.json
        record = info
    for key in TEXT_KEYS:
        if isinstance(text := record.get(key), str) and (depth > 1 or _is_logged(record, key)):
            if record.keys().isdisjoint(TRACE_KEYS):
                return text
            traces = [trace for name in TRACE_KEYS if isinstance(trace := record.get(name), str)]
            return "\n".join([text, *traces])
    for key in NESTING_KEYS if depth < MAX_RECORD_DEPTH else ():
        if isinstance(inner := record.get(key), dict) and not any(map(is_data_key, record)):
            return _text(inner, depth + 1)
    return None


def _line_of(record: dict[str, object]) -> bytes | None:
    text = _text(record)
    if text is None:
        return None
    prefix = "" if _IDENTITY_KEYS.isdisjoint(record) else _prefix(record)
    text = text.removesuffix("\n")
    if "\n" not in text:
        # Not `severity`: collectors give all of standard error the severity ERROR.
        level = record.get("level") or record.get("levelname")
        if level and str(level).upper() in STATED_LEVELS and not _TRACEBACK_LINE.match(text):
            prefix += f"{str(level).upper()}: "
        return f"{prefix}{text}\n".encode(errors="replace")
    # A carriage return splits lines without counting them; the space keeps blank ones.
    lines = (f"{prefix}{line or ' '}" for line in text.split("\n"))
    return "\r".join(lines).encode(errors="replace") + b"\n"


def _prefix(record: dict[str, object]) -> str:
    """Returns the record's pod and rank as line prefixes that the text reader knows."""
    inner = record.get("kubernetes")
    names = inner if isinstance(inner, dict) else record
    writer = next((names[key] for key in WRITER_KEYS if names.get(key)), None)
    rank = next((str(record[key]) for key in RANK_KEYS if key in record), "")
    name = re.sub(r"[^A-Za-z0-9./-]", "-", writer[:200]) if isinstance(writer, str) else ""
    pod = name and f"[pod/{name}] "
    return pod + (f"[rank{rank}]: " if rank.isascii() and rank.isdigit() else "")
