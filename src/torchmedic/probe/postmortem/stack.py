"""An exception's frames, with their variables."""

from __future__ import annotations

import ast
import itertools
import linecache
import re
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from ..core import hidden_hook
from ..core.own_code import Site, frame_at, is_own, is_own_file
from ..core.probe_frames import HOME, is_ours
from ..introspect import source
from ..introspect.frame_locals import MAY_DROP_WHILE_TRACED, drop_snapshot
from ..introspect.tensors import values
from . import Record

MAX_FRAMES = 200  # half from each end, for a runaway recursion


class Level:
    """One frame of a traceback."""

    def __init__(self, entry: TracebackType) -> None:
        self.frame = entry.tb_frame
        self.code = self.frame.f_code
        self.site = Site(self.code.co_filename, entry.tb_lineno or 0, self.code.co_name)
        self.module = str(self.frame.f_globals.get("__name__"))
        self.own = is_own(self.frame)
        self._instruction = entry.tb_lasti
        self._locals: dict[str, Any] | None = None

    @property
    def locals(self) -> dict[str, Any]:
        if self._locals is None:
            self._locals = locals_of(self.frame)
        return self._locals

    @property
    def names(self) -> dict[str, Any]:
        return {**self.frame.f_globals, **self.locals}

    @property
    def nesting(self) -> list[ast.AST]:
        return source.nesting(self.site.file, self.site.line)

    def named(self) -> dict[str, Any]:
        """What the failing statement refers to, under the names that it uses."""
        names = self.names
        nodes = (
            n for part in source.expressions(self.nesting[-1]) for n in source.references(part)
        )
        found = {ast.unparse(node): source.look_up(node, names) for node in nodes}
        return {name: thing for name, thing in found.items() if thing is not source.MISSING}

    def record(self, with_values: bool) -> Record:
        linecache.lazycache(self.site.file, self.frame.f_globals)
        described = _place(self.site, self.own)
        named = self.named().items() if with_values else ()
        return {**described, "span": self._span(), "values": values(named)}

    def _span(self) -> list[int] | None:
        positions: Any = getattr(self.code, "co_positions", tuple)()  # from Python 3.11
        at = next(itertools.islice(positions, max(self._instruction, 0) // 2, None), None)
        if not at or None in at or at[0] != at[1]:
            return None
        line = linecache.getline(self.site.file, self.site.line)
        indent = len(line) - len(line.lstrip())
        return [len(line.encode()[:column].decode(errors="ignore")) - indent for column in at[2:]]


def locals_of(frame: FrameType) -> dict[str, Any]:
    copy = dict(frame.f_locals)
    if MAY_DROP_WHILE_TRACED or not hidden_hook.is_any_set():
        drop_snapshot(frame)
    return copy


def _place(site: Site, own: bool) -> Record:
    return {**vars(frame_at(site)), "own": own}


class Stack:
    def __init__(self, error: BaseException) -> None:
        levels = []
        entry = error.__traceback__
        while entry:
            if not is_ours(entry.tb_frame.f_code):
                levels.append(Level(entry))
            entry = entry.tb_next
        half = MAX_FRAMES // 2
        self.levels = levels if len(levels) <= MAX_FRAMES else levels[:half] + levels[-half:]
        self.own = next((level for level in reversed(self.levels) if level.own), None)

    def within(self, module: str | tuple[str, ...], *functions: str) -> list[Level]:
        """The frames of these functions of a module or package, outermost first."""
        prefixes = tuple(f"{name}." for name in ([module] if isinstance(module, str) else module))
        return [
            level
            for level in self.levels
            if f"{level.module}.".startswith(prefixes) and level.site.function in functions
        ]

    def variables(self) -> Iterator[tuple[str, Any]]:
        """Every variable in reach, the innermost frame's first."""
        for level in reversed(self.levels):
            yield from (level.names if level.own else level.locals).items()

    def records(self, with_values: bool) -> list[Record]:
        telling = (self.own, *self.levels[-1:]) if with_values else ()
        return [level.record(level in telling) for level in self.levels]


def dumped_frames(dump: str) -> list[Record]:
    """The frames that faulthandler wrote, outermost first."""
    rows = re.findall(r'^  File "(.+)", line (\d+) in (.+)$', dump, re.MULTILINE)
    sites = [Site(file, int(line), function) for file, line, function in reversed(rows)]
    # A forked worker's stack starts with its parent's frames.
    starts = [n for n, site in enumerate(sites) if site.function in ("_worker_loop", "in_child")]
    theirs = [site for site in sites[max(starts, default=0) :] if not site.file.startswith(HOME)]
    return [_place(site, is_own_file(site.file)) for site in theirs]
