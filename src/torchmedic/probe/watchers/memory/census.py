"""Says what holds each device's memory: the model, its optimizer, and the job's variables."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import torch

from ...core import optimizers
from . import objects
from .scales import Scales, Weight
from .walk import Holder, Name, Walk

MAX_VARIABLES = 5
MIN_BYTES = 1 << 20
_ITEM = r"\[\d+\](?:\[[^\]]*\])*$"  # a short list's items are counted under the list's name
_grad = torch._C.TensorBase.__dict__["grad"].__get__


def take(walk: Walk, most: int) -> dict[str, dict[str, Any]]:
    """By device, the fields of a `Census`. At most `most` objects and graph nodes are weighed."""
    scales = Scales(walk.kinds, most)
    parts = _of_the_model(walk, scales)
    variables: dict[Name, Weight] = defaultdict(Weight)
    items: dict[Name, int] = {}
    for holder in sorted(walk.holders, key=_turn):
        if holder.kind.form == "container":
            items[holder.name] = objects.length(holder.thing, holder.kind)
        if not holder.opened:
            name = holder.name._replace(path=re.sub(_ITEM, "", holder.name.path))
            variables[name].add(scales.weigh(holder.thing))
    devices = {
        device for weight in (*parts.values(), *variables.values()) for device in weight.bytes
    }
    return {
        device: {
            **{part: weight.bytes[device] for part, weight in parts.items()},
            "variables": _largest(variables, items, device),
        }
        for device in devices
    }


def _turn(holder: Holder) -> bool:
    """A list of outputs is their holder, and not the variable that has the latest one too."""
    return holder.kind.form != "container" and not re.search(_ITEM, holder.name.path)


def _of_the_model(walk: Walk, scales: Scales) -> dict[str, Weight]:
    parts = {part: Weight() for part in ("parameters", "gradients", "optimizer")}
    found = [h.thing for h in walk.holders if issubclass(type(h.thing), torch.nn.Parameter)]
    states: list[Any] = []
    for optimizer in optimizers.living():
        found += optimizers.parameters(optimizer)
        state = dict(objects.attributes(optimizer, walk.kinds.of(optimizer))).get("state")
        states += dict.values(state) if isinstance(state, dict) else ()
    for parameter in found:
        parts["parameters"].add(scales.data(parameter))
        if parameter.is_leaf and (gradient := _grad(parameter)) is not None:
            parts["gradients"].add(scales.data(gradient))
    for state in states:
        for value in dict.values(state) if isinstance(state, dict) else ():
            parts["optimizer"].add(scales.data(value))
    return parts


def _largest(variables: dict[Name, Weight], items: dict[Name, int], device: str) -> list[Any]:
    ordered = sorted(variables.items(), key=lambda pair: -pair[1].bytes[device])
    return [
        {
            "name": name.path,
            "function": name.function,
            "bytes": weight.bytes[device],
            "items": items.get(name, 0),
            "graphs": weight.saved > weight.total / 2,
        }
        for name, weight in ordered[:MAX_VARIABLES]
        if weight.bytes[device] >= MIN_BYTES
    ]
