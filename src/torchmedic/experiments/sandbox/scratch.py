"""The folder that takes a job's discarded writes."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    # The name is short because sockets are made below it, and their paths end at 108 bytes.
    folder = os.path.realpath(tempfile.mkdtemp(prefix="medic-"))
    try:
        yield Path(folder)
    finally:
        _unlock(folder)
        shutil.rmtree(folder, ignore_errors=True)


def _unlock(top: str) -> None:
    """Makes all folders removable. Overlayfs leaves some of mode 000, and a job may too."""
    for parent, folders, _ in os.walk(top):
        for name in folders:
            path = os.path.join(parent, name)
            if not os.path.islink(path):  # a link may lead to the user's own folders
                with contextlib.suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
