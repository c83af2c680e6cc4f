"""Times each tensor that is turned into text, which takes far longer than timing it."""

from __future__ import annotations

from _thread import get_ident
from time import perf_counter, thread_time

import torch

from ...core.events import Args
from ...core.own_code import frame_at, site_of
from ...core.probe_frames import calling_frame
from ...core.watcher import Watcher
from ...schema.waste import LineCost, Printing, TrainingSpan
from .totals import MAX_LINES, Totals

# On a device the first read also waits for the model's work, which formatting did not cause.
MAX_DEVICE_SECONDS_PER_CHARACTER = 1e-5


class PrintTimer:
    def __init__(self, watcher: Watcher, totals: Totals) -> None:
        self._totals = totals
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
            seconds = cpu = min(seconds, len(text) * MAX_DEVICE_SECONDS_PER_CHARACTER)
        site = site_of(calling_frame())
        self._totals.add("print seconds", seconds, site)
        self._totals.add("prints", 1, site)
        self._totals.add("print cpu seconds", cpu)

    def facts(self, span: TrainingSpan) -> list[Printing]:
        totals = self._totals
        lines = tuple(
            LineCost(frame=frame_at(site), seconds=seconds, calls=int(totals.of("prints", site)))
            for site, seconds in totals.ranked("print seconds")[:MAX_LINES]
        )
        fact = Printing(
            span=span,
            seconds=totals.total("print seconds"),
            calls=int(totals.total("prints")),
            cpu_seconds=totals.of("print cpu seconds"),
            lines=lines,
        )
        return [fact] if lines else []
