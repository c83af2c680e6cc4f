"""Runs inside the job and records facts. It imports only the standard library and torch.

The job may live in another environment, so `boot/sitecustomize.py` loads this package by its
path, under another name. That is why its imports are relative.
"""

from __future__ import annotations

import os
import sys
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

# The files in watchers/.
WATCHERS: tuple[str, ...]
WATCHERS = ("steps", "layers", "batches", "samples", "errors", "crashes", "numerics")
WATCHERS += ("swallowed", "exits")
WATCHERS += ("replicas", "shuffling", "pace", "hangs")
WATCHERS += ("waste", "memory", "curves", "training", "duplicates")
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
    """Called once `import torch` has finished."""
    import importlib

    from .core import attempts, journal
    from .core.watcher import Watcher

    journal.announce()
    Watcher("attempts").guard(attempts.mark_start)()
    if sys.version_info >= (3, 12):
        from .core import threads

        Watcher("threads").keep(threads.hide_from_fork_warning())
    was_default = sys.excepthook is sys.__excepthook__
    off = disabled(os.environ)
    modules = {name: f".watchers.{name}" for name in WATCHERS if name not in off}
    if os.environ.get(REPLAY):
        modules["replay"] = ".replay.session"
    if os.environ.get(TRIAL):
        modules["trial"] = ".trials"
    for name, module in modules.items():
        watcher = Watcher(name, essential=name in ("replay", "trial"))
        try:
            importlib.import_module(module, __name__).install(watcher)
        except Exception as error:
            watcher.fail(error, installing=True)
    if was_default:  # consoles and libraries compare the two, to see whether a hook is installed
        sys.__excepthook__ = sys.excepthook
