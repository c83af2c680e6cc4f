"""Everything that this process can say about where it stands, as plain data."""

from __future__ import annotations

import linecache
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from ...core.loaders import Loaders
from ...core.own_code import is_own, is_own_file
from ...core.probe_frames import is_ours
from ...core.session import current_session
from . import activity, recorder
from .blocks import LONGEST_CODE, blocks_around
from .membership import membership

Plain = dict[str, Any]


def look(thread: int, is_worker: bool, must_stop: Callable[[], bool]) -> Plain:
    grouped = membership.size > 1
    before = grouped and membership.counters()
    doing, frame = activity.observe(thread, must_stop)
    frames = _described(reversed(list(traceback.walk_stack(frame)))) if frame else []
    if is_worker:
        return {"activity": doing, "frames": frames}
    dump = recorder.thinned(with_stacks=True, innermost=frame) if grouped else {}
    if grouped and membership.counters() != before:
        doing = "working"
    feeds = [feed for feed in list(Loaders.current().recent) if feed.iterator and not feed.ended]
    return {
        **_common(frames, dump),
        "activity": doing,
        "paired": recorder.paired_call(frame) if grouped and frame else None,
        "workers": next((feed.pids for feed in reversed(feeds) if feed.pids), []),
    }


def farewell(error: BaseException | None) -> Plain:
    if error is None:
        walked = list(traceback.walk_stack(sys._getframe()))[::-1]
    else:
        walked = list(traceback.walk_tb(error.__traceback__))
    dump = recorder.thinned(with_stacks=error is not None, failed=error is not None)
    return {
        **_common(_described(walked), dump, with_blocks=error is not None),
        "activity": "left" if error is None else "failed",
        "joined_ns": membership.joined_ns,
        "left_ns": time.time_ns(),
    }


def _common(frames: list[Plain], dump: Plain, with_blocks: bool = True) -> Plain:
    lines = {(frame["file"], frame["line"]) for frame in frames if frame["own"]}
    for entry in dump.get("entries", ()):
        if not entry.get("retired"):
            places = ((frame["filename"], frame["line"]) for frame in entry.get("frames", ()))
            lines.update(place for place in places if is_own_file(place[0]))
    return {
        "rank": current_session().progress.rank() if membership.rank is None else membership.rank,
        "step": current_session().progress.steps if current_session().progress.events else None,
        "frames": frames,
        "blocks": blocks_around(lines) if with_blocks and membership.size > 1 else [],
        "dump": dump,
    }


def _described(walked: Iterable[tuple[FrameType, int]]) -> list[Plain]:
    frames: list[Plain] = []
    for frame, line in walked:
        code = frame.f_code
        if code.co_name == "spawn_main":  # the line above it is multiprocessing's, not the user's
            frames.clear()
        if not is_ours(code):
            text = linecache.getline(code.co_filename, line or 0).strip()[:LONGEST_CODE]
            frames.append(
                {
                    "file": code.co_filename,
                    "line": line or 0,
                    "function": code.co_name,
                    "code": text,
                    "own": is_own(frame),
                }
            )
    return frames
