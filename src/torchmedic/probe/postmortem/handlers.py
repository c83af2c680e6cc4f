"""Reads from the source what will catch an error, and what the job then leaves undone."""

from __future__ import annotations

import ast
import builtins
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from ..core.own_code import Site, frame_at, is_own
from ..core.probe_frames import is_ours
from ..core.training_loops import Line, TrainingLoops
from ..introspect import source
from . import Record
from .stack import locals_of

_LOOPS = (ast.For, ast.While)
_TRAINS = re.compile(
    r"backward|(run_|do_)?train(ing)?(_(model|loop|step|one_epoch|epoch))?|((trainer|model)\.)?fit"
)
_STEPS = re.compile(r"(?i).*(opt|scaler)\w*\.step")
_EXITS = ("exit", "_exit", "quit", "SystemExit")
_STOPS = re.compile(r"Stop|Prune|Interrupt|Cancel|Exit")
_BATCH_SIZE = re.compile(r"(?i)size|^(bsz?|batch|lo|hi|low|high|mid)$")
_OUT_OF_MEMORY = re.compile(r"(?i)out of memory|can't allocate|MemoryError")
_TEST_RUNNERS = ("_pytest.", "unittest.case")
# Who catches what the job's code lets through, by module and function.
_OWNERS = {
    ("threading", "_bootstrap_inner"): "thread",
    ("concurrent.futures.thread", "run"): "future",
    ("concurrent.futures.process", "_process_worker"): "future",
    ("multiprocessing.process", "_bootstrap"): "exit",
    ("torch.multiprocessing.spawn", "_wrap"): "exit",
}


class At(NamedTuple):
    frame: FrameType
    line: int

    @property
    def file(self) -> str:
        return self.frame.f_code.co_filename

    @property
    def nesting(self) -> list[ast.AST]:
        """The frame's function or module, then each statement around the line."""
        around = source.nesting(self.file, self.line)
        scopes = [at for at, node in enumerate(around) if isinstance(node, source.SCOPES)]
        return around[max(scopes, default=0) :]


class Catch(NamedTuple):
    by: str  # "handler", "thread", "future", "test", or "exit": nothing but the end of the process
    left: list[At]  # the frames that the error leaves, from the one that catches it inwards
    block: Any = None  # the `try` or `with` statement
    clause: ast.ExceptHandler | None = None

    @property
    def exits(self) -> bool:
        return self.by == "exit" or bool(self.clause and _always(self.clause) == "exits")


def catch_of(error: BaseException) -> Catch:
    """For an error that is being raised or handled in this thread."""
    left = [At(*each) for each in traceback.walk_tb(error.__traceback__)]
    outer = [At(*each) for each in traceback.walk_stack(left[0].frame)][1:] if left else []
    runners = (str(at.frame.f_globals.get("__name__")) for at in (*left, *outer))
    if any(name.startswith(_TEST_RUNNERS) for name in runners):
        return Catch("test", left)
    if left and (block := _exiting_block(left[0])):
        return Catch("handler", left, block)
    while left:
        at = left[0]
        if is_own(at.frame) and not linecache.getlines(at.file):  # `python -c`: it may be caught
            return Catch("handler", left)
        if by := _OWNERS.get((at.frame.f_globals.get("__name__", ""), at.frame.f_code.co_name)):
            return Catch(by, left)
        for block, clause in () if is_ours(at.frame.f_code) else _catchers(at, type(error)):
            return Catch("handler", left, block, clause)
        if not outer and at.frame.f_code.co_flags & inspect.CO_COROUTINE:  # an asyncio task
            return Catch("future", left)
        if not outer:
            break
        left.insert(0, outer.pop(0))
    return Catch("exit", left)


def _exiting_block(at: At) -> ast.AST | None:
    """The `with` whose `__exit__`, written by the user, has the error now and may keep it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_back is at.frame and frame.f_code.co_name == "__exit__" and is_own(frame):
            return source.nesting(at.file, at.frame.f_lineno)[-1]
    return None


def may_be_caught(frame: FrameType) -> bool:
    """Whether the job's own code would keep an error of torch's that is raised here."""
    places = (At(*each) for each in traceback.walk_stack(frame) if is_own(each[0]))
    return any(any(_catchers(at, Exception, or_subclass=True)) for at in places)


def silences_training(frame: FrameType) -> bool:
    """Whether the job's files have a `try` that trains, with a handler that says nothing."""
    places = {each.f_code.co_filename: each for each, _ in traceback.walk_stack(frame)}
    return any(
        _trains(At(each, 0), node.body) or _returns_no_loss(At(each, clause.lineno), clause.body)
        for file, each in places.items()
        if is_own(each)
        for node in ast.walk(source.tree(file))
        if isinstance(node, ast.Try)
        for clause in node.handlers
        if not _holds(clause.body, ast.Call, ast.Raise)
        if not (clause.type and _STOPS.search(ast.unparse(clause.type)))
    )


def _catchers(
    at: At, kind: type, or_subclass: bool = False
) -> Iterator[tuple[ast.AST, ast.ExceptHandler | None]]:
    """The statements around a line that would keep an error of this type, the innermost first."""

    def takes(node: ast.expr | None) -> bool:
        names = {**vars(builtins), **at.frame.f_globals}
        parts = node.elts if isinstance(node, ast.Tuple) else [node]
        classes: list[Any] = [part and source.look_up(part, names) for part in parts]
        return any(
            not issubclass(type(each), type)  # a bare `except`, or a name that is not known here
            or each in kind.__mro__
            or (or_subclass and kind in each.__mro__)
            for each in classes
        )

    for block in reversed(at.nesting):
        if isinstance(block, ast.Try) and at.line <= _end(block.body[-1]):
            clause = next((each for each in block.handlers if takes(each.type)), None)
            if not clause or _always(clause) == "raises":
                clause = _discarding_finally(block)
            if clause:
                yield block, clause
        elif isinstance(block, ast.With):
            for call in (item.context_expr for item in block.items):
                keeps = re.fullmatch(r"suppress|raises|assertRaises\w*", source.called(call))
                if keeps and any(map(takes, call.args)):  # type: ignore[attr-defined]
                    yield block, None


def _discarding_finally(block: ast.Try) -> ast.ExceptHandler | None:
    """One that ends by returning or exiting works as a bare `except`."""
    if not block.finalbody:
        return None
    clause = ast.ExceptHandler(body=block.finalbody, lineno=_end(block.finalbody[-1]))
    return clause if isinstance(clause.body[-1], ast.Return) or _always(clause) == "exits" else None


def _always(clause: ast.ExceptHandler) -> str:
    """How it ends: "raises", "exits", or "" if the job may go on."""
    last: Any = clause.body[-1]
    if _holds(clause.body, ast.Continue, ast.Break, ast.Return):
        return ""
    call: Any = last.exc if isinstance(last, ast.Raise) else getattr(last, "value", None)
    if source.called(call) in _EXITS:
        return "exits"
    return "raises" if isinstance(last, ast.Raise) else ""


def describe(error: BaseException, catch: Catch) -> Record:
    """In the shape of `model.raised.Handling`, without its counts."""
    at, body = catch.left[0], catch.block.body if catch.block else []
    own = [each for each in catch.left if is_own(each.frame)]
    # Only the statements inside the `try` are left.
    scopes = [
        (each, [node for node in each.nesting if each is not at or _is_within(node, body)])
        for each in catch.left
        if each in own
        or (each.file, each.line) in TrainingLoops.current().lines
        or _has_stepped(each.frame)
    ]
    left = [(each, node) for each, nodes in scopes for node in nodes if isinstance(node, _LOOPS)]
    # The loop may call a function that trains, and fail in there before any step was seen.
    # After training, a loop with a backward pass may only be computing saliency.
    calls = _STEPS if TrainingLoops.current().latest_has_stepped else _TRAINS
    helpers = [each for each in own if each is not at and _trains(each, each.nesting[:1], 0, calls)]
    training = [
        (each, loop)
        for each, loop in left
        if _trains(each, [loop], 0, calls)
        or any(catch.left.index(h) > catch.left.index(each) for h in helpers)
    ]
    ahead = any(_trains(each, body if each is at else each.nesting[:1], each.line) for each in own)
    around = [node for node in at.nesting if isinstance(node, _LOOPS)] if at in own else []
    around = [loop for loop in around if not _is_within(loop, body)]
    clause = catch.clause.body if catch.clause else []
    continues = _holds(clause, ast.Continue) and _trains(at, around[-1:])
    retries = _trains(at, clause) or (around and _holds(body[-1:], ast.Break, ast.Return, top=True))
    is_optional = isinstance(error, ImportError)  # a stage for which a package is missing
    empty_step = _returns_no_loss(at, clause)
    is_producer = catch.by in ("thread", "future") and any(map(_ends_queue, own))
    caught = catch.clause or catch.block
    site = caught and at in own and Site(at.file, caught.lineno, at.frame.f_code.co_name)
    return {
        "by": catch.by,
        "at": frame_at(site or None),
        "exits": catch.exits,
        "meant": _is_meant(error, catch, [*around, *(loop for _, loop in left)], bool(training)),
        "left_loop": any(each in own for each, _ in left),
        "left_training": bool(training),
        "before_step": ahead or continues or empty_step,
        "skipped_training": is_producer or (not is_optional and _skips_stage(at, body, own)),
        "had_trained": any(_has_stepped(each.frame) for each in own),
        "empty_step": empty_step,
        "retries": bool(retries),
        "trial": _covers(TrainingLoops.current().finished, at.file, body)
        or (
            at not in own
            and any((each.file, each.line) in TrainingLoops.current().finished for each in own)
        ),
        "has_optimizer": TrainingLoops.current().has_optimizer,
        **next((_round(*each) for each in training if each[0] in own), {}),
    }


def _returns_no_loss(at: At, clause: list[Any]) -> bool:
    """Lightning's way to skip a batch."""
    returns = bool(clause) and ast.unparse(clause[-1]) in ("return", "return None")
    return returns and getattr(at.nesting[0], "name", "") == "training_step"


def _ends_queue(at: At) -> bool:
    """Whether a loop that fills a queue is left, and a `finally` tells its reader to stop."""
    blocks = [node.finalbody for node in at.nesting if isinstance(node, ast.Try)]
    filling: list[Any] = [node.body for node in at.nesting if isinstance(node, _LOOPS)]
    return all(
        any(".put(" in ast.unparse(statement) for body in bodies for statement in body)
        for bodies in (blocks, filling)
    )


def _skips_stage(at: At, body: list[Any], own: list[At]) -> bool:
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
        _trains(each, [statement], 0, _STEPS)
        if isinstance(statement, _LOOPS)
        else any(_is_training_function(each, part) for part in source.expressions(statement))
        for each, statement in later
    ) and not in_training_loop(at.frame)


def _is_training_function(at: At, call: ast.expr) -> bool:
    function = isinstance(call, ast.Call) and source.look_up(call.func, at.frame.f_globals)
    found = source.definition(function)
    return found is not None and _covers(TrainingLoops.current().lines, found[0], [found[1]])


def in_training_loop(frame: FrameType) -> bool:
    """Whether this running frame is inside a loop that has taken optimizer steps."""
    for at in (At(*each) for each in traceback.walk_stack(frame)):
        if str(at.frame.f_globals.get("__name__")).startswith("multiprocessing."):
            break  # the frames above are the parent's
        for loop in at.nesting if _has_stepped(at.frame) else ():
            if isinstance(loop, _LOOPS) and _covers(TrainingLoops.current().lines, at.file, [loop]):
                return not any(source.called(node) == "fork" for node in ast.walk(loop))
    return False


def is_expected_to_fail() -> bool:
    """Whether pytest is describing the error of a test that is marked `xfail`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "from_item_and_call":
            return bool(frame.f_locals["item"].get_closest_marker("xfail"))
    return False


def _is_meant(error: BaseException, catch: Catch, around: list[Any], left_training: bool) -> bool:
    """A test's expectation, a way to stop early, or a search for the batch size."""
    kind = type(error)
    if catch.by == "test" or _STOPS.search(kind.__name__):
        return True
    if isinstance(catch.block, ast.With) and "aises" in ast.unparse(
        catch.block.items[0].context_expr
    ):
        return True
    if _OUT_OF_MEMORY.search(f"{kind.__name__} {source.text_of(error)}"):
        changed = [loop.target for loop in around if isinstance(loop, ast.For)]
        changed += [
            node.target if isinstance(node, ast.AugAssign) else node.targets[0]
            for loop in around
            for node in (ast.walk(loop) if isinstance(loop, ast.While) else ())
            if isinstance(node, (ast.AugAssign, ast.Assign))
        ]
        sized = any(_BATCH_SIZE.search(getattr(name, "id", "")) for name in changed)
        return sized and (left_training or not any(map(_is_over_batches, around)))
    # Like the built-in signals, such a class is not called an error.
    named = catch.clause and catch.clause.type and ast.unparse(catch.clause.type)
    is_signal = not kind.__name__.endswith("Error") and kind is not Exception
    if kind in (EOFError, TimeoutError):  # the end of a stream or of a time budget
        is_signal = all(is_own(each.frame) or is_ours(each.frame.f_code) for each in catch.left)
    return left_training and is_signal and kind.__name__ in (named or "")


def _is_over_batches(loop: ast.AST) -> bool:
    return isinstance(loop, ast.For) and getattr(loop.target, "id", "") == "batch"


def _round(at: At, loop: Any) -> Record:
    """How far a loop over `range(n)` had come."""
    if not (isinstance(loop, ast.For) and source.called(loop.iter) in ("range", "trange")):
        return {}
    names = {**at.frame.f_globals, **locals_of(at.frame)}
    now, *bounds = (source.look_up(n, names) for n in (loop.target, *loop.iter.args))  # type: ignore[attr-defined]
    if not all(type(each) is int for each in (now, *bounds)) or now not in range(*bounds):
        return {}
    place = frame_at(Site(at.file, loop.lineno, at.frame.f_code.co_name))
    return {"loop": place, "round": range(*bounds).index(now), "rounds": len(range(*bounds))}


def _has_stepped(frame: FrameType) -> bool:
    code = frame.f_code
    lines = (line for _, _, line in code.co_lines())
    return not is_ours(code) and any(
        (code.co_filename, line) in TrainingLoops.current().lines for line in lines
    )


def _trains(at: At, nodes: list[Any], since: int = 0, named: re.Pattern[str] = _TRAINS) -> bool:
    """Whether these statements, from line `since` on, were seen to step or are named for it."""
    statements = [
        statement
        for node in nodes
        for statement in (node, *source.statements(node))
        if isinstance(statement, ast.stmt) and not isinstance(statement, source.SCOPES)
    ]
    for part in (part for statement in statements for part in source.expressions(statement)):
        if _end(part) < since:
            continue
        calls = (node for node in ast.walk(part) if isinstance(node, ast.Call))
        names = (name for call in calls for name in _names(call))
        if _covers(TrainingLoops.current().lines, at.file, [part]) or any(
            map(named.fullmatch, names)
        ):
            return True
    return False


def _names(call: ast.Call) -> list[str]:
    """A bare `.fit` may be scikit-learn's."""
    return [ast.unparse(call.func), source.called(call) * (source.called(call) != "fit")]


def _covers(lines: Iterable[Line], file: str, nodes: list[Any]) -> bool:
    return bool(nodes) and any(
        name == file and nodes[0].lineno <= line <= _end(nodes[-1]) for name, line in lines
    )


def _is_within(node: Any, body: list[Any]) -> bool:
    return bool(body) and body[0].lineno <= getattr(node, "lineno", 0) <= _end(body[-1])


def _holds(statements: list[Any], *kinds: type, top: bool = False) -> bool:
    nodes = statements if top else (node for each in statements for node in ast.walk(each))
    return any(isinstance(node, kinds) for node in nodes)


def _end(node: Any) -> int:
    return int(node.end_lineno or node.lineno)
