"""Turns what the tracer saw into the records of `model.replay`."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...introspect.tensors import plain, value
from ...postmortem import Record
from ...postmortem.capsule import weights
from .repro import Case
from .tape import is_dense, storage_of
from .tracer import Event, Tracer, name_of

MAX_OPERANDS = 4


def operation_at(tracer: Tracer, entry: int) -> Record:
    spot = tracer.spots[entry]
    return {
        "name": name_of(tracer.tape.entries[entry].operation),
        "frame": spot.own,
        "library": spot.library,
        "module": weights.module_path(spot.module),
    }


def birth(tracer: Tracer, event: Event, upstream: dict[int, Any]) -> tuple[Record, Case | None]:
    """`upstream` holds, for each autograd node, the gradients that it was given."""
    entry = tracer.tape.entries[event.entry]
    made = {"value": "nan" if event.has_nan else "inf"}
    forward = tracer.forward.get(event.node[0]) if event.node else None
    phase = "optimizer" if tracer.spots[event.entry].in_optimizer else "forward"
    operation, operands = entry.operation, event.operands
    case = Case(operation, operands, "forward") if operands else None
    if event.node:
        phase, made["node"] = "backward", event.node[1]
    if event.node and forward is not None:
        with contextlib.suppress(RuntimeError, IndexError, KeyError, TypeError):
            wanted = tracer.tape.entries[forward].arguments, upstream.get(event.node[0])
            operands, gradients = tracer.tape.run(event.entry, wanted=wanted)[1]
            operation = tracer.tape.entries[forward].operation
            case = Case(operation, operands, "backward", gradient=(gradients or [None])[0])
    if not hasattr(operation, "_schema"):  # its operands include functions
        operands = case = None
    described = {
        **made,
        "phase": phase,
        "step": tracer.spots[event.entry].step,
        "operation": operation_at(tracer, event.entry if forward is None else forward),
        "operands": _operands(operation, operands, event.result),
    }
    return described, case


def _operands(operation: Any, operands: Any, result: torch.Tensor | None) -> list[Record]:
    if operands is None or result is None:
        return []
    spot = tuple((~result.isfinite()).nonzero()[0].tolist())
    pointwise = torch.Tag.pointwise in operation.tags
    names = [parameter.name for parameter in operation._schema.arguments]
    described = []
    for name, given in (*zip(names, operands[0], strict=False), *operands[1].items()):
        for thing in tree_leaves(given)[:2]:
            if is_dense(thing) and thing.numel() and not thing.is_complex():
                described.append(_tensor(name, thing.detach().cpu(), result.shape, spot, pointwise))
            elif pointwise and type(thing) in (int, float) and name != "alpha":
                described.append({"value": {"name": name}, "at": plain(thing)})
    return described[:MAX_OPERANDS]


def _tensor(name: str, tensor: torch.Tensor, shape: Any, spot: Any, pointwise: bool) -> Record:
    numbers = tensor.double() if tensor.is_floating_point() else tensor.long()
    described = {
        "value": value(name, tensor),
        "low": plain(numbers.min().item()),
        "high": plain(numbers.max().item()),
    }
    with contextlib.suppress(RuntimeError):  # it does not line up with the result
        if pointwise:
            described["at"] = plain(numbers.expand(shape)[spot].item())
        elif numbers.shape == shape and spot:
            described["row_is_minus_infinity"] = bool(numbers[spot[:-1]].isneginf().all())
    return described


def given_tensor(event: Event) -> str | None:
    """The name of the weight or buffer that was not finite before the step began."""
    named = {storage_of(t): name for name, t in weights.named_tensors().items() if is_dense(t)}
    names = (named.get(storage_of(tensor)) for tensor in event.given)
    return next((weights.short_name(name) for name in names if name), None)


def rewrite(tracer: Tracer, node: int, message: str) -> tuple[Record, Case | None] | None:
    """For an error in backward: the forward operation of its node, and what changed its tensor."""
    saver = tracer.forward.get(node)
    if saver is None:
        return None
    entries = tracer.tape.entries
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
    described = {
        "saver": operation_at(tracer, saver),
        "writer": None if writer is None else operation_at(tracer, writer),
        "by_optimizer": writer is not None and tracer.spots[writer].in_optimizer,
    }
    case = None
    with contextlib.suppress(RuntimeError, IndexError, KeyError, TypeError):
        ending, words = ("overwritten", "inplace") if "inplace" in message else ("twice", "second")
        case = Case(entries[saver].operation, tracer.tape.run(saver)[0], ending, words)
    return described, case
