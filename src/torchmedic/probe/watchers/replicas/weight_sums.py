"""Sums a few elements of each weight, so that the ranks' copies can be compared."""

from __future__ import annotations

import math
from itertools import islice

import torch

ELEMENTS = 61  # of each parameter; a prime, so that the stride seldom stays in one column


def is_plain(parameter: torch.Tensor) -> bool:
    """Whether it has values, and is not sharded, quantised or lazy."""
    return (
        type(parameter) is torch.nn.Parameter
        and parameter.is_floating_point()
        and parameter.layout == torch.strided
        and not parameter.is_meta
        and parameter.device.type != "xla"  # reading one would cut the graph
    )


def sums(parameters: list[torch.Tensor | None]) -> tuple[tuple[float, float] | None, ...]:
    """For each, the sum of some elements and of their magnitudes. Each device is read once."""
    picked: dict[torch.device, dict[int, torch.Tensor]] = {}
    for number, parameter in enumerate(parameters):
        if parameter is not None and parameter.numel():
            picked.setdefault(parameter.device, {})[number] = _elements(parameter.detach())
    found: list[tuple[float, float] | None] = [None] * len(parameters)
    for parts in picked.values():
        values = iter(torch.cat(list(parts.values())).tolist())
        for number, part in parts.items():
            own = list(islice(values, part.numel()))
            magnitude = sum(map(abs, own))
            found[number] = (sum(own), magnitude) if math.isfinite(magnitude) else None
    return tuple(found)


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    while not tensor.is_contiguous() and tensor.dim() > 1:  # flattening would copy all of it
        tensor = tensor[..., 0]
    return tensor.flatten()[:: math.ceil(tensor.numel() / ELEMENTS)]
