"""Says what holds each device's memory: the model, its optimizer, and the job's variables."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import torch

from ...core import optimizers
from ...schema.memory import MemoryBreakdown, Variable
from . import objects
from .sizes import Size, SizeEstimator
from .variable_scan import FoundObject, VariableName, VariableScan

MAX_VARIABLES = 5
MIN_BYTES = 1 << 20
_ITEM = r"\[\d+\](?:\[[^\]]*\])*$"  # a short list's items are counted under the list's name
_grad = torch._C.TensorBase.__dict__["grad"].__get__


def by_device(
    scan: VariableScan, max_objects: int, step: int, at_failure: bool
) -> dict[str, MemoryBreakdown]:
    """At most `max_objects` objects and graph nodes are measured."""
    estimator = SizeEstimator(scan.types, max_objects)
    parameters, gradients, optimizer = _training_state(scan, estimator)
    variables: dict[VariableName, Size] = defaultdict(Size)
    items: dict[VariableName, int] = {}
    for found in sorted(scan.objects_found, key=_is_measured_late):
        if found.kind.form == "container":
            items[found.name] = objects.length(found.value, found.kind)
        if not found.opened:
            name = found.name._replace(path=re.sub(_ITEM, "", found.name.path))
            variables[name].add(estimator.measure(found.value))
    sizes = (parameters, gradients, optimizer, *variables.values())
    return {
        device: MemoryBreakdown(
            step=step,
            at_failure=at_failure,
            parameters=parameters.bytes[device],
            gradients=gradients.bytes[device],
            optimizer=optimizer.bytes[device],
            variables=_largest(variables, items, device),
        )
        for device in {device for size in sizes for device in size.bytes}
    }


def _is_measured_late(found: FoundObject) -> bool:
    """A list of outputs is their holder, and not the variable that has the latest one too."""
    return found.kind.form != "container" and not re.search(_ITEM, found.name.path)


def _training_state(scan: VariableScan, estimator: SizeEstimator) -> tuple[Size, Size, Size]:
    parameters, gradients, optimizer_state = Size(), Size(), Size()
    tensors = [f.value for f in scan.objects_found if issubclass(type(f.value), torch.nn.Parameter)]
    states: list[Any] = []
    for optimizer in optimizers.living():
        tensors += optimizers.parameters(optimizer)
        state = dict(objects.attributes(optimizer, scan.types.of(optimizer))).get("state")
        states += dict.values(state) if isinstance(state, dict) else ()
    for parameter in tensors:
        parameters.add(estimator.storage(parameter))
        if parameter.is_leaf and (gradient := _grad(parameter)) is not None:
            gradients.add(estimator.storage(gradient))
    for state in states:
        for value in dict.values(state) if isinstance(state, dict) else ():
            optimizer_state.add(estimator.storage(value))
    return parameters, gradients, optimizer_state


def _largest(
    variables: dict[VariableName, Size], items: dict[VariableName, int], device: str
) -> tuple[Variable, ...]:
    ordered = sorted(variables.items(), key=lambda pair: -pair[1].bytes[device])
    return tuple(
        Variable(
            name=name.path,
            function=name.function,
            bytes=size.bytes[device],
            items=items.get(name, 0),
            graphs=size.saved > size.total / 2,
        )
        for name, size in ordered[:MAX_VARIABLES]
        if size.bytes[device] >= MIN_BYTES
    )
