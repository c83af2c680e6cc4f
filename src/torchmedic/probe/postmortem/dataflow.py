"""Reads the code before a failed backward: what fed the loss, and where its graph went wrong."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..core.batch_fields import fields_of
from ..core.own_code import Site, frame_at
from ..introspect import source
from ..introspect.tensors import is_tensor
from . import Record
from .models import Models
from .stack import Level, Stack

_DETACHING = {"detach", "detach_", "item", "numpy", "tolist", "data"}
_NOT_DIFFERENTIABLE = {"argmax", "argmin", "argsort", "long", "int", "bool", "tensor", "Variable"}
_GRAD_OFF = {"no_grad", "inference_mode"}
_LOOPS = (ast.For, ast.While)
_MODULE_TABLES = {"_parameters", "_buffers", "_modules"}
MAX_CARRIED = 3


class Binding(NamedTuple):
    statement: ast.stmt
    targets: set[str]
    reads: set[str]


def _reads(node: ast.AST) -> set[str]:
    return {ast.unparse(reference) for reference in source.references(node)}


def _words(node: ast.AST) -> set[str]:
    """The functions and attributes that a statement uses."""
    return {source.called(each) or getattr(each, "attr", "") for each in ast.walk(node)}


def _bindings(scope: ast.AST) -> Iterator[Binding]:
    for statement in source.statements(scope):
        written = {
            ast.unparse(node)
            for part in source.expressions(statement)
            for node in ast.walk(part)
            if isinstance(getattr(node, "ctx", None), ast.Store)
            and not _inside_comprehension(node, part)
        }
        call = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(call, ast.Call) and source.called(call) in ("append", "extend"):
            written = {ast.unparse(getattr(call.func, "value", call.func))}
        reads = {name for part in source.expressions(statement) for name in _reads(part)}
        if isinstance(statement, ast.AugAssign):
            reads |= written
        yield Binding(statement, written, reads)


def _inside_comprehension(node: ast.AST, part: ast.AST) -> bool:
    loops = (each for each in ast.walk(part) if isinstance(each, ast.comprehension))
    return any(node in ast.walk(loop.target) for loop in loops)


def _feeding(names: set[str], bindings: list[Binding]) -> set[str]:
    while more := {n for b in bindings if b.targets & names for n in b.reads} - names:
        names = names | more
    return names


def _tensors(thing: Any) -> list[Any]:
    return [item for _, item in fields_of(thing) if is_tensor(item)]


def _has_graph(thing: Any) -> bool:
    return any(tensor.grad_fn is not None for tensor in _tensors(thing))


class _Flow:
    """The scope around the failing statement."""

    def __init__(self, level: Level) -> None:
        self.level = level
        around = level.nesting
        start = max(
            (n for n, node in enumerate(around) if isinstance(node, source.SCOPES)), default=0
        )
        self.loops = [node for node in around[start:] if isinstance(node, _LOOPS)]
        self.bindings = list(_bindings(around[start]))
        self.earlier = [b for b in self.bindings if b.statement.lineno < level.site.line]
        self.names = _feeding(_reads(around[-1]), self.bindings)

    def held(self, name: str) -> Any:
        return source.look_up(ast.parse(name, mode="eval").body, self.level.names)

    def place(self, statement: ast.AST) -> Any:
        return frame_at(self.level.site._replace(line=getattr(statement, "lineno", 0)))


def carried(stack: Stack, models: Models) -> list[Record]:
    """The variables through which this backward reaches a graph that an earlier one freed."""
    # A step in a function of its own gets its state from the loop that calls it.
    by_level = (_carried_in(level) for level in reversed(stack.levels) if level.own)
    return [*next(filter(None, by_level), []), *_kept_on_modules(models)][:MAX_CARRIED]


def _carried_in(level: Level) -> list[Record]:
    flow = _Flow(level)
    found: list[Record] = []
    for name in sorted(name for name in flow.names if _has_graph(flow.held(name))):
        if route := _route(name, flow):
            how, statement, other = route
            found.append(
                {
                    "name": name,
                    "how": how,
                    "frame": flow.place(statement),
                    "other_backward": other and flow.place(other),
                    "is_sequence": isinstance(flow.held(name), (list, tuple)),
                }
            )
    return sorted(found, key=lambda record: -record["frame"]["line"])


def _route(name: str, flow: _Flow) -> tuple[str, ast.stmt, ast.stmt | None] | None:
    made = [binding for binding in flow.earlier if name in binding.targets]
    if made:
        after = flow.earlier[flow.earlier.index(made[-1]) + 1 :]
        for other in (b for b in after if isinstance(b.statement, ast.Expr)):
            backward = "backward" in _words(other.statement)
            attached = [b for b in flow.earlier if not _words(b.statement) & _DETACHING]
            if backward and name in _feeding(other.reads, attached):
                return "shared", made[-1].statement, other.statement
    if not flow.loops:
        return None
    inside = list(_bindings(flow.loops[-1]))
    if not any(name in binding.targets for binding in inside):
        is_counter = made and made[-1].statement is flow.loops[-1]
        return ("outside", made[-1].statement, None) if made and not is_counter else None
    statement = _self_fed(name, inside)
    return ("carried", statement, None) if statement else None


def _self_fed(name: str, bindings: list[Binding]) -> ast.stmt | None:
    """Where a name is assigned, if it is read before that and never detached."""
    writes = [binding for binding in bindings if name in binding.targets]
    if not writes or any(_words(binding.statement) & _DETACHING for binding in writes):
        return None
    first = next(binding for binding in bindings if name in binding.targets | binding.reads)
    computed = [binding for binding in writes if binding.reads] or writes
    return computed[-1].statement if name in first.reads else None


def _kept_on_modules(models: Models) -> Iterator[Record]:
    for module, method in itertools.product(models.modules, ("forward", "training_step")):
        if not (defined := source.definition(inspect.getattr_static(type(module), method, None))):
            continue
        file, function = defined
        for name, thing in {**source.stored(module), **module._buffers}.items():
            if name in _MODULE_TABLES or not _has_graph(thing):
                continue
            if statement := _self_fed(f"self.{name}", list(_bindings(function))):
                yield {
                    "name": f"self.{name}",
                    "how": "carried",
                    "frame": frame_at(Site(file, statement.lineno, method)),
                    "is_sequence": isinstance(thing, (list, tuple)),
                }


def cut(level: Level) -> Record | None:
    """The statement at which the way from the parameters to the loss leaves the graph."""
    flow = _Flow(level)
    feeding = [b for b in flow.earlier if b.targets & flow.names][::-1]
    feeding = [b for b in feeding if not isinstance(b.statement, _LOOPS)]
    for binding in feeding:
        tracked = (t.requires_grad for name in binding.reads for t in _tensors(flow.held(name)))
        stoppers = _stoppers(binding.statement)
        if not any(tracked):  # `out = out.detach()` leaves no trace of the tracked one
            stoppers = stoppers & _DETACHING if binding.targets & binding.reads else set()
        if stoppers:
            return {"by": min(stoppers), "frame": flow.place(binding.statement)}
        if switch := _switched_off(level.site, binding.statement):
            return switch
    if not torch.is_grad_enabled():
        return _left_off(level.site)
    statements = [level.nesting[-1], *(binding.statement for binding in feeding)]
    parts = (part for statement in statements for part in source.expressions(statement))
    calls = (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call))
    return next(filter(None, (_cut_in(source.look_up(c.func, level.names)) for c in calls)), None)


def _stoppers(statement: ast.stmt) -> set[str]:
    parts = list(source.expressions(statement))
    words = {word for part in parts for word in _words(part)}
    stoppers = words & (_DETACHING | _NOT_DIFFERENTIABLE)
    for call in (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call)):
        if isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Compare):
            stoppers.add(ast.unparse(call.func.value))  # `(output > 0.5).float()`
    return stoppers


def _switched_off(site: Site, statement: ast.stmt) -> Record | None:
    """The block or the decorator that turns gradients off around a statement."""
    for around in source.nesting(site.file, statement.lineno):
        for part in source.expressions(around):
            if switches := _words(part) & _GRAD_OFF:
                return {"by": min(switches), "frame": frame_at(site._replace(line=part.lineno))}
    return None


def _left_off(site: Site) -> Record | None:
    for node in ast.walk(source.nesting(site.file, site.line)[0]):
        if isinstance(node, ast.Expr) and source.called(node.value) == "set_grad_enabled":
            return {"by": "set_grad_enabled", "frame": frame_at(Site(site.file, node.lineno, ""))}
    return None


def _cut_in(callee: Any) -> Record | None:
    """The same within a function or a module of the user's: from its first argument to its end."""
    if issubclass(type(callee), torch.nn.Module):
        callee = inspect.getattr_static(type(callee), "forward")
    if not (defined := source.definition(callee)):
        return None
    file, function = defined
    bindings = list(_bindings(function))
    returns = [b for b in bindings if isinstance(b.statement, ast.Return)]
    needed = _feeding({name for binding in returns for name in binding.reads}, bindings)
    fed = set([each.arg for each in function.args.args if each.arg != "self"][:1])
    found = None
    for binding in (b for b in bindings if b.reads & fed):
        fed |= binding.targets
        if binding in returns or binding.targets & needed:
            site = Site(file, binding.statement.lineno, function.name)
            if stoppers := _stoppers(binding.statement) - {"long", "int", "bool"}:
                found = {"by": min(stoppers), "frame": frame_at(site)}
            found = _switched_off(site, binding.statement) or found
    return found
