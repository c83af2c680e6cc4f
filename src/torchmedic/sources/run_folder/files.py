"""Reads a run folder's small files, which may be absent, damaged or a stranger's."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

from torchmedic.sources import own_json

T = TypeVar("T")
LARGEST = 16 << 20  # far more than torchmedic writes into one file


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


def decoded(path: Path, kind: type[T]) -> T | None:
    return own_json.decode(content(path), kind)
