"""Reads the binary profile that `cProfile -o` and `dump_stats` save."""

from __future__ import annotations

import functools
import marshal
from typing import Annotated

import msgspec

from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.base import Frame, Origin
from torchmedic.sources import isolation
from torchmedic.sources.hotspots import MAX_ROWS, HotspotRow, HotspotTable
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.ownership import is_own
from torchmedic.sources.unreadable import NotALog

REFERABLE = 0x80  # a flag in marshal's type codes
MAX_NAME = 500  # characters
BUILT_IN = "~"  # in place of a file
MAX_CALLERS = 60  # followed upwards in search of the user's code

Seconds = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]
Number = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Function = tuple[str, Number, str]  # file, line, name
# Calls without and with recursion, seconds without and with callees.
CallerStats = tuple[Number, Number, Seconds, Seconds]
# The pure-Python profiler records only a count for each caller.
Stats = dict[Function, tuple[Number, Number, Seconds, Seconds, dict[Function, CallerStats | int]]]


def is_pstats(head: bytes) -> bool:
    """Whether the file starts like a marshalled dict whose first key is a tuple of three."""
    kinds = bytes(byte & ~REFERABLE for byte in head[:2])
    return kinds + head[2:3] == b"{)\x03" or kinds + head[2:6] == b"{(\x03\0\0\0"


def read_pstats(data: bytes, source: str, options: ReadOptions) -> Evidence:
    what = f"{source}: a profile that cannot be read"
    return isolation.call(_read, data, source, options.own_packages, what=what)


def _read(data: bytes, source: str, own_packages: tuple[str, ...]) -> Evidence:
    try:
        stats = msgspec.convert(marshal.loads(data), Stats)
    except msgspec.ValidationError:
        raise NotALog(f"{source}: marshalled data, but not a profile") from None
    except (EOFError, ValueError, TypeError, SystemError):
        raise NotALog(f"{source}: a profile that is cut short or damaged") from None
    callers = _Callers(stats, own_packages)
    table = HotspotTable("functions", sum(max(0.0, figures[2]) for figures in stats.values()))
    for function in sorted(stats, key=lambda function: -stats[function][3])[:MAX_ROWS]:
        file, line, name = function[0][-MAX_NAME:], function[1], function[2][:MAX_NAME]
        _, calls, own, seconds, _ = stats[function]
        if file == BUILT_IN:  # named as in the printed table, so that one pattern serves both
            file, name = "", "{" + name.removeprefix("<").removesuffix(">") + "}"
        where = f"{file}:{line}({name})" if file else name
        text = f"{calls} calls, {seconds:.3f} s in {where}"
        figures = max(0, calls), max(0.0, own), max(0.0, seconds)
        origin, caller = Origin(source=source), callers.own(function)
        table.add(HotspotRow(name, file.replace("\\", "/"), *figures, text, origin, caller))
    return Evidence(table.hotspots(1))


class _Callers:
    def __init__(self, stats: Stats, own_packages: tuple[str, ...]) -> None:
        self._stats = stats
        self._own_packages = own_packages
        # `strip_dirs` leaves nothing by which to tell a library's file from the user's.
        self._has_folders = any("/" in file or "\\" in file for file, _, _ in stats)
        self._main_caller = functools.cache(self._find_main_caller)

    def own(self, function: Function) -> Frame | None:
        """Returns the user's function through which most of this function's time is reached."""
        for _ in range(MAX_CALLERS * self._has_folders):
            caller = self._main_caller(function)
            if caller is None:
                break
            file, line, name = function = caller
            if file != BUILT_IN and is_own(file, self._own_packages):
                return Frame(file=file, line=line, function=name, own=True)
        return None

    def _find_main_caller(self, function: Function) -> Function | None:
        edges = self._stats[function][4] if function in self._stats else {}
        weights = {
            caller: edge if isinstance(edge, int) else edge[3]
            for caller, edge in edges.items()
            if caller != function
        }
        return max(weights, key=weights.__getitem__, default=None)
