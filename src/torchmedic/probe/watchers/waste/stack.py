"""Tells from a stack what the job is doing. This rests on the names of torch's private files."""

from __future__ import annotations

import inspect
import os
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.utils.data import dataloader

from ...core.own_code import Site, frame_at, is_own
from ...core.probe_frames import HOME

# What the job is doing. Of several that a stack shows, the earliest here counts.
MEASURING, COMPILING, PRINTING, RECORDING = "measuring", "compiling", "printing", "recording"
ENDING, AWAITING, LOADING, WORKING = "ending", "awaiting", "loading", "working"
_ORDER = (MEASURING, COMPILING, PRINTING, RECORDING, ENDING, AWAITING, LOADING)
_LOADER = "loader"
_FILES = {
    # A profile does its sums in a step's hook.
    HOME.replace(os.sep, "/") + "progress.py": MEASURING,
    "/torch/profiler/profiler.py": MEASURING,
    "/torch/_dynamo/convert_frame.py": COMPILING,
    "/torch/_tensor_str.py": PRINTING,
    "/torch/fx/traceback.py": RECORDING,
    "/torch/utils/data/_utils/fetch.py": LOADING,
    "/torch/utils/data/dataloader.py": _LOADER,
}
MAX_LINES = 5


class Inside(NamedTuple):
    """Where a loader stands in the user's dataset, sampler or collate function."""

    line: Site | None
    entry: Site | None  # the outermost of the user's lines there
    callee: str  # the library function that `line` is in, or that the loader called


class Reading(NamedTuple):
    doing: str
    site: Site | None  # the user's nearest line outside any loader
    inside: Inside | None
    leaf: tuple[str, int] | None  # the line that is executing, in whoever's code


def _codes(kind: type) -> list[CodeType]:
    functions = (inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each))
    return [function.__code__ for function in functions]


_METHODS = {id(code): LOADING for code in _codes(dataloader._SingleProcessDataLoaderIter)}
for _code in _codes(dataloader._MultiProcessingDataLoaderIter):
    _METHODS[id(_code)] = ENDING if _code.co_name == "_shutdown_workers" else AWAITING
_kinds: dict[str, str] = {}


def _kind_of(file: str) -> str:
    path = file.replace(os.sep, "/")
    kind = next((kind for end, kind in _FILES.items() if path.endswith(end)), "")
    return _kinds.setdefault(file, kind)


def read(frame: FrameType | None, in_worker: bool = False) -> Reading:
    """A forked worker's stack goes on into its parent's, so there it ends at the fetcher."""
    seen: set[str] = set()
    own: list[Site] = []
    inside, leaf, below, callee = None, frame, None, None
    while frame:
        code = frame.f_code
        kind = _kinds.get(code.co_filename)
        if kind is None:
            kind = _kind_of(code.co_filename)
        if kind == _LOADER:
            kind = _METHODS.get(id(code), "")
        if kind:
            seen.add(kind)
            if inside is None and kind in (LOADING, AWAITING):
                inside, own = _inside(own, callee if own else below), []
                if in_worker:
                    break
        elif is_own(frame):
            callee = callee if own else below
            own.append(Site(code.co_filename, frame.f_lineno or 0, code.co_name))
        if code.co_name == "__torch_dispatch__":  # a subclass, at work for the line above
            leaf = frame.f_back
        if not code.co_filename.startswith(HOME) and code.co_name[0] != "<":
            below = frame
        frame = frame.f_back
    doing = next((kind for kind in _ORDER if kind in seen), WORKING)
    at = leaf and (leaf.f_code.co_filename, leaf.f_lineno or 0)
    return Reading(doing, own[0] if own else None, inside, at)


def _inside(own: list[Site], callee: FrameType | None) -> Inside:
    name = ""
    if callee:
        function = getattr(callee.f_code, "co_qualname", callee.f_code.co_name)
        name = f"{str(callee.f_globals.get('__name__')).partition('.')[0]}:{function}"
    return Inside(own[0], own[-1], name) if own else Inside(None, None, name)


def dearest_lines(samples: list[tuple[Inside, float]]) -> list[dict[str, Any]]:
    """A line's callee is named only if it takes most of that line's time."""
    lines: dict[object, list[tuple[Inside, float]]] = {}
    for inside, seconds in sorted(samples, key=lambda pair: -pair[1]):
        lines.setdefault(inside.line or inside.callee, []).append((inside, seconds))
    totals = [(sum(seconds for _, seconds in parts), *parts[0]) for parts in lines.values()]
    return [
        {
            "frame": frame_at(top.line),
            "entry": frame_at(top.entry) if top.entry != top.line else None,
            "name": top.callee if 2 * seconds > total else "",
            "seconds": total,
        }
        for total, top, seconds in sorted(totals, key=lambda each: -each[0])[:MAX_LINES]
    ]
