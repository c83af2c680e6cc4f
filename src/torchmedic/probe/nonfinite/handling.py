"""Tells from the job's source whether it may deal with a non-finite value by itself."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys

from ..optimizers import Known
from ..ownership import own_lines
from ..passes import passes

# A job that tests for NaN gets to the end of its epoch, and at least this many passes, to act.
MIN_PASSES = 8
MAX_PASSES, MAX_PASSES_WITHOUT_LOADER = 1000, 100
_TEST = r"(?i)is_?nan|is_?inf|finite|\bnan\b|diverge|(\b\w+) != \1\b"
_RESTORES = r"(?i)load|restor|roll_?back|revert|reset_|reinit|copy_"
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class GracePeriod:
    """The time that the job gets to roll back or to leave its loop."""

    def __init__(self, known: Known | None, number: int) -> None:
        """`number` is that of the current pass."""
        files = {file for file, _ in [*own_lines(sys._getframe()), *(known.stack if known else ())]}
        self.in_sweep = is_trial(known)
        self.granted = self.in_sweep or any(map(_reacts, files))
        self._start, self._epoch = number, epoch()

    def is_over(self, number: int) -> bool:
        waited = number - self._start
        if self._epoch is None:
            return waited >= MAX_PASSES_WITHOUT_LOADER
        return waited >= (MAX_PASSES if epoch() == self._epoch else MIN_PASSES)


def epoch() -> int | None:
    """A number that changes with each epoch, if there is a DataLoader."""
    lanes = passes.fresh or passes.lanes
    return lanes[-1].ordinal if lanes else None


def is_trial(known: Known | None) -> bool:
    """Whether the optimizer was built by a search library, or in a loop that is still running."""
    if known is None:
        return False
    running = own_lines(sys._getframe())
    return known.in_search or any(
        isinstance(node, _LOOPS)
        and node.lineno <= line <= (node.end_lineno or 0)
        and any(at == file and node.lineno <= now <= (node.end_lineno or 0) for at, now in running)
        for file, line in known.stack
        for node in _nodes(file)
    )


@functools.lru_cache(maxsize=32)
def _nodes(file: str) -> list[ast.AST]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, (*_LOOPS, ast.If, ast.Try))]


@functools.lru_cache(maxsize=32)
def _reacts(file: str) -> bool:
    """Whether a test for NaN leads to `break`, `return` or a call that restores weights."""
    nodes = _nodes(file)
    tests = [n for n in nodes if isinstance(n, ast.If) and re.search(_TEST, ast.unparse(n.test))]
    inside = [part for test in tests for part in ast.walk(test)]
    if any(isinstance(part, (ast.Break, ast.Return)) for part in inside):
        return True
    if any(isinstance(part, ast.Raise) for part in inside):
        handlers = (each for node in nodes if isinstance(node, ast.Try) for each in node.handlers)
        inside += [part for handler in handlers for part in ast.walk(handler)]
    calls = (ast.unparse(part.func) for part in inside if isinstance(part, ast.Call))
    return any(re.search(_RESTORES, name) for name in calls)
