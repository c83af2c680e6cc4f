"""Reads a run folder's small files, which may be absent, damaged or a stranger's."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TypeVar

from torchmedic.sources import own_json
from torchmedic.sources.run_folder.migration import migrated

T = TypeVar("T")
LARGEST = 16 << 20  # far more than torchmedic writes into one file
# Python holds a file name's bytes that are not UTF-8 as lone surrogates, which no JSON decoder
# must accept. The first two alternatives step over a backslash and over a proper pair.
_LONE_SURROGATE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)")


def content(path: Path) -> bytes:
    try:
        if path.is_symlink() or not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(LARGEST)
    except OSError:
        return b""


def process_of(path: Path) -> str:
    """The "HOST-PID" of the process that wrote one of the probe's files."""
    return path.name.partition(".")[0]


def decoded(path: Path, kind: type[T], unread: list[Path] | None = None) -> T | None:
    """None if the file is absent or damaged. Its path is then added to `unread`."""
    value = own_json.decode(migrated(_with_surrogates_spelled_out(content(path))), kind)
    if value is None and unread is not None:
        unread.append(path)
    return value


def _with_surrogates_spelled_out(data: bytes) -> bytes:
    """As Python prints them in a traceback."""
    if b"\\ud" not in data:
        return data
    return _LONE_SURROGATE.sub(lambda found: b"\\" + found[1] if found[1] else found[0], data)
