"""Tells from the job's source whether it may deal with a non-finite value by itself."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys

from ...core.backward_passes import BackwardPasses
from ...core.optimizers import OptimizerState
from ...core.own_code import own_lines

# A job that tests for NaN gets to the end of its epoch, and at least this many passes, to act.
MIN_PASSES = 8
MAX_PASSES, MAX_PASSES_WITHOUT_LOADER = 1000, 100
_TEST = r"(?i)is_?nan|is_?inf|finite|\bnan\b|diverge|(\b\w+) != \1\b"
_RESTORES = r"(?i)load|restor|roll_?back|revert|reset_|reinit|copy_"
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_EXITS = (ast.Break, ast.Return)
_KEPT_NODES = (*_LOOPS, ast.If, ast.Try, ast.Call, ast.FunctionDef)


class GracePeriod:
    """The time that the job gets to roll back or to leave its loop."""

    def __init__(self, known: OptimizerState | None, number: int) -> None:
        """`number` is that of the current pass."""
        files = {file for file, _ in [*own_lines(sys._getframe()), *(known.stack if known else ())]}
        self.in_sweep = is_trial(known)
        self.is_handled = bool(known and known.in_search) or any(map(_reacts, files))
        self.granted = self.in_sweep or self.is_handled
        self._start, self._epoch = number, epoch()

    def is_over(self, number: int) -> bool:
        waited = number - self._start
        if self._epoch is None:
            return waited >= MAX_PASSES_WITHOUT_LOADER
        return waited >= (MAX_PASSES if epoch() == self._epoch else MIN_PASSES)


def epoch() -> int | None:
    """A number that changes with each epoch, if there is a DataLoader."""
    lanes = BackwardPasses.current().fresh or BackwardPasses.current().epochs
    return lanes[-1].ordinal if lanes else None


def is_trial(known: OptimizerState | None) -> bool:
    """Whether the optimizer was built by a search library, or by code that will run again."""
    if known is None:
        return False
    running = own_lines(sys._getframe())
    if known.in_search or any(_is_called_again(*at) for at in running if at in known.stack):
        return True
    return any(
        isinstance(node, _LOOPS)
        and node.lineno <= line <= (node.end_lineno or 0)
        and any(at == file and node.lineno <= now <= (node.end_lineno or 0) for at, now in running)
        for file, line in known.stack
        for node in _nodes(file)
    )


def _is_called_again(file: str, line: int) -> bool:
    """Whether this line calls one of the file's functions, and a later line of its scope too."""
    nodes = _nodes(file)
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]

    def scope(at: int) -> list[ast.FunctionDef]:
        return [each for each in functions if each.lineno <= at <= (each.end_lineno or 0)]

    calls = [(getattr(n.func, "id", ""), n.lineno) for n in nodes if isinstance(n, ast.Call)]
    here = {each.name for each in functions}.intersection(name for name, at in calls if at == line)
    return any(name in here and at > line and scope(at) == scope(line) for name, at in calls)


def leaves_at_nan(known: OptimizerState) -> bool:
    """Whether a test for NaN leaves the loop or the process, in the files that built it."""
    return any(_leaves(file, or_exits=True) for file, _ in known.stack)


@functools.lru_cache(maxsize=32)
def _nodes(file: str) -> list[ast.AST]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, _KEPT_NODES)]


def _inside_tests(file: str) -> list[ast.AST]:
    tests = (node for node in _nodes(file) if isinstance(node, ast.If))
    return [part for n in tests if re.search(_TEST, ast.unparse(n.test)) for part in ast.walk(n)]


@functools.lru_cache(maxsize=32)
def _leaves(file: str, or_exits: bool = False) -> bool:
    mentions = re.search(_TEST, "".join(linecache.getlines(file)))  # quicker than parsing
    return bool(mentions) and any(
        isinstance(node, _EXITS) or (or_exits and _exits_with_0(node))
        for node in _inside_tests(file)
    )


def _exits_with_0(node: ast.AST) -> bool:
    exits = r"(sys\.)?(exit|quit)\(0?\)|raise SystemExit(\(0?\))?"
    return isinstance(node, ast.stmt) and bool(re.fullmatch(exits, ast.unparse(node)))


@functools.lru_cache(maxsize=32)
def _reacts(file: str) -> bool:
    """Whether a test for NaN leads to `break`, `return` or a call that restores weights."""
    if _leaves(file):
        return True
    nodes, inside = _nodes(file), _inside_tests(file)
    if any(isinstance(part, ast.Raise) for part in inside):
        handlers = (each for node in nodes if isinstance(node, ast.Try) for each in node.handlers)
        inside += [part for handler in handlers for part in ast.walk(handler)]
    calls = (ast.unparse(part.func) for part in inside if isinstance(part, ast.Call))
    return any(re.search(_RESTORES, name) for name in calls)
