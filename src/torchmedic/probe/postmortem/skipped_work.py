"""Reads from the job's source what training it leaves undone when it catches an error."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from ..core.own_code import Site, frame_at, is_own
from ..core.probe_frames import is_ours
from ..core.stepping_lines import Line, TrainingLoops
from ..introspect import source
from ..schema.errors import Catcher, Handling
from .handlers import Catch, FrameLine, callers
from .stack import locals_of

_TRAINING_CALLS = re.compile(
    r"backward|(run_|do_)?train(ing)?(_(model|loop|step|one_epoch|epoch))?|((trainer|model)\.)?fit"
)
_STEP_CALLS = re.compile(r"(?i).*(opt|scaler)\w*\.step")
_EARLY_STOPS = re.compile(r"Stop|Prune|Interrupt|Cancel|Exit")  # in an exception's name
_BATCH_SIZE = re.compile(r"(?i)size|^(bsz?|batch|lo|hi|low|high|mid)$")
_OUT_OF_MEMORY = re.compile(r"(?i)out of memory|can't allocate|MemoryError")


def describe(error: BaseException, catch: Catch, by: Catcher) -> Handling:
    """The counts and step numbers are left to the caller."""
    known = TrainingLoops.current()
    at, body = catch.left[0], catch.block.body if catch.block else []
    clause = catch.clause.body if catch.clause else []
    own = [each for each in catch.left if is_own(each.frame)]
    left_loops = [
        (each, loop)
        for each in catch.left
        if each in own or (each.file, each.line) in known.lines or _has_stepped(each.frame)
        for loop in _loops_around(each)
        if each is not at or _is_within(loop, body)  # a loop around the `try` goes on
    ]
    # The loop may call a function that trains, and fail in there before any step was seen.
    # After training, a loop with a backward pass may only be computing saliency.
    calls = _STEP_CALLS if known.latest_has_stepped else _TRAINING_CALLS
    trainers = [e for e in own if e is not at and _trains(e, e.nesting[:1], 0, calls)]
    left_training = [
        (each, loop)
        for each, loop in left_loops
        if _trains(each, [loop], 0, calls)
        or any(catch.left.index(inner) > catch.left.index(each) for inner in trainers)
    ]
    around = [loop for loop in _loops_around(at) if at in own and not _is_within(loop, body)]
    all_loops = [*around, *(loop for _, loop in left_loops)]
    step_lay_ahead = any(
        _trains(each, body if each is at else each.nesting[:1], each.line) for each in own
    )
    continues = source.contains(clause, ast.Continue) and _trains(at, around[-1:])
    loops_until_success = bool(around and body) and isinstance(body[-1], (ast.Break, ast.Return))
    empty_step = _returns_no_loss(at, clause)
    is_producer = by in ("thread", "future") and any(map(_ends_queue, own))
    is_optional = isinstance(error, ImportError)  # a stage for which a package is missing
    library_ran_trial = at not in own and any((e.file, e.line) in known.finished for e in own)
    catching = catch.clause or catch.block
    handling = Handling(
        by=by,
        at=frame_at(_site(at, catching) if catching and at in own else None),
        exits=catch.exits,
        intended=_is_intended(error, catch, all_loops, bool(left_training)),
        left_loop=any(each in own for each, _ in left_loops),
        left_training=bool(left_training),
        before_step=step_lay_ahead or continues or empty_step,
        skipped_training=is_producer or (not is_optional and _skips_stage(at, body, own)),
        had_trained=any(_has_stepped(each.frame) for each in own),
        empty_step=empty_step,
        retries=_trains(at, clause) or loops_until_success,
        trial=_spans_any(known.finished, at.file, body) or library_ran_trial,
        has_optimizer=known.has_optimizer,
    )
    in_own_loops = (_with_round(handling, *each) for each in left_training if each[0] in own)
    return next(in_own_loops, handling)


def silences_training(frame: FrameType) -> bool:
    """Whether the job's files have a `try` that trains, with a handler that says nothing."""
    return any(
        _trains(at, node.body) or _returns_no_loss(at._replace(line=clause.lineno), clause.body)
        for at in {each.file: each for each in callers(frame)}.values()
        if is_own(at.frame)
        for node in ast.walk(source.tree(at.file))
        if isinstance(node, ast.Try)
        for clause in node.handlers
        if not source.contains(clause.body, ast.Call, ast.Raise)
        if not (clause.type and _EARLY_STOPS.search(ast.unparse(clause.type)))
    )


def in_training_loop(frame: FrameType) -> bool:
    """Whether this running frame is inside a loop that has taken optimizer steps."""
    for at in callers(frame):
        if str(at.frame.f_globals.get("__name__")).startswith("multiprocessing."):
            break  # the frames above are the parent's
        for loop in _loops_around(at) if _has_stepped(at.frame) else ():
            if _spans_any(TrainingLoops.current().lines, at.file, [loop]):
                return not any(source.called(node) == "fork" for node in ast.walk(loop))
    return False


def _returns_no_loss(at: FrameLine, clause: list[ast.stmt]) -> bool:
    """This is Lightning's way to skip a batch."""
    returns = bool(clause) and ast.unparse(clause[-1]) in ("return", "return None")
    return returns and getattr(at.nesting[0], "name", "") == "training_step"


def _ends_queue(at: FrameLine) -> bool:
    """Whether a loop that fills a queue is left, and a `finally` tells its reader to stop."""
    final_blocks = [node.finalbody for node in at.nesting if isinstance(node, ast.Try)]
    return all(
        any(".put(" in ast.unparse(statement) for body in bodies for statement in body)
        for bodies in (final_blocks, [loop.body for loop in _loops_around(at)])
    )


def _skips_stage(at: FrameLine, body: list[ast.stmt], own: list[FrameLine]) -> bool:
    """Whether a whole training still lay ahead: a loop that steps, or a function that has."""
    if not TrainingLoops.current().lines:
        return False
    later = (
        (each, statement)
        for each in own
        for statement in source.statements(each.nesting[0])
        if statement.lineno > each.line and (each is not at or _is_within(statement, body))
    )
    return any(
        _trains(each, [statement], 0, _STEP_CALLS)
        if isinstance(statement, source.LOOPS)
        else any(_calls_training_function(each, part) for part in source.expressions(statement))
        for each, statement in later
    ) and not in_training_loop(at.frame)


def _calls_training_function(at: FrameLine, call: ast.expr) -> bool:
    function = isinstance(call, ast.Call) and source.look_up(call.func, at.frame.f_globals)
    found = source.definition(function)
    return found is not None and _spans_any(TrainingLoops.current().lines, found[0], [found[1]])


def _is_intended(
    error: BaseException, catch: Catch, loops: list[ast.For | ast.While], left_training: bool
) -> bool:
    """Whether it is a test's expectation, a way to stop early, or a search for the batch size."""
    kind, block = type(error), catch.block
    if catch.by == "test" or _EARLY_STOPS.search(kind.__name__):
        return True
    if isinstance(block, ast.With) and re.search("[Rr]aises", ast.unparse(block.items[0])):
        return True
    if _OUT_OF_MEMORY.search(f"{kind.__name__} {source.text_of(error)}"):
        counters = [getattr(loop.target, "id", "") for loop in loops if isinstance(loop, ast.For)]
        assigned = [
            getattr(node.target if isinstance(node, ast.AugAssign) else node.targets[0], "id", "")
            for loop in loops
            for node in (ast.walk(loop) if isinstance(loop, ast.While) else ())
            if isinstance(node, (ast.AugAssign, ast.Assign))
        ]
        changes_size = any(map(_BATCH_SIZE.search, (*counters, *assigned)))
        return changes_size and (left_training or "batch" not in counters)
    # Like StopIteration, a class that only steers the program is not called an error.
    is_signal = not kind.__name__.endswith("Error") and kind is not Exception
    if kind in (EOFError, TimeoutError):  # the end of a stream or of a time budget
        is_signal = all(is_own(each.frame) or is_ours(each.frame.f_code) for each in catch.left)
    named = ast.unparse(catch.clause.type) if catch.clause and catch.clause.type else ""
    return left_training and is_signal and kind.__name__ in named


def _with_round(handling: Handling, at: FrameLine, loop: Any) -> Handling:
    """Adds how far a loop over `range(n)` had come."""
    if not (isinstance(loop, ast.For) and source.called(loop.iter) in ("range", "trange")):
        return handling
    names = {**at.frame.f_globals, **locals_of(at.frame)}
    now, *bounds = (source.look_up(n, names) for n in (loop.target, *loop.iter.args))  # type: ignore[attr-defined]
    if not all(type(each) is int for each in (now, *bounds)) or now not in range(*bounds):
        return handling
    rounds, place = range(*bounds), frame_at(_site(at, loop))
    return replace(handling, loop=place, round=rounds.index(now), rounds=len(rounds))


def _has_stepped(frame: FrameType) -> bool:
    code, known = frame.f_code, TrainingLoops.current().lines
    lines = (line for _, _, line in code.co_lines())
    return not is_ours(code) and any((code.co_filename, line) in known for line in lines)


def _trains(
    at: FrameLine,
    nodes: Sequence[ast.AST],
    since: int = 0,
    calls: re.Pattern[str] = _TRAINING_CALLS,
) -> bool:
    """Whether these statements, from line `since` on, were seen to step or make such calls."""
    parts = (
        part
        for node in nodes
        for statement in (node, *source.statements(node))
        if isinstance(statement, ast.stmt) and not isinstance(statement, source.SCOPES)
        for part in source.expressions(statement)
        if source.last_line(part) >= since
    )
    known = TrainingLoops.current().lines
    return any(
        _spans_any(known, at.file, [part]) or any(_is_call_of(calls, n) for n in ast.walk(part))
        for part in parts
    )


def _is_call_of(calls: re.Pattern[str], node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    name = source.called(node)  # the `fit` of just any object may be scikit-learn's
    return bool(
        calls.fullmatch(ast.unparse(node.func)) or (name != "fit" and calls.fullmatch(name))
    )


def _loops_around(at: FrameLine) -> list[ast.For | ast.While]:
    return [node for node in at.nesting if isinstance(node, source.LOOPS)]


def _site(at: FrameLine, statement: ast.stmt | ast.ExceptHandler) -> Site:
    return Site(at.file, statement.lineno, at.frame.f_code.co_name)


def _spans_any(lines: Iterable[Line], file: str, nodes: Sequence[ast.stmt | ast.expr]) -> bool:
    return any(name == file and source.spans(nodes, line) for name, line in lines)


def _is_within(statement: ast.stmt, body: list[ast.stmt]) -> bool:
    return source.spans(body, statement.lineno)
