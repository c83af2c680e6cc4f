"""Times each tensor that is turned into text. That is far dearer than timing it."""

from __future__ import annotations

import sys
from _thread import get_ident
from time import perf_counter, thread_time
from typing import Any

import torch

from ...core.own_code import frame_at, site_of
from ...core.watcher import Watcher
from .stack import MAX_LINES
from .tally import Tally

# On a device the first read also waits for the model's work, which formatting did not cause.
DEVICE_SECONDS_FOR_A_CHARACTER = 1e-5

Args = tuple[Any, ...]


class Printing:
    def __init__(self, watcher: Watcher, tally: Tally) -> None:
        self._tally = tally
        self._open: dict[int, tuple[int, float, float]] = {}  # by thread: the outermost call
        hooks = {"before": self._begins, "after": self._ends, "failed": self._ends}
        watcher.wrap(torch._tensor_str, "_str", **hooks)

    def _begins(self, args: Args, _: object) -> None:
        if args:
            self._open.setdefault(get_ident(), (id(args[0]), perf_counter(), thread_time()))

    def _ends(self, args: Args, text: object) -> None:
        began = self._open.get(get_ident())
        if not (began and args and began[0] == id(args[0])):
            return
        del self._open[get_ident()]
        if not isinstance(text, str):
            return
        seconds, cpu = perf_counter() - began[1], thread_time() - began[2]
        if "device='" in text:  # asking the tensor could run a subclass's code
            seconds = cpu = min(seconds, len(text) * DEVICE_SECONDS_FOR_A_CHARACTER)
        site = site_of(sys._getframe(1))
        self._tally.add("printed", seconds, site)
        self._tally.add("prints", 1, site)
        self._tally.add("printed cpu", cpu)

    def facts(self) -> list[dict[str, Any]]:
        tally = self._tally
        lines = [
            {"frame": frame_at(site), "seconds": seconds, "calls": int(tally.of("prints", site))}
            for site, seconds in tally.ranked("printed")[:MAX_LINES]
        ]
        whole = {"seconds": tally.total("printed"), "calls": int(tally.total("prints"))}
        return [{**whole, "cpu_seconds": tally.of("printed cpu"), "lines": lines}] if lines else []
