"""Counts the batches that a job or its GradScaler skips for a non-finite value."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...core.backward_passes import MAX_PASSES, BackwardPass
from ...core.optimizers import OptimizerState
from ...core.session import current_session
from ...core.sheet import call_after
from . import handling
from .alert import Alert

if TYPE_CHECKING:
    from ...core.own_code import Site
    from . import Sentry

MIN_SAVED = 4  # fewer skipped batches are not worth a file
MIN_ALARMING = 32  # a loss scale that starts at 2**32 finds its level in fewer
SKIPPED_PER_TRAINED = 3  # from this ratio on, nearly every batch is skipped
# `--stop` takes a job for lost once it has skipped a whole epoch, or this many batches in a row.
MAX_STREAK = 1000
MIN_SCALE = 2.0**-10  # from the default of 65536 that is 26 skipped steps in a row
MIN_STREAK_AT_MIN_SCALE = 16


@dataclass
class Streak:
    """Skipped batches in a row, by their numbers among the passes."""

    first: int
    last: int
    epoch: int | None
    epochs: int = 1
    alert: Alert | None = None  # describes its first batch; only the latest has it

    @property
    def length(self) -> int:
        return self.last - self.first + 1


class Skips:
    """Those of one model."""

    def __init__(self, sentry: Sentry, known: OptimizerState | None, first: int) -> None:
        self.known = known
        self._sentry = sentry
        self._before = known.passes_before if known and known.passes_before >= 0 else first - 1
        self._streaks: deque[Streak] = deque(maxlen=MAX_PASSES)
        self._skipped = 0
        self._notes: dict[str, Any] = {}
        self._alert: Alert | None = None
        self._next_save = 0

    def add(
        self,
        first: int,
        last: int,
        made: BackwardPass,
        loss: float | None,
        site: Site | None,
        **notes: Any,
    ) -> None:
        """The passes with these numbers taught nothing. They may have been added before."""
        streak = Streak(first, last, handling.epoch())
        while self._streaks and self._streaks[-1].last + 1 >= streak.first:
            earlier = self._streaks.pop()
            self._skipped -= earlier.length
            earlier.first, earlier.last = min(earlier.first, first), max(earlier.last, streak.last)
            earlier.epochs += earlier.epoch != streak.epoch
            earlier.epoch, streak = streak.epoch, earlier
        if streak.alert is None:
            streak.alert = Alert("skipped", [made], loss, self.known, site=site)
            if self._streaks:
                self._streaks[-1].alert = None
        self._streaks.append(streak)
        self._skipped += streak.length
        self._notes.update(notes)
        self._judge(streak, made)

    def _judge(self, streak: Streak, latest: BackwardPass) -> None:
        sentry = self._sentry
        collapsed = self._notes.get("scale", 1) <= MIN_SCALE
        collapsed = collapsed and streak.length >= MIN_STREAK_AT_MIN_SCALE
        mostly = self._skipped >= max(MIN_ALARMING, SKIPPED_PER_TRAINED * self._trained())
        if not (collapsed or mostly or streak.length >= MIN_ALARMING) or sentry.yields_to():
            return
        hopeless = streak.length >= MAX_STREAK or (
            streak.epochs > 2 and streak.length >= MIN_ALARMING
        )
        running = not self._notes.get("estimated")
        stops = sentry.stops and running and (collapsed or hopeless)
        stops = stops and not handling.is_trial(self.known)
        if stops or self._skipped >= self._next_save:
            is_news, self._next_save = not self._next_save, 2 * self._skipped
            alert = self.save()
            if is_news:
                alert.save_capsule([latest], "")
                current_session().writer.notify_supervisor()
            if stops:
                sentry.stop(alert)
            if sentry.watcher:  # the job may get out of it, and be killed later
                call_after(1, sentry.watcher.guard(self.finish))

    def _trained(self) -> int:
        return max(self._sentry.passes - self._before - self._skipped, 0)

    @property
    def is_skipping(self) -> bool:
        return bool(self._streaks) and self._streaks[-1].last >= self._sentry.passes

    def save(self, **changes: Any) -> Alert:
        streak = self._streaks[-1]
        assert streak.alert
        if self._alert:
            self._alert.withdraw()
        self._alert = streak.alert
        ongoing = self.is_skipping or changes.get("dropped")
        counts = {"skipped": self._skipped, "trained": self._trained()}
        if self._notes.get("estimated"):
            changes["frame"] = None  # the loop is over
        self._alert.save(**counts, streak=streak.length if ongoing else 0, **self._notes, **changes)
        return self._alert

    def finish(self, **changes: Any) -> None:
        ended = self._notes.get("estimated") and self._skipped
        if (self._skipped >= MIN_SAVED or ended) and not self._sentry.yields_to():
            self.save(**changes)

    def forget(self) -> None:
        """The job did step with these passes."""
        self._skipped = 0
        if self._alert:
            self._alert.save(skipped=0, streak=0)
