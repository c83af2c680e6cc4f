"""Runs inside the job and records facts. It imports only the standard library and torch.

The job may live in another environment, so `boot/sitecustomize.py` loads this package by its
path, under another name. That is why its imports are relative.
"""

from __future__ import annotations

import gc
import importlib
import os
from collections.abc import Mapping

FOLDER = "TORCHMEDIC_PROBE_FOLDER"
OWN_PACKAGES = "TORCHMEDIC_OWN_PACKAGES"
DISABLE = "TORCHMEDIC_DISABLE"
STOP = "TORCHMEDIC_STOP"
CAPSULE_BYTES = "TORCHMEDIC_CAPSULE_BYTES"
RUNS_BYTES = "TORCHMEDIC_RUNS_BYTES"
SOURCE_COPIES = "TORCHMEDIC_SOURCE_COPIES"  # a folder that holds each under its absolute path
TRACKERS = "TORCHMEDIC_TRACKER_NOTES"  # JSON: where to note the job's W&B and MLflow runs
REPLAY = "TORCHMEDIC_REPLAY_PLAN"
TRIAL = "TORCHMEDIC_TRIAL_PLAN"
DONE = "done"  # a process of a trial has all that it was launched for
PROCESSES = "processes"  # a line for each process, in the order in which they began to write
OPENED = "opened"  # the files that the job loads; see boot/_torchmedic_opened.py
NOTIFICATION_FILE = "notification"  # it grows when there are new facts for the supervisor

RUNNING, ENDED = "running.json", "ended.json"  # a process renames the first as it exits

# How the supervisor notices a stall, and finds out where each process is.
WATCH_STALLS = "TORCHMEDIC_WATCH_STALLS"
HEARTBEAT_SECONDS = 0.5
HEARTBEAT_FILE, SNAPSHOT_FILE, EXIT_SNAPSHOT_FILE = "heartbeat", "snapshot", "exit_snapshot.json"
TERMINATION_STACK_FILE = "terminated"  # a rank's number, and its stack if SIGTERM ended it
SNAPSHOT_REQUEST_FILE = "snapshot_request"  # it grows when every process is to write a snapshot
STACK_DUMPS_FILE = "stacks"  # faulthandler writes here for a process that cannot take one

# Each part that can be switched off, and its module. Any file or package in watchers/ is one.
# Their end hooks run in reverse: `numerics` has its last losses before `curves` saves them.
_CORE = {"steps": "steps", "layers": "modules", "batches": "loaders", "samples": "sample_cursor"}
_CORE["crashes"] = "crash_stacks"
_FOUND = (name.removesuffix(".py") for name in os.listdir(os.path.join(__path__[0], "watchers")))
WATCHERS = {name: f".core.{module}" for name, module in _CORE.items()}
WATCHERS |= {name: f".watchers.{name}" for name in sorted(filter(str.isidentifier, _FOUND))}
WATCHERS = {name: module for name, module in WATCHERS.items() if not name.startswith("_")}
PARTS = (*WATCHERS, "reload")  # "reload": loading samples again after a failure


def host_name() -> str:
    """As it stands in the name of each process's files."""
    import platform  # every command imports this file, and few need that

    return platform.node().partition(".")[0].replace(os.sep, "_") or "host"


def disabled(environment: Mapping[str, str]) -> set[str]:
    names = set(environment.get(DISABLE, "").lower().replace(",", " ").split())
    if names & {"1", "true", "yes", "all"}:
        return set(PARTS)
    return names - {"0", "false", "no"}


def attach() -> None:
    """Start recording, with the settings in the environment. Call it after `import torch`."""
    # These imports would bring on a full collection, which takes longer than they do.
    collects = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module(".startup", __name__).start_session(os.environ)
    finally:
        if collects:
            gc.enable()
