"""Copies the recent readings into one curve for each model, before they are overwritten."""

from __future__ import annotations

import contextlib
import os
from time import perf_counter

from ...core.loss_history import LENGTH, LossHistory
from ...core.scheduler import TimeBudget
from ...core.session import current_session
from ...core.sheet import Sheet
from .downsampling import Curve

MAX_POINTS = 800  # about one to a pixel
# Further ranks get coarser curves or none, so that a healthy run's folder stays under 1 MB.
POINTS_OF_FURTHER_RANKS, MAX_RANKS = 160, 32
MAX_MODELS, MODELS_OF_FURTHER_RANKS = 6, 2  # those that were trained last
ROOM = LENGTH * 3 // 4  # readings between two copies; the rest is slack for uneven steps
LONGEST_SECONDS = 2.0  # between two copies: what a kill can lose of a slow job


class Recorder:
    def __init__(self, latest: tuple[int, float] | None) -> None:
        """`latest`: the last reading that is not this process's, or not this watch's."""
        rank = current_session().progress.rank() or 0
        self.pid = os.getpid()
        # In a pipeline only the last stage has a loss.
        self.wanted = rank < MAX_RANKS or rank == current_session().progress.world() - 1
        self._points = POINTS_OF_FURTHER_RANKS if rank else MAX_POINTS
        self._models = MODELS_OF_FURTHER_RANKS if rank else MAX_MODELS
        self._curves: dict[int | None, Curve] = {}
        self._sheet = Sheet("curves")
        self._latest = latest
        self._unsaved = False
        self._copied = (perf_counter(), current_session().progress.steps)
        self._writing = TimeBudget(free_seconds=0.004, share=0.0005)

    def copy(self) -> int:
        """Returns the number of steps that may pass before the next call."""
        losses = list(LossHistory.current().losses)
        with contextlib.suppress(ValueError):  # there is none, or it has been overwritten
            del losses[: list(map(id, losses)).index(id(self._latest)) + 1]
        if losses:
            self._latest, self._unsaved = losses[-1], True
            rates = LossHistory.current().by_model(list(LossHistory.current().rates))
            for model, own in LossHistory.current().by_model(losses).items():
                self._curves[model] = self._curves.pop(model, Curve(self._points))
                self._curves[model].extend(own, rates.get(model, []))
            self._curves = dict(list(self._curves.items())[-self._models :])
        now, step = perf_counter(), current_session().progress.steps
        if now >= self._writing.due_at:
            self.save()
        (then, earlier), self._copied = self._copied, (now, step)
        steps = step - (losses[0][0] if losses else earlier)
        fitting = ROOM * steps // max(len(losses), steps, 1)
        soon = LONGEST_SECONDS * (step - earlier) / max(now - then, 1e-6)
        return max(1, min(fitting, int(soon), step // 4))

    def save(self) -> None:
        if self._unsaved:
            started, self._unsaved = perf_counter(), False
            curves = self._curves.items()
            self._sheet.write([{**c.as_fact(), "origin": {"model": model}} for model, c in curves])
            self._writing.spend(started)
