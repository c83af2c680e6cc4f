"""A rank's running record, for comparing with the other ranks'."""

from __future__ import annotations

import json
import os
import zlib
from typing import Any

from . import journal
from .progress import progress

# These tell one launch of the ranks from another: a restart, or the next command of a script.
_LAUNCH = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


class Sheet:
    """Overwritten in place, so any thread may write it, and a kill leaves the latest version."""

    def __init__(self, kind: str) -> None:
        launch = " ".join(os.environ.get(name, "") for name in _LAUNCH)
        self._head = {
            "rank": progress.rank(),
            "launch": f"{zlib.crc32(launch.encode(errors='replace')):08x}",
            "parent": f"{journal.host}-{os.getppid()}",
        }
        self._kind = kind
        self._pid = os.getpid()
        self._slate: journal.Slate | None = None
        self._length = 0

    def write(self, facts: list[dict[str, Any]]) -> None:
        if os.getpid() == self._pid:  # not a forked child
            self._slate = self._slate or journal.Slate(f"{self._kind}.json")
            data = json.dumps({**self._head, self._kind: facts}).encode().ljust(self._length)
            self._length = len(data)
            self._slate.write(data)
