"""Runs inside the job and records facts. It imports only the standard library and torch.

The job may live in another environment, so `boot/sitecustomize.py` loads this package by its
path, under another name. That is why its imports are relative.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping

FOLDER = "TORCHMEDIC_PROBE_FOLDER"
OWN_PACKAGES = "TORCHMEDIC_OWN_PACKAGES"
DISABLE = "TORCHMEDIC_DISABLE"
STOP = "TORCHMEDIC_STOP"
CAPSULE_BYTES = "TORCHMEDIC_CAPSULE_BYTES"
RUNS_BYTES = "TORCHMEDIC_RUNS_BYTES"
REPLAY = "TORCHMEDIC_REPLAY_PLAN"
TRIAL = "TORCHMEDIC_TRIAL_PLAN"
DONE = "done"  # a process of a trial has all that it was launched for
PROCESSES = "processes"  # a line for each process, in the order in which they began to write
BELL = "bell"  # a file that grows when there is news for the supervisor

RUNNING, ENDED = "running.json", "ended.json"  # a process renames the first as it exits

# How the supervisor notices a stall, and looks at it.
WATCH_STALLS = "TORCHMEDIC_WATCH_STALLS"
TICK_SECONDS = 0.5  # how often each process writes its pulse and looks for a question
PULSE, ANSWER, FAREWELL = "pulse", "answer", "farewell.json"  # one of each for a process
TERMINATED = "terminated"  # a rank's number, and its stack if SIGTERM ended it
QUESTION = "question"  # a file that grows when every process is to say where it stands
STACKS = "stacks"  # where a process that cannot answer has faulthandler write

# Each part that can be switched off, and its module. Any file or package in watchers/ is one.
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
    importlib.import_module(".startup", __name__).start_session(os.environ)
