"""Numbers the runs of one log, once the facts of each part of it are known."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator
from typing import NamedTuple

from torchmedic.model.facts import Exit, Line
from torchmedic.model.series import Series
from torchmedic.probe.schema.base import Fact
from torchmedic.probe.schema.errors import Raised
from torchmedic.probe.schema.positions import Position

_ERROR_WORD = re.compile(r"(?i)error|fatal|not found|can't open")


class LogPart(NamedTuple):
    """The facts of a log from one possible start of a run to the next."""

    line: int
    facts: list[Fact]  # in the order of their lines
    has_steps: bool
    # The lines of two uncaught exceptions that one run cannot both have raised.
    crash_pairs: list[tuple[int, int]]


def runs_of(parts: list[LogPart]) -> list[tuple[int, list[Fact]]]:
    """Returns each run's first line and facts."""
    runs: list[tuple[int, list[Fact]]] = []
    for part in parts:
        for line, facts in _split(part):
            if runs and line == part.line and _continues_run(runs[-1][1], part):
                runs[-1][1].extend(facts)
            else:
                runs.append((line, facts))
    return runs


def _continues_run(earlier: list[Fact], part: LogPart) -> bool:
    """Whether what looked like a start was only a rank that printed late, or a next command."""
    before, after = _exits(earlier), _exits(part.facts)
    crashed = any(isinstance(fact, Raised) and fact.fatal for fact in earlier)
    if crashed and not before and any(map(_is_exit_report, after)):
        return True  # this launcher would have reported the earlier crash too
    # The logs of one job's nodes, put one after the other.
    for writers in (_slurm_tasks, _nodes, _ranks_with_positions):
        ended, ending = writers(earlier), writers(part.facts)
        if ended and ending and ended.isdisjoint(ending):
            return True
    return not (part.has_steps or after or any(map(_shows_error, part.facts)))


def _exits(facts: list[Fact]) -> list[Exit]:
    return [fact for fact in facts if isinstance(fact, Exit) and fact.status]


def _slurm_tasks(facts: list[Fact]) -> set[object]:
    texts = (end.text for end in _exits(facts))
    return {task for text in texts for task in re.findall(r"srun: .*tasks? ([\d,-]+):", text)}


def _nodes(facts: list[Fact]) -> set[object]:
    """Returns the first rank of each node whose torchrun reports a root cause."""
    ranked = ((end.origin.rank, end.text) for end in _exits(facts) if end.first)
    return {
        rank - int(local)
        for rank, text in ranked
        if rank is not None
        for local in re.findall(r"local_rank: (\d{1,7})", text)
    }


def _ranks_with_positions(facts: list[Fact]) -> set[object]:
    return {rank for fact in facts if isinstance(fact, Position) for rank in fact.origin.ranks}


def _shows_error(fact: Fact) -> bool:
    if isinstance(fact, Line):
        return bool(_ERROR_WORD.search(fact.text))
    return isinstance(fact, Series) or (isinstance(fact, Raised) and fact.fatal)


def _split(part: LogPart) -> Iterator[tuple[int, list[Fact]]]:
    """Splits a part into the runs that printed nothing but their tracebacks."""
    reports = [fact.origin.line or 0 for fact in part.facts if _is_exit_report(fact)]
    starts = [part.line]
    for first, second in part.crash_pairs:
        between = reports[bisect.bisect(reports, first) : bisect.bisect(reports, second)]
        if between or not reports:  # else both are of ranks that one launcher started
            starts.append(max([first, *between]) + 1)
    runs: list[list[Fact]] = [[] for _ in starts]
    for fact in part.facts:
        runs[max(0, bisect.bisect(starts, fact.origin.line or starts[-1]) - 1)].append(fact)
    return zip(starts, runs, strict=True)


def _is_exit_report(fact: Fact) -> bool:
    """Whether it is a launcher's report that a process has ended."""
    if isinstance(fact, Raised):
        return fact.is_launchers
    origin = fact.origin
    return isinstance(fact, Exit) and bool(fact.first or origin.ranks or origin.local_ranks)
