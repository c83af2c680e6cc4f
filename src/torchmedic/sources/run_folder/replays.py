"""Adds what a replay found to the facts of the run that it reproduced."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torchmedic.model.evidence import Evidence
from torchmedic.model.run_folder import REPLAY_PREFIX, REPRODUCED_FILE, numbered
from torchmedic.probe.schema.base import Fact, with_origin
from torchmedic.probe.schema.error_context import ErrorContext
from torchmedic.probe.schema.errors import Raised
from torchmedic.probe.schema.numerics import Capsule, NonFinite, ReplayTrace


def latest_reproduction(record: Path) -> Path | None:
    found = (path for _, path in reversed(numbered(record, REPLAY_PREFIX)))
    return next((each for each in found if (each / REPRODUCED_FILE).is_file()), None)


def replayed_facts(replay: Evidence, first: list[Fact]) -> list[Fact]:
    """Return what the replay found of the recorded failure, under that failure's process and model.

    Any other error of the relaunch may be the replay's own doing, or a peer's reaction to it.
    """
    failure = failure_of(first)
    if failure is None:
        return []
    traces = replay.of(ReplayTrace)
    facts: list[Fact] = [replace(each, of_error=isinstance(failure, Raised)) for each in traces]
    if isinstance(failure, Raised):
        on_device = any(isinstance(f, Capsule) and f.reason == "device" for f in first)
        errors = same_errors(failure, replay.of(Raised), on_device)
        facts[:0] = [e for e in errors if e.origin.live and _detail(e) > _detail(failure)]
    fed = any(trace.fed for trace in traces)
    at = failure.origin
    facts = [with_origin(fact, model=at.model, process=at.process) for fact in facts]
    return [with_origin(fact, step=at.step) for fact in facts] if fed else facts


def failure_of(facts: Iterable[Fact]) -> NonFinite | Raised | None:
    """Return the one of a run's failures that a replay is about."""
    facts = list(facts)
    alerts = [fact for fact in facts if isinstance(fact, NonFinite)]
    alert = min(alerts, key=lambda each: each.precedence, default=None)
    error = next((f for f in facts if isinstance(f, Raised) and f.fatal and f.origin.live), None)
    crash_saved = any(isinstance(fact, Capsule) and fact.reason != "non-finite" for fact in facts)
    got_over = alert is not None and (alert.dropped or alert.recovered)
    return error if error and (crash_saved or got_over) else alert or error


def same_errors(first: Raised, errors: Iterable[Raised], on_device: bool) -> list[Raised]:
    """Where the device only failed, a replay's bounds checks raise what the CPU would."""
    fatal = (raised for raised in errors if raised.fatal)
    return [
        each
        for each in fatal
        if _is_same(each, first) or (on_device and each.context and each.context.out_of_range)
    ]


def _is_same(again: Raised, first: Raised) -> bool:
    """They may differ in figures, paths and line numbers."""
    here, there = again.own_frame, first.own_frame
    # A device reports late, compiled code has no frames, and a fed batch is loaded elsewhere.
    may_move = "CUDA" in first.message or first.passes("_dynamo/", "data/_utils/", "dataloader.py")
    moved = here and there and here.function != there.function and not may_move
    return _without_figures(again) == _without_figures(first) and not moved


def _without_figures(raised: Raised) -> tuple[str, str]:
    words = (word.strip("'\"`.,:") for word in raised.message.partition("\n")[0].split())
    return raised.name, " ".join(word for word in words if word.replace("_", "").isalpha())[:60]


def _detail(raised: Raised) -> tuple[bool, ...]:
    """Rank how much is known of an error: a value out of range, its samples, any context."""
    context = raised.context or ErrorContext()
    saw_value = bool(context.out_of_range and not context.out_of_range.inferred)
    return saw_value, bool(context.bad_samples), bool(raised.context)
