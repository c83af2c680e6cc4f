"""Adds the steps, phases, modules and lines to the profiler's Chrome trace, and compresses it."""

from __future__ import annotations

import gzip
import itertools
import json
import mmap
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from ...schema.profile import TRACE
from .event_tree import EventTree
from .recording import RAW_TRACE, Recording

HEAD_BYTES = 4 << 20  # the properties of the devices come before the events
SHORTEST_NS = 20_000  # shorter lines would outnumber the operators, and show nothing
PHASE_TRACK, LINE_TRACK = 1 << 30, (1 << 30) + 1  # above any thread's id
STEP_MARK = "Optimizer.step#"
_UNFINISHED = re.compile(rb'[^}]*"dur":\s*([\d.]+)[^}]*"finished":\s*false')

Span = tuple[Any, int, int]


def save(recording: Recording, tree: EventTree, first_step: int) -> None:
    writer = recording.watcher.session.writer
    draft = writer.path("trace-draft")
    _close_last_step(recording, tree, writer.path(RAW_TRACE))
    with open(writer.path(RAW_TRACE), "rb") as raw, gzip.open(draft, "wb", 3) as packed:
        head = raw.read(HEAD_BYTES)
        opening = re.search(rb'"traceEvents"\s*:\s*\[(?=\s*\{)', head)
        base = re.search(rb'"baseTimeNanoseconds"\s*:\s*(\d+)', head)
        packed.write(head[: opening.end() if opening else 0])
        if opening:
            offset = recording.offset - (int(base[1]) if base else 0)
            events = _events(recording, tree, first_step, offset)
            packed.write("".join(f"\n{json.dumps(event)}," for event in events).encode())
        packed.write(head[opening.end() if opening else 0 :])
        shutil.copyfileobj(raw, packed)
    os.chmod(draft, 0o600)  # like every file in the folder: it holds the user's paths
    os.replace(draft, writer.path(TRACE))


def _close_last_step(recording: Recording, tree: EventTree, path: str) -> None:
    """The profiler stops inside `Optimizer.step`, which then seems to last until it is done."""
    starts = [start for name, start, _ in tree.marks if name.startswith(STEP_MARK)]
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as raw:
        at = raw.rfind(f'"{STEP_MARK}'.encode())
        found = _UNFINISHED.match(raw[at : at + 1000]) if at >= 0 and starts else None
        if found:
            lasted = max(recording.bounds[-1] + recording.offset - max(starts), 0) // 1000
            text = str(min(lasted, int(float(found[1])))).ljust(len(found[1]))
            raw[at + found.start(1) : at + found.end(1)] = text.encode()


def _events(
    recording: Recording, tree: EventTree, first_step: int, offset: int
) -> Iterator[dict[str, Any]]:
    pid, thread, tracer = os.getpid(), threading.get_native_id(), recording.tracer

    def drawn(track: int, kind: str, name: str, start: int, end: int) -> dict[str, Any]:
        times = {"ts": (start + offset) / 1e3, "dur": (end - start) / 1e3}
        return {"ph": "X", "cat": kind, "name": name, "pid": pid, "tid": track, **times}

    for track, name in ((PHASE_TRACK, "phases"), (LINE_TRACK, "your lines")):
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": track, "args": {"name": name}}
    for number, (start, end) in enumerate(itertools.pairwise(_bounds(recording, tree)), first_step):
        yield drawn(thread, "user_annotation", f"ProfilerStep#{number}", start, end)
    last = tracer.starts[-1] if tracer.starts else 0
    for (start, phase), (end, _) in itertools.pairwise([*recording.changes, (last, "")]):
        if end > start:
            yield drawn(PHASE_TRACK, "phase", phase, start, end)
    modules = (tracer.modules.chains[where[2]] for where in tracer.positions)
    for name, start, end in _spans(tracer.starts, modules):
        yield drawn(thread, "python_function", f"nn.Module: {name}", start, end)
    lines = (tracer.lines.chains[where[1]] for where in tracer.positions)
    for (file, line, function), start, end in _spans(tracer.starts, lines):
        if end - start > SHORTEST_NS:
            name = f"{os.path.basename(file)}:{line} in {function}"
            yield drawn(LINE_TRACK, "line", name, start, end)


def _bounds(recording: Recording, tree: EventTree) -> Iterator[int]:
    """A step is counted just inside `Optimizer.step`, and slices on one track must nest."""
    steps = [(start, end) for name, start, end in tree.marks if name.startswith(STEP_MARK)]
    for bound in recording.bounds:
        around = (end for start, end in steps if start < bound + recording.offset < end)
        yield max((end - recording.offset + 1 for end in around), default=bound)


def _spans(starts: list[int], chains: Iterable[tuple[Any, ...]]) -> Iterator[Span]:
    """Turn the chain of callers at each moment into each caller's start and end."""
    opened: list[tuple[Any, int]] = []
    for moment, chain in itertools.chain(zip(starts, chains, strict=True), [(max(starts), ())]):
        same = zip(opened, chain, strict=False)
        kept = sum(1 for _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1], same))
        while len(opened) > kept:
            yield *opened.pop(), moment
        opened += [(link, moment) for link in chain[kept:]]
