"""Keeps this process's facts of one class in the run folder."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable
from typing import Generic

from ..schema.base import FILE_KINDS, F
from ..schema.record import to_json
from .session import current_session
from .writer import InPlaceFile

# These tell one launch of the ranks from another: a restart, or the next command of a script.
_LAUNCH = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


class FactFile(Generic[F]):
    """It is overwritten in place, so any thread may write it, and a kill leaves the latest facts.

    The reader adds the rank and the process to each fact's origin.
    """

    def __init__(self, fact_type: type[F]) -> None:
        session = current_session()
        launch = " ".join(os.environ.get(name, "") for name in _LAUNCH)
        self._head = {
            "rank": session.progress.rank(),
            "launch": f"{zlib.crc32(launch.encode(errors='replace')):08x}",
            "parent": f"{session.writer.host}-{os.getppid()}",
        }
        self._kind = FILE_KINDS[fact_type]
        self._writer, self._pid = session.writer, os.getpid()
        self._file: InPlaceFile | None = None
        self._length = 0

    def write(self, facts: Iterable[F]) -> None:
        """Replace the facts that were written before."""
        if os.getpid() == self._pid:  # not a forked child
            self._file = self._file or self._writer.open_in_place(f"{self._kind}.json")
            data = to_json({**self._head, self._kind: list(facts)}).encode().ljust(self._length)
            self._length = len(data)
            self._file.write(data)
