"""A job that was only launched to be measured or checked, and is ended after a few steps."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import NoReturn

from ... import DONE
from ... import TRIAL as TRIAL
from ...core.session import current_session
from ...core.watcher import Watcher as Watcher

LONGEST_WAIT = 3600.0  # should the supervisor be gone


def finish() -> NoReturn:
    """Wait to be killed with the other ranks. An exit would run the job's `finally: save()`."""
    current_session().finish()
    current_session().progress.save()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    local = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "")
    current_session().writer.save(
        DONE,
        min(int(local), current_session().progress.world())
        if local.isdecimal()
        else current_session().progress.world(),
    )
    parent, until = os.getppid(), time.monotonic() + LONGEST_WAIT
    with contextlib.suppress(BaseException):
        while os.getppid() == parent and time.monotonic() < until:
            time.sleep(0.5)
    os._exit(0)
