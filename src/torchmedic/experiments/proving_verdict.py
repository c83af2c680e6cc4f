"""What the timed runs of a job, with and without a fix, prove."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median

from torchmedic.model.findings import Proof
from torchmedic.probe.schema.timed_run import TimedRun

UNIT = "seconds per step"
MIN_GAIN = 0.05  # a few runs can agree closely by chance
RUNS_TO_DROP_ONE = 5  # of this many, the slowest is put down to the machine


def verdict(change: str, unchanged: Sequence[TimedRun], changed: Sequence[TimedRun]) -> Proof:
    slow, fast = _step_times(unchanged), _step_times(changed)
    before, after = median(slow), median(fast)
    spread = max(slow[-1] - slow[0], fast[-1] - fast[0])
    proven = before - after > max(spread, MIN_GAIN * before) and fast[-1] < slow[0]
    same, weights = _weights(unchanged, changed)
    times = f"{_ms(before)} a step before, {_ms(after)} after"
    if proven:
        speed = f"{before / after:.{2 if before < 1.1 * after else 1}f}x faster"
    elif after - before > spread:
        speed = f"not proven: it got slower ({times})"
    else:
        speed = f"not proven: {times}, and identical runs differ by {_ms(spread)}"
    return Proof(
        before=before,
        after=after,
        spread=spread,
        unit=UNIT,
        same_weights=same,
        proven=proven,
        change=change,
        summary=f"{speed}{', ' if proven else '; '}{weights}",
    )


def _step_times(runs: Sequence[TimedRun]) -> list[float]:
    times = sorted(run.seconds / run.steps for run in runs)
    return times[:-1] if len(times) >= RUNS_TO_DROP_ONE else times


def _weights(unchanged: Sequence[TimedRun], changed: Sequence[TimedRun]) -> tuple[bool | None, str]:
    before, after = ({run.weights for run in runs} for runs in (unchanged, changed))
    if None in before | after:
        return None, "weights not compared: they could not be read"
    if len(before) > 1:
        return None, "weights not compared: they differ between identical runs too"
    return (True, "same weights") if before == after else (False, "different weights")


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds >= 0.01 else 2}f} ms"
