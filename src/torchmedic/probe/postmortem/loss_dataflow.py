"""Reads the code before a failed backward: what fed the loss, and where its graph went wrong."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..core.batch_fields import fields_of
from ..core.own_code import Site, frame_at
from ..introspect import source
from ..introspect.tensors import is_tensor
from ..schema.base import Frame
from ..schema.error_context import CarriedTensor, GraphCut
from .models import Models
from .stack import Stack, StackFrame

_DETACHING = {"detach", "detach_", "item", "numpy", "tolist", "data"}
_NOT_DIFFERENTIABLE = {"argmax", "argmin", "argsort", "long", "int", "bool", "tensor", "Variable"}
_GRAD_OFF = {"no_grad", "inference_mode"}
_MODULE_TABLES = {"_parameters", "_buffers", "_modules"}
MAX_CARRIED = 3


class Binding(NamedTuple):
    """A statement, with the names that it assigns and those that it reads."""

    statement: ast.stmt
    targets: set[str]
    reads: set[str]


def _reads(node: ast.AST) -> set[str]:
    return {ast.unparse(reference) for reference in source.references(node)}


def _operations(node: ast.AST) -> set[str]:
    """The functions and attributes that a statement uses."""
    return {source.called(each) or getattr(each, "attr", "") for each in ast.walk(node)}


def _bindings(scope: ast.AST) -> Iterator[Binding]:
    for statement in source.statements(scope):
        nodes = list(source.nodes(statement))
        loops = (node for node in nodes if isinstance(node, ast.comprehension))
        local = {node for loop in loops for node in ast.walk(loop.target)}
        stores = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
        written = {ast.unparse(node) for node in stores if node not in local}
        call = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(call, ast.Call) and source.called(call) in ("append", "extend"):
            written = {ast.unparse(getattr(call.func, "value", call.func))}
        reads = {name for part in source.expressions(statement) for name in _reads(part)}
        if isinstance(statement, ast.AugAssign):
            reads |= written
        yield Binding(statement, written, reads)


def _inputs_of(names: set[str], bindings: list[Binding]) -> set[str]:
    """These names, and all from which they are computed."""
    while more := {n for b in bindings if b.targets & names for n in b.reads} - names:
        names = names | more
    return names


def _tensors(thing: Any) -> list[Any]:
    return [item for _, item in fields_of(thing) if is_tensor(item)]


def _has_graph(thing: Any) -> bool:
    return any(tensor.grad_fn is not None for tensor in _tensors(thing))


class _Dataflow:
    """The scope around the failing statement."""

    def __init__(self, frame: StackFrame) -> None:
        self.frame = frame
        around = source.nesting_in_scope(frame.site.file, frame.site.line)
        self.loops = [node for node in around if isinstance(node, source.LOOPS)]
        self.bindings = list(_bindings(around[0]))
        self.earlier = [b for b in self.bindings if b.statement.lineno < frame.site.line]
        self.names = _inputs_of(_reads(around[-1]), self.bindings)

    def value_of(self, name: str) -> Any:
        return source.look_up(ast.parse(name, mode="eval").body, self.frame.names)

    def place(self, statement: ast.stmt) -> Frame:
        return frame_at(self.frame.site._replace(line=statement.lineno))


def carried_tensors(stack: Stack, models: Models) -> tuple[CarriedTensor, ...]:
    """The variables through which this backward reaches a graph that an earlier one freed."""
    # A step in a function of its own gets its state from the loop that calls it.
    by_frame = (_carried_in(frame) for frame in reversed(stack.frames) if frame.own)
    return (*next(filter(None, by_frame), []), *_kept_on_modules(models))[:MAX_CARRIED]


def _carried_in(frame: StackFrame) -> list[CarriedTensor]:
    flow = _Dataflow(frame)
    found = (_carried(name, flow) for name in sorted(flow.names) if _has_graph(flow.value_of(name)))
    return sorted(filter(None, found), key=lambda tensor: -tensor.frame.line)


def _carried(name: str, flow: _Dataflow) -> CarriedTensor | None:
    is_sequence = isinstance(flow.value_of(name), (list, tuple))
    carried = functools.partial(CarriedTensor, name=name, is_sequence=is_sequence)
    made = [binding for binding in flow.earlier if name in binding.targets]
    attached = [b for b in flow.earlier if not _operations(b.statement) & _DETACHING]
    since = flow.earlier[flow.earlier.index(made[-1]) + 1 :] if made else []
    for other, _, reads in since:
        is_backward = isinstance(other, ast.Expr) and "backward" in _operations(other)
        if is_backward and name in _inputs_of(reads, attached):
            assigned = flow.place(made[-1].statement)
            return carried(how="shared", frame=assigned, other_backward=flow.place(other))
    if not flow.loops:
        return None
    inside = list(_bindings(flow.loops[-1]))
    if not any(name in binding.targets for binding in inside):
        is_outside = made and made[-1].statement is not flow.loops[-1]  # not the loop's counter
        return carried(how="outside", frame=flow.place(made[-1].statement)) if is_outside else None
    statement = _recurrent_assignment(name, inside)
    return carried(how="carried", frame=flow.place(statement)) if statement else None


def _recurrent_assignment(name: str, bindings: list[Binding]) -> ast.stmt | None:
    """Where a name is assigned, if it is read before that and never detached."""
    writes = [binding for binding in bindings if name in binding.targets]
    if not writes or any(_operations(binding.statement) & _DETACHING for binding in writes):
        return None
    first = next(binding for binding in bindings if name in binding.targets | binding.reads)
    computed = [binding for binding in writes if binding.reads] or writes
    return computed[-1].statement if name in first.reads else None


def _kept_on_modules(models: Models) -> Iterator[CarriedTensor]:
    for module, method in itertools.product(models.modules, ("forward", "training_step")):
        if not (defined := source.definition(inspect.getattr_static(type(module), method, None))):
            continue
        file, function = defined
        for name, thing in {**source.stored(module), **module._buffers}.items():
            if name in _MODULE_TABLES or not _has_graph(thing):
                continue
            if statement := _recurrent_assignment(f"self.{name}", list(_bindings(function))):
                yield CarriedTensor(
                    name=f"self.{name}",
                    how="carried",
                    frame=frame_at(Site(file, statement.lineno, method)),
                    is_sequence=isinstance(thing, (list, tuple)),
                )


def graph_cut(frame: StackFrame) -> GraphCut | None:
    """The statement at which the way from the parameters to the loss leaves the graph."""
    flow = _Dataflow(frame)
    feeding = [b for b in flow.earlier if b.targets & flow.names][::-1]
    feeding = [b for b in feeding if not isinstance(b.statement, source.LOOPS)]
    for binding in feeding:
        tracked = (t.requires_grad for name in binding.reads for t in _tensors(flow.value_of(name)))
        cuts = _cutting_operations(binding.statement)
        if not any(tracked):  # `out = out.detach()` leaves no trace of the tracked one
            cuts = cuts & _DETACHING if binding.targets & binding.reads else set()
        if cuts:
            return GraphCut(by=min(cuts), frame=flow.place(binding.statement))
        if switch := _no_grad_block(frame.site, binding.statement):
            return switch
    if not torch.is_grad_enabled():
        return _grad_disabling_call(frame.site.file)
    statements = [frame.nesting[-1], *(binding.statement for binding in feeding)]
    calls = (call for statement in statements for call in source.calls(statement))
    return next(filter(None, (_cut_in(source.look_up(c.func, frame.names)) for c in calls)), None)


def _cutting_operations(statement: ast.stmt) -> set[str]:
    used = {name for part in source.expressions(statement) for name in _operations(part)}
    cuts = used & (_DETACHING | _NOT_DIFFERENTIABLE)
    for call in source.calls(statement):
        if isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Compare):
            cuts.add(ast.unparse(call.func.value))  # `(output > 0.5).float()`
    return cuts


def _no_grad_block(site: Site, statement: ast.stmt) -> GraphCut | None:
    """The block or the decorator that turns gradients off around a statement."""
    for around in source.nesting(site.file, statement.lineno):
        for part in source.expressions(around):
            if switches := _operations(part) & _GRAD_OFF:
                return GraphCut(by=min(switches), frame=frame_at(site._replace(line=part.lineno)))
    return None


def _grad_disabling_call(file: str) -> GraphCut | None:
    for node in ast.walk(source.tree(file)):
        if isinstance(node, ast.Expr) and source.called(node.value) == "set_grad_enabled":
            return GraphCut(by="set_grad_enabled", frame=frame_at(Site(file, node.lineno, "")))
    return None


def _cut_in(callee: Any) -> GraphCut | None:
    """Where a function or module of the user's cuts the way from its first argument to its end."""
    if issubclass(type(callee), torch.nn.Module):
        callee = inspect.getattr_static(type(callee), "forward")
    if not (defined := source.definition(callee)):
        return None
    file, function = defined
    bindings = list(_bindings(function))
    returns = [b for b in bindings if isinstance(b.statement, ast.Return)]
    needed = _inputs_of({name for binding in returns for name in binding.reads}, bindings)
    fed = set([each.arg for each in function.args.args if each.arg != "self"][:1])
    found = None
    for binding in (b for b in bindings if b.reads & fed):
        fed |= binding.targets
        if binding in returns or binding.targets & needed:
            site = Site(file, binding.statement.lineno, function.name)
            if cuts := _cutting_operations(binding.statement) - {"long", "int", "bool"}:
                found = GraphCut(by=min(cuts), frame=frame_at(site))
            found = _no_grad_block(site, binding.statement) or found
    return found
