"""Finds the failure of a loader worker or a helper thread, and the errors that follow it."""

from __future__ import annotations

import re

from torchmedic.analysis.error_matches import anchored, ended_well
from torchmedic.analysis.signals import WORKER_DIED
from torchmedic.rules import ErrorMatch, Evidence, Raised, error_matches

LOADER_GAVE_UP = f"{WORKER_DIED}|Pin memory thread exited unexpectedly|DataLoader timed out"
BROKEN_CHANNEL = ("EOFError", "BrokenPipeError", "ConnectionResetError", "ConnectionRefusedError")


def loader_consequences(evidence: Evidence) -> list[Raised]:
    """List the errors of the process that was left waiting, and of its remaining workers."""
    return [
        raised
        for raised in evidence.failures()
        if re.search(LOADER_GAVE_UP, raised.text)
        or (raised.name in BROKEN_CHANNEL and raised.passes("multiprocessing/"))
    ]


def background_matches(
    evidence: Evidence, anchors: tuple[str, ...], *patterns: str
) -> list[ErrorMatch]:
    """Also match errors in a queue's feeder or the pinning thread, which leave the job waiting."""
    if (errors := error_matches(evidence, *anchored(anchors, *patterns))) or ended_well(evidence):
        return errors
    return [
        ErrorMatch(raised, match, raised)
        for raised in evidence.of(Raised)
        if raised.calls("_feed", "_pin_memory_loop")
        if (match := next(filter(None, (re.search(each, raised.text) for each in patterns)), None))
    ]
