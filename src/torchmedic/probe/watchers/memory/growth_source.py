"""Finds, in the user's source, the line that adds to a variable and any that limits its size."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ...core.own_code import Site, frame_at
from ...introspect import source
from ...schema.base import Frame
from ...schema.memory import GrowingVariable, GrowthForm
from .variable_scan import VariableName

MAX_FILES = 24
ADDING_METHODS = {"append", "appendleft", "extend", "insert", "put"}  # to a sequence
ADDING_METHODS |= {"add", "add_", "setdefault", "update"}  # to a set, a tensor or a dict
REMOVING_METHODS = {"pop", "popleft", "popitem", "remove", "discard", "get"}
SETUP_METHODS = ("__init__", "__post_init__", "setup")
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_HOOK_REGISTRATIONS = {
    "_forward_hooks": "register_forward_hook$",
    "_forward_pre_hooks": "register_forward_pre_hook$",
    "_backward_hooks": "register_(?:full_)?(?:backward_)?hook$",
}


class Statement(NamedTuple):
    file: str
    node: ast.stmt
    function: str
    owner: str  # the class around it
    in_loop: bool
    under_limit: bool  # it is under an `if a < b`

    def frame(self) -> Frame | None:
        return frame_at(Site(self.file, self.node.lineno, self.function))


class VariableMatcher:
    """`meter.history['loss']` is the attribute `history` of `meter`, under one key."""

    def __init__(self, name: VariableName) -> None:
        self.name = name
        stem = re.sub(r"(?:\[[^\]]*\])+$", "", name.path)
        self.keys = re.findall(r"\[([^\]]*)\]", name.path[len(stem) :])
        parent, _, self.identifier = stem.rpartition(".")
        self.parent = re.sub(r"\[.*", "", parent.rpartition(".")[2])

    def depth(self, node: ast.AST, statement: Statement) -> int | None:
        """Under how many keys an expression is this variable; None if it is another."""
        keys: list[ast.expr] = []
        while True:
            if isinstance(node, ast.Subscript):
                keys.insert(0, node.slice)
                node = node.value
            elif isinstance(node, ast.Call) and source.called(node) == "setdefault" and node.args:
                keys.insert(0, node.args[0])
                node = getattr(node.func, "value", node.func)
            else:
                break
        pairs = zip(keys, self.keys, strict=False)
        if any(isinstance(key, ast.Constant) and repr(key.value) != ours for key, ours in pairs):
            return None
        if isinstance(node, ast.Name):
            in_reach = statement.file == self.name.file or not self.name.function
            fits = node.id == self.identifier and not self.name.owner and in_reach
        else:
            fits = isinstance(node, ast.Attribute) and node.attr == self.identifier
            fits &= bool(self.name.owner) or statement.file != self.name.file
        return len(keys) if fits else None

    def is_in_own_scope(self, statement: Statement) -> bool:
        if self.name.owner:
            return statement.owner == self.name.owner
        function = self.name.function or "<module>"
        return (statement.file, statement.function) == (self.name.file, function)


def describe(name: VariableName, form: GrowthForm, files: Iterable[str]) -> GrowingVariable:
    """A fact with the variable's name and what the source says about it, but no figures."""
    fact = GrowingVariable(name=name.path, function=name.function, owner=name.owner, form=form)
    ordered = list(dict.fromkeys(filter(None, [name.file, *files])))[:MAX_FILES]
    every = [each for file in ordered for each in _statements(file)]
    variable = VariableMatcher(name)
    adding = [(s, text) for s in every if (text := _added_to(variable, form, s)) is not None]
    if not adding:
        passing = next((s for s in every if _passes_variable(variable, s)), None)
        return replace(fact, via=passing.frame() if passing else None)
    addition, written = min(adding, key=lambda pair: _candidate_order(variable, pair[0]))
    callers = (s for s in every if _calls(variable, addition, s))
    caller = None if addition.in_loop else next(callers, None)
    loops = {(s.file, s.function) for s in (addition, caller) if s}
    in_loops = (s for s in every if (s.file, s.function) in loops)
    retaining = next(filter(_retains_graph, in_loops), None)
    near = [s for s in every if _can_mean(variable, addition, s)]
    bounds = {_bound(variable, s) for s in near} | {"cap" * addition.under_limit}
    value = getattr(addition.node, "value", None)
    return replace(
        fact,
        adding_line=addition.frame(),
        written=written,
        via=caller.frame() if caller else None,
        retains=retaining.frame() if retaining else None,
        bound="cap" if "cap" in bounds else "reset" if "reset" in bounds else "",
        sums=isinstance(addition.node, ast.AugAssign | ast.Expr) or isinstance(value, ast.BinOp),
    )


def _statements(file: str) -> Iterator[Statement]:
    def within(node: ast.AST, around: Statement) -> Iterator[Statement]:
        for child in ast.iter_child_nodes(node):
            inner = around
            if isinstance(child, ast.ClassDef):
                inner = around._replace(owner=child.name, function="__init__")
            elif isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
                inner = around._replace(function=child.name, in_loop=False, under_limit=False)
            elif isinstance(child, ast.stmt):
                yield around._replace(node=child)
                if isinstance(child, _LOOPS):
                    inner = around._replace(in_loop=True, under_limit=False)
                elif isinstance(child, ast.If) and isinstance(child.test, ast.Compare):
                    upper = isinstance(child.test.ops[0], ast.Lt | ast.LtE)
                    inner = around._replace(under_limit=around.under_limit or upper)
            if not isinstance(child, ast.expr):
                yield from within(child, inner)

    return within(source.tree(file), Statement(file, ast.Pass(), "<module>", "", False, False))


def _candidate_order(variable: VariableMatcher, statement: Statement) -> tuple[bool, bool, bool]:
    return _runs_once(statement), not variable.is_in_own_scope(statement), not statement.in_loop


def _runs_once(statement: Statement) -> bool:
    return statement.function in (*SETUP_METHODS, "<module>") and not statement.in_loop


def _targets(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.AugAssign | ast.AnnAssign):
        return [node.target]
    return _flattened(node.targets) if isinstance(node, ast.Assign | ast.Delete) else []


def _flattened(targets: list[ast.expr]) -> list[ast.expr]:
    nested = [inner for each in targets if isinstance(each, ast.Tuple) for inner in each.elts]
    plain = [each for each in targets if not isinstance(each, ast.Tuple)]
    return plain + _flattened(nested) if nested else plain


def _added_to(variable: VariableMatcher, form: str, statement: Statement) -> str | None:
    """How the statement spells the variable, if it adds to it. A table of hooks is not spelt."""
    node, own = statement.node, len(variable.keys)
    if form == "hooks":
        pattern = _HOOK_REGISTRATIONS.get(variable.identifier, r"register_\w*hook$")
        return "" if any(re.match(pattern, source.called(c)) for c in source.calls(node)) else None
    for call in source.calls(node):
        receiver = getattr(call.func, "value", None)
        if receiver and source.called(call) in ADDING_METHODS:
            depth = variable.depth(receiver, statement)
            if depth is not None and depth >= own:
                return ast.unparse(receiver) if depth == own == 0 else variable.name.path
    for target in [] if isinstance(node, ast.Delete) else _targets(node):
        depth = variable.depth(target, statement)
        if depth is None:
            continue
        if depth > own and form == "container":
            return variable.name.path
        whole = depth == own or form == "chain"  # a state may be a tuple
        if whole and (isinstance(node, ast.AugAssign) or _reads_old_value(variable, statement)):
            return variable.name.path if depth else ast.unparse(target)
    return None


def _reads_old_value(variable: VariableMatcher, statement: Statement) -> bool:
    value = getattr(statement.node, "value", None)
    if value is None or isinstance(value, ast.Subscript):
        return False
    return any(variable.depth(part, statement) is not None for part in ast.walk(value))


def _bound(variable: VariableMatcher, statement: Statement) -> str:
    """Gives "cap" for code that limits its length, and "reset" for code that empties it."""
    node, own = statement.node, len(variable.keys)
    for part in source.nodes(node):
        if isinstance(part, ast.Call) and (receiver := getattr(part.func, "value", None)):
            depth, method = variable.depth(receiver, statement), source.called(part)
            if depth == own and method in REMOVING_METHODS:
                return "cap"
            if depth is not None and depth <= own and method == "clear":
                return "reset"
        elif isinstance(part, ast.Compare) and _tests_fullness(variable, statement, part):
            return "cap"
    for target in [] if isinstance(node, ast.AugAssign) else _targets(node):
        depth = variable.depth(target, statement)
        if depth is None:
            continue
        trims = isinstance(getattr(node, "value", None), ast.Subscript) and depth == own
        if trims or (isinstance(node, ast.Delete) and depth > own):
            return "cap"
        if isinstance(getattr(target, "slice", None), ast.Slice):
            return "cap"
        elsewhere = statement.function not in (*SETUP_METHODS, "<module>", variable.name.function)
        again = statement.in_loop or elsewhere
        if depth <= own and again and not _reads_old_value(variable, statement):
            return "reset"
    return ""


def _tests_fullness(variable: VariableMatcher, statement: Statement, test: ast.Compare) -> bool:
    """`key in cache`, or `len(buffer) > capacity`."""
    own, sides = len(variable.keys), [test.left, *test.comparators]
    if isinstance(test.ops[0], ast.In | ast.NotIn):
        return variable.depth(sides[1], statement) == own
    if any(isinstance(side, ast.Constant) and side.value in (0, 1) for side in sides):
        return False
    measured = (side.args[0] for side in sides if source.called(side) == "len" and side.args)  # type: ignore[attr-defined]
    return any(variable.depth(each, statement) == own for each in measured)


def _can_mean(variable: VariableMatcher, addition: Statement, statement: Statement) -> bool:
    """Another function's local variable may have the same name."""
    is_local = variable.name.function and not variable.name.owner
    beside = (statement.owner, statement.function) == (addition.owner, addition.function)
    return beside or not is_local or variable.is_in_own_scope(statement)


def _calls(variable: VariableMatcher, addition: Statement, statement: Statement) -> bool:
    """`meter.update(loss)`, where `update` is what adds."""
    calls = (c for c in source.calls(statement.node) if source.called(c) == addition.function)
    receivers = (_last_identifier(getattr(call.func, "value", None)) for call in calls)
    return any(not addition.owner or receiver == variable.parent for receiver in receivers)


def _passes_variable(variable: VariableMatcher, statement: Statement) -> bool:
    """A call in a loop or a method that is given the variable, or is made on its owner."""
    if _runs_once(statement) or not (statement.in_loop or statement.owner):
        return False
    for call in source.calls(statement.node):
        adds = source.called(call) in ADDING_METHODS
        receiver = getattr(call.func, "value", None) if adds else call.func
        given = source.called(call) not in ("len", "print", "sum", "max", "min") and any(
            variable.depth(argument, statement) is not None for argument in call.args
        )
        if given or (variable.parent and _last_identifier(receiver) == variable.parent):
            return True
    return False


def _last_identifier(node: ast.AST | None) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _retains_graph(statement: Statement) -> bool:
    keywords = (keyword for call in source.calls(statement.node) for keyword in call.keywords)
    values = (each.value for each in keywords if each.arg in ("retain_graph", "create_graph"))
    return any(getattr(value, "value", 0) is True for value in values)
