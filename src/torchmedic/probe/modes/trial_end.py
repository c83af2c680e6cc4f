"""Ends a job that was only launched to be measured or checked for a few steps."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import NoReturn

from .. import DONE
from ..core.session import current_session

LONGEST_WAIT = 3600.0  # should the supervisor be gone


def finish() -> NoReturn:
    """Wait to be killed with the other ranks. An exit would run the job's `finally: save()`."""
    session = current_session()
    session.finish()
    session.progress.save()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    local = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "")
    world = session.progress.world()
    session.writer.save(DONE, min(int(local), world) if local.isdecimal() else world)
    parent, until = os.getppid(), time.monotonic() + LONGEST_WAIT
    with contextlib.suppress(BaseException):
        while os.getppid() == parent and time.monotonic() < until:
            time.sleep(0.5)
    os._exit(0)
