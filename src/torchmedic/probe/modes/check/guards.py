"""Finds the `if` or `try` by which the job may deal with a bad batch itself.

A branch that the first steps did not take cannot be followed, so a fault behind one is only a note.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from ...core.own_code import Site
from ...introspect import source

_INEQUALITIES = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_BATCH_SIZE = r"(?i:batch_?size)|\bbs\b|\bbsz\b"
_SIZE_CALLS = r"\blen\(|\.size\(|\.shape\b"
_ONLY_REPORTS = {"print", "warn", "warning", "info", "debug", "error", "log", "write"}


def on_values(reads: Iterable[Site]) -> Site | None:
    """A condition on a field's values. `reads` are the lines that turned them into Python's."""
    return next((site for site, _ in _tests(reads, "")), None)


def on_length(reads: Iterable[Site]) -> Site | None:
    """A condition on a sequence's length. `reads` are the lines that asked for a size."""
    for site, test in _tests(reads, _SIZE_CALLS):
        operators = (op for each in _comparisons(test) for op in each.ops)
        if any(isinstance(op, _INEQUALITIES) for op in operators) and not _is_about_one(test):
            return site
    return None


def on_rows(reads: Iterable[Site]) -> Site | None:
    """A condition that skips a batch of one."""
    return next((site for site, test in _tests(reads, _SIZE_CALLS) if _is_about_one(test)), None)


def on_errors(fetch: Site | None) -> Site | None:
    """A `try` round the line that fetches a batch, in a loop that goes on after an error."""
    if fetch is None:
        return None
    around = source.nesting(fetch.file, fetch.line)
    loops = [n for n, node in enumerate(around) if isinstance(node, source.LOOPS)]
    for node in around[loops[-1] :] if loops else ():
        for handler in node.handlers if isinstance(node, ast.Try) else ():
            caught = ast.unparse(handler.type) if handler.type else ""
            raises = isinstance(handler.body[-1], ast.Raise)
            if not raises and caught not in ("StopIteration", "KeyboardInterrupt"):
                return fetch._replace(line=handler.lineno)
    return None


def _tests(reads: Iterable[Site], pattern: str) -> Iterator[tuple[Site, ast.expr]]:
    """The conditions on those lines, and those on a name that such a line assigns."""
    for site in reads:
        around = source.nesting(site.file, site.line)
        for line, test in _conditions(around[-1]):
            if re.search(pattern, ast.unparse(test)):
                yield site._replace(line=line), test
        if isinstance(around[-1], ast.Assign):
            names = {name for target in around[-1].targets for name in _names(target)}
            scope = source.nesting_in_scope(site.file, site.line)[0]
            for statement in source.statements(scope):
                for line, test in _conditions(statement):
                    if names & _names(test):
                        yield site._replace(line=line), test


def _conditions(statement: ast.AST) -> Iterator[tuple[int, ast.expr]]:
    if isinstance(statement, (ast.If, ast.While)) and _does_more_than_report(statement):
        yield statement.lineno, statement.test
    yield from ((n.lineno, n.test) for n in source.nodes(statement) if isinstance(n, ast.IfExp))


def _does_more_than_report(branch: ast.If | ast.While) -> bool:
    calls = (source.called(s.value) if isinstance(s, ast.Expr) else "" for s in branch.body)
    return not (isinstance(branch.body[-1], ast.Raise) or _ONLY_REPORTS.issuperset(calls))


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _comparisons(test: ast.expr) -> Iterator[ast.Compare]:
    return (node for node in ast.walk(test) if isinstance(node, ast.Compare))


def _is_about_one(test: ast.expr) -> bool:
    sides = (side for each in _comparisons(test) for side in (each.left, *each.comparators))
    return any(re.search(rf"^[12]$|{_BATCH_SIZE}", ast.unparse(side)) for side in sides)
