"""Draws a memory timeline from the user's own torch.profiler."""

from __future__ import annotations

import gzip
import os
import sys
from pathlib import Path

import msgspec

from torchmedic.model.errors import TorchmedicError
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis
from torchmedic.model.usage import Memory, MemoryTimeline
from torchmedic.reports.redaction import redacted
from torchmedic.sources.allocations import replay_recorded

ENDINGS = (".html", ".json", ".json.gz")


def memory_timeline(prof: object, path: str | os.PathLike[str], device: object = None) -> Memory:
    """Write the memory timeline of a finished profiler to .html, .json or .json.gz.

    It takes the place of `prof.export_memory_timeline`, and needs only `profile_memory=True`.
    `with_stack=True` adds modules and lines. `device` defaults to the fullest accelerator, or
    else the CPU. Returns the figures at the peak.
    """
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path).endswith(ENDINGS):
        raise TorchmedicError(f"no memory timeline: {path!r} must end in .html, .json or .json.gz")
    timeline = _timeline(prof, device)
    try:
        Path(path).write_bytes(_encoded(timeline, os.fspath(path)))
    except OSError as error:
        raise TorchmedicError(f"{os.fspath(path)}: cannot be written: {error.strerror}") from None
    return timeline.memory


def _timeline(prof: object, device: object) -> MemoryTimeline:
    if "torch" not in sys.modules:
        needs = f"it needs a torch.profiler.profile, and got a {type(prof).__name__}"
        raise TorchmedicError(f"no memory timeline: {needs}")
    from torchmedic.probe.modes.profile import user_profiler

    try:
        return replay_recorded(user_profiler.allocations(prof, device))
    except user_profiler.UnusableProfiler as error:
        raise TorchmedicError(f"no memory timeline: {error}") from None


def _encoded(timeline: MemoryTimeline, name: str) -> bytes:
    if name.endswith(".html"):
        from torchmedic.reports.html import as_html

        diagnosis = Diagnosis(outcome="unknown", memory=timeline.memory)
        return as_html(diagnosis, Evidence([timeline])).encode()
    fields = ("memory", "moments", "sizes", "step_starts")
    timeline = redacted(timeline)
    content = msgspec.json.encode({field: getattr(timeline, field) for field in fields})
    return gzip.compress(content) if name.endswith(".gz") else content
