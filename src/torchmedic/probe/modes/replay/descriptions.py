"""Turns what the tracer saw into the records of the schema, and into cases for repro.py."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...introspect.tensors import plain, value
from ...postmortem.capsule import weights
from ...schema.base import Value
from ...schema.numerics import InPlaceWrite, NanOrigin, Operand, Operation
from .repro import ReproCase
from .tape import RERUN_ERRORS, is_dense, storage_of
from .tracer import BadResult, NanTracer, name_of

MAX_OPERANDS = 4


def operation_at(tracer: NanTracer, entry: int) -> Operation:
    site, name = tracer.sites[entry], name_of(tracer.tape.entries[entry].operation)
    module = weights.module_path(site.module)
    return Operation(name=name, frame=site.own, library=site.library, module=module)


def nan_origin(
    tracer: NanTracer, bad: BadResult, node_gradients: dict[int, Any]
) -> tuple[NanOrigin, ReproCase | None]:
    """A value that was made in backward is laid to the forward operation of its autograd node."""
    entries, site = tracer.tape.entries, tracer.sites[bad.entry]
    operation, operands = entries[bad.entry].operation, bad.operands
    case = ReproCase(operation, operands, "forward") if operands else None
    forward = tracer.entry_of_node.get(bad.node[0]) if bad.node else None
    if bad.node and forward is not None:
        with contextlib.suppress(*RERUN_ERRORS):
            wanted = entries[forward].arguments, node_gradients.get(bad.node[0])
            operands, gradients = tracer.tape.run(bad.entry, wanted=wanted)[1]
            operation = entries[forward].operation
            case = ReproCase(operation, operands, "backward", gradient=(gradients or [None])[0])
    if not hasattr(operation, "_schema"):  # its operands include functions
        operands = case = None
    origin = NanOrigin(
        phase="backward" if bad.node else "optimizer" if site.in_optimizer else "forward",
        value="nan" if bad.has_nan else "inf",
        operation=operation_at(tracer, bad.entry if forward is None else forward),
        step=site.step,
        node=bad.node[1] if bad.node else None,
        operands=_operands(operation, operands, bad.result),
    )
    return origin, case


def _operands(operation: Any, operands: Any, result: torch.Tensor | None) -> tuple[Operand, ...]:
    if operands is None or result is None:
        return ()
    first_bad = tuple((~result.isfinite()).nonzero()[0].tolist())
    pointwise = torch.Tag.pointwise in operation.tags
    names = [parameter.name for parameter in operation._schema.arguments]
    found = []
    for name, given in (*zip(names, operands[0], strict=False), *operands[1].items()):
        for thing in tree_leaves(given)[:2]:
            if is_dense(thing) and thing.numel() and not thing.is_complex():
                found.append(_operand(name, thing, result.shape, first_bad, pointwise))
            elif pointwise and type(thing) in (int, float) and name != "alpha":
                found.append(Operand(value=Value(name=name), at=plain(thing)))
    return tuple(found[:MAX_OPERANDS])


def _operand(name: str, tensor: torch.Tensor, shape: Any, at: Any, pointwise: bool) -> Operand:
    """`at` is the index of the first bad element in a result of this `shape`."""
    tensor = tensor.detach().cpu()
    numbers = tensor.double() if tensor.is_floating_point() else tensor.long()
    low, high = plain(numbers.min().item()), plain(numbers.max().item())
    operand = Operand(value=value(name, tensor) or Value(name=name), low=low, high=high)
    with contextlib.suppress(RuntimeError):  # it does not line up with the result
        if pointwise:
            return replace(operand, at=plain(numbers.expand(shape)[at].item()))
        if numbers.shape == shape and at:
            return replace(operand, row_is_minus_infinity=bool(numbers[at[:-1]].isneginf().all()))
    return operand


def weight_name(tensors: list[torch.Tensor]) -> str | None:
    """Return the name of the first of these that is a weight or a buffer."""
    named = {storage_of(t): name for name, t in weights.named_tensors().items() if is_dense(t)}
    names = (named.get(storage_of(tensor)) for tensor in tensors)
    return next((weights.short_name(name) for name in names if name), None)


def in_place_write(
    tracer: NanTracer, node: int, message: str
) -> tuple[InPlaceWrite | None, ReproCase | None]:
    """For an error in this node, find its forward operation and what changed its saved tensor."""
    saver, entries = tracer.entry_of_node.get(node), tracer.tape.entries
    if saver is None:
        return None, None
    views = [*entries[saver].reads(), *filter(None, entries[saver].results)]
    # The message gives the shape of the tensor in question.
    named = [view for view in views if str(list(view.shape)) in message] or views
    storages = {view.storage for view in named}
    writers = (
        number
        for number in range(saver + 1, len(entries))
        if any(view.storage in storages for view in entries[number].written)
    )
    writer = next(writers, None) if "inplace" in message else None
    write = InPlaceWrite(
        saver=operation_at(tracer, saver),
        writer=None if writer is None else operation_at(tracer, writer),
        by_optimizer=writer is not None and tracer.sites[writer].in_optimizer,
    )
    ending, words = ("overwritten", "inplace") if "inplace" in message else ("twice", "second")
    with contextlib.suppress(*RERUN_ERRORS):
        return write, ReproCase(entries[saver].operation, tracer.tape.run(saver)[0], ending, words)
    return write, None
