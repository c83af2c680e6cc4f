"""Gives a probe to each process that multiprocessing spawns. A forked one inherits ours.

Environment variables would reach every other child too, such as a notebook's `!python other.py`.
"""

from __future__ import annotations

import runpy
from collections.abc import Mapping
from multiprocessing import spawn
from typing import Any

from ...boot import sitecustomize
from ...core.watcher import Watcher


class _Boot:
    """The child unpickles this before anything else, and that runs the file."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._given = {"VARIABLES": dict(variables)}

    def __reduce__(self) -> tuple[Any, ...]:
        return runpy.run_path, (sitecustomize.__file__, self._given, sitecustomize.IN_CHILD)


def follow(watcher: Watcher, variables: Mapping[str, str]) -> None:
    def prepared(_args: object, preparation: dict[str, Any]) -> None:
        preparation["torchmedic"] = _Boot(variables)

    watcher.wrap(spawn, "get_preparation_data", after=prepared)
