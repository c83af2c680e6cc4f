"""Recognises CSV and JSON data files. Their numbers are read, but errors in their text are not."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator

from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.errors import Raised
from torchmedic.sources.patterns import lazy_regex
from torchmedic.sources.text.blocks import CHUNK_BYTES, whole_lines

_COMPRESSED = r"(?:\.(?:gz|bz2|xz))*$"
_TABLE_NAME = lazy_regex(rf"(?i)\.[ct]sv{_COMPRESSED}")
_TEXT_NAME = lazy_regex(
    r"(?i)^(?:(?:generated|train|val|eval|test)[_-])?(?:predictions|preds|generations|samples"
    rf"|completions|prompts|hypotheses|corpus|dataset|vocab|merges)(?:[_.-]?\d+)*\.txt{_COMPRESSED}"
)
_HEADER = lazy_regex(rb'"?[\w /.@-]{0,60}"?(?:[,;\t]"?[\w /.@-]{1,60}"?)+\r?\n')
_DATA_COLUMN = lazy_regex(
    rb'(?i)(?:^|[,;\t])"?(?:text|label|prompt|prediction|completion|question|answer)s?"?[,;\t\r\n]'
)
_LOG_COLUMN = lazy_regex(rb'(?i)(?:^|[,;\t])"?@?(?:message|msg|log|line|textPayload)"?[,;\t\r\n]')
_TIME_COLUMN = lazy_regex(rb"(?i)time|date|level|severity")
_WORDS = lazy_regex(rb"(?m)^[^\n]*?[A-Za-z]{4}[^\n]*")

_JSON_START = lazy_regex(rb'\s*(?:\[\s*)*(?:\{\s*"[^"\n]{0,200}"\s*:|(?<=[\[\s])"[^\n]*"\s*[,\]])')
_JSON_LINE = lazy_regex(rb'[\s,]*(?:[\[{]\s*)*"')
_STRING = lazy_regex(rb'"[^"\\]*(?:\\.[^"\\]*)*(?:"(\s*:)?|\\?$)')
MAX_KEY = 80


class TracebackWatch:
    """Passes chunks through, and notes whether they hold a traceback that will be ignored."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = chunks
        self._seen = False

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._chunks:
            self._seen = self._seen or b"Traceback (most recent call last)" in chunk
            yield chunk

    def with_gap(self, evidence: Evidence, source: str) -> Evidence:
        if not self._seen or evidence.of(Raised):
            return evidence
        gap = f"{source}: data, not a log, so the traceback in it was ignored"
        return Evidence(evidence.facts, (*evidence.gaps, gap))


def is_table(head: bytes, source: str) -> bool:
    """Whether the file is a table of data. One with a time and a message column is a log."""
    header = head[:4096].partition(b"\n")[0] + b"\n"
    if _LOG_COLUMN.search(header) and _TIME_COLUMN.search(header):
        return bool(_DATA_COLUMN.search(header))
    if _TABLE_NAME.search(source) or _TEXT_NAME.search(os.path.basename(source)):
        return True
    return bool(_HEADER.match(header) and _DATA_COLUMN.search(header))


def is_json(head: bytes) -> bool:
    return bool(_JSON_START.match(head[:65536])) and head.lstrip()[:1] in b"[{"


def rows_without_text(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the header row, and the rows that hold only numbers."""
    for number, block in enumerate(whole_lines(chunks)):
        header = b"" if number else block[: block.find(b"\n") + 1]
        header = header if _HEADER.match(header) else b""
        yield header + _WORDS.sub(b"", block[len(header) :])


def lines_of_json(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yields each block's lines. Of a JSON line longer than a block, only the start is kept."""
    in_long_line = False
    for block in whole_lines(chunks):
        lines = block.splitlines(keepends=True)
        continues = len(lines[-1]) >= CHUNK_BYTES and not block.endswith((b"\n", b"\r"))
        if in_long_line:
            lines[0] = b"\n" * lines[0].endswith(b"\n")
        in_long_line = continues and (not lines[-1] or bool(_JSON_LINE.match(lines[-1])))
        yield lines


def without_strings(line: bytes) -> bytes:
    """Keeps the keys and the numbers of a line of JSON, and all of any other line."""
    if not _JSON_LINE.match(line):
        return line
    text = line.rstrip(b"\r\n")
    return _STRING.sub(_key_or_nothing, text) + line[len(text) :]


def _key_or_nothing(string: re.Match[bytes]) -> bytes:
    is_key = string[1] and len(string[0]) <= MAX_KEY and b": " not in string[0]
    return string[0] if is_key or string[0].lower() in (b'"nan"', b'"inf"') else b'""'
