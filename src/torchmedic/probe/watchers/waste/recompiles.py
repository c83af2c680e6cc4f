"""Reads torch.compile's own record of its compilations, which is private. It hooks nothing."""

from __future__ import annotations

import dataclasses
import re
import sys
from types import ModuleType
from typing import Any

from ...core.own_code import Site, frame_at, is_own_file
from ...introspect.stack_activity import COMPILING
from ...schema.waste import Recompiles, TrainingSpan
from .totals import Totals

MAX_FUNCTIONS, MAX_REASONS, MAX_REASON_CHARACTERS = 200, 4, 300
MAX_FACTS = 10


@dataclasses.dataclass
class _CompiledFunction:
    times: int = 0
    seconds: float = 0.0
    reasons: tuple[str, ...] = ()
    limit: int | None = None


class RecompileLog:
    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._functions: dict[Site, _CompiledFunction] = {}
        self._by_frame: dict[str, _CompiledFunction] = {}  # by the number that the compiler gave it
        self._latest = next(reversed(_compilations()), None)  # those so far were the first step's

    def catch_up(self) -> None:
        records = _compilations()
        if not records or records[-1] is self._latest:
            return
        read = next((at + 1 for at, each in enumerate(records) if each is self._latest), 0)
        self._latest = records[-1]
        for record in records[read:]:
            reason = getattr(record, "recompile_reason", None)
            frame, _, ordinal = str(record.compile_id).rpartition("/")
            if record.co_name and (reason or record.cache_size):
                self._count(record, reason, frame)
            elif reason and frame in self._by_frame and ordinal.isdecimal():
                self._by_frame[frame].limit = int(ordinal)  # it met its limit, and did not compile

    def _count(self, record: Any, reason: str | None, frame: str) -> None:
        site = Site(record.co_filename or "", record.co_firstlineno or 0, record.co_name)
        if site not in self._functions and len(self._functions) >= MAX_FUNCTIONS:
            return
        function = self._by_frame[frame] = self._functions.setdefault(site, _CompiledFunction())
        function.seconds += record.entire_frame_compile_time_s or 0.0
        function.times += not record.fail_type
        if reason := reason or _last_failure(site):
            reason = re.sub(r"^\d+/\d+(?:_\d+)?: ", "", reason)[:MAX_REASON_CHARACTERS]
            function.reasons = (reason, *function.reasons)[:MAX_REASONS]

    def facts(self, span: TrainingSpan) -> list[Recompiles]:
        ranked = sorted(self._functions.items(), key=lambda p: (not p[1].limit, -p[1].times))
        return [
            Recompiles(
                span=span,
                seconds=function.seconds,
                function=dataclasses.replace(frame, own=_is_own(site)),
                times=function.times,
                reasons=function.reasons,
                limit=function.limit,
                called=frame_at(self._totals.top(COMPILING)),
            )
            for site, function in ranked[:MAX_FACTS]
            if (function.times > 1 or function.limit) and (frame := frame_at(site))
        ]


def _is_own(site: Site) -> bool:
    # Any attribute would make a lazy module import.
    modules = sys.modules.copy().items()
    files = ((name, vars(m).get("__file__")) for name, m in modules if type(m) is ModuleType)
    return is_own_file(site.file, next((name for name, file in files if file == site.file), ""))


def _compilations() -> list[Any]:
    return list(getattr(sys.modules.get("torch._dynamo.utils"), "_compilation_metrics", ()))


def _last_failure(site: Site) -> str:
    """Before torch 2.7 the record holds no reason."""
    failures = getattr(sys.modules["torch._dynamo.utils"], "guard_failures", {})
    for code, reasons in list(failures.items()):
        if reasons and (code.co_filename, code.co_firstlineno, code.co_name) == site:
            return str(reasons[-1])
    return ""
