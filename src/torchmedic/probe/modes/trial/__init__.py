"""A job that was only launched to be measured or checked, and is ended after a few steps."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import sys
import time
from typing import Any, NoReturn

from ... import DONE, TRIAL
from ...core import journal
from ...core.progress import progress
from ...core.watcher import Watcher, wind_up

LONGEST_WAIT = 3600.0  # should the supervisor be gone


@functools.cache
def plan() -> dict[str, Any]:
    """Its "kind" names the module here that carries it out."""
    with open(os.environ[TRIAL], encoding="utf-8") as file:
        return dict(json.load(file))


def install(watcher: Watcher) -> None:
    importlib.import_module(f".{plan()['kind']}", __name__).install(watcher)


def finish() -> NoReturn:
    """Wait to be killed with the other ranks. An exit would run the job's `finally: save()`."""
    wind_up()
    progress.save()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    local = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "")
    journal.save(DONE, min(int(local), progress.world()) if local.isdecimal() else progress.world())
    parent, until = os.getppid(), time.monotonic() + LONGEST_WAIT
    with contextlib.suppress(BaseException):
        while os.getppid() == parent and time.monotonic() < until:
            time.sleep(0.5)
    os._exit(0)
