"""A few numbers that stand for a model's weights."""

from __future__ import annotations

import math

import torch

ELEMENTS = 61  # of each parameter; a prime, so that the stride seldom stays in one column


def is_plain(parameter: torch.Tensor) -> bool:
    """Not sharded, quantised, lazy or without values."""
    return (
        type(parameter) is torch.nn.Parameter
        and parameter.is_floating_point()
        and parameter.layout == torch.strided
        and not parameter.is_meta
        and parameter.device.type != "xla"  # reading one would cut the graph
    )


def sums(parameters: list[torch.Tensor | None]) -> list[tuple[float, float] | None]:
    """For each, the sum of some elements and of their sizes. One read per device."""
    picked: dict[torch.device, dict[int, torch.Tensor]] = {}
    for number, parameter in enumerate(parameters):
        if parameter is not None and parameter.numel():
            picked.setdefault(parameter.device, {})[number] = _elements(parameter.detach())
    found: list[tuple[float, float] | None] = [None] * len(parameters)
    for parts in picked.values():
        values, start = torch.cat(list(parts.values())).tolist(), 0
        for number, part in parts.items():
            own, start = values[start : start + len(part)], start + len(part)
            size = sum(map(abs, own))
            found[number] = (sum(own), size) if math.isfinite(size) else None
    return found


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    while not tensor.is_contiguous() and tensor.dim() > 1:  # flattening would copy all of it
        tensor = tensor[..., 0]
    flat = tensor.reshape(-1)
    return flat[:: -(-len(flat) // ELEMENTS)]
