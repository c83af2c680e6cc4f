"""Reads a few values of a tensor. Taking them waits for no device; comparing them does."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

SAMPLE = 256
WITNESSES = 4
_READABLE = ("cpu", "cuda", "mps", "xpu")  # on a lazy device a read compiles a new program

Print = list[torch.Tensor]


def plain(tensor: Any) -> torch.Tensor | None:
    """This rank's dense values, if they exist: a sharded tensor's memory may have been freed."""
    found = getattr(tensor, "_local_tensor", tensor)
    if type(found) not in (torch.Tensor, torch.nn.Parameter) or found.is_nested:
        return None
    if found.layout != torch.strided or found.device.type not in _READABLE:
        return None
    if not (found.is_floating_point() and found.numel() and found.untyped_storage().nbytes()):
        return None
    detached: torch.Tensor = found.detach()
    return detached if found.element_size() > 1 else None  # float8 has few operations


def sample(dense: torch.Tensor) -> torch.Tensor:
    flat = dense.reshape(-1)
    return flat[:: len(flat) // SAMPLE | 1][:SAMPLE].clone()


def witnesses(parameters: Iterable[Any]) -> list[Any]:
    """The smallest of those that can be read."""
    found: list[Any] = []
    for parameter in sorted(parameters, key=lambda each: each.numel()):
        if len(found) < WITNESSES and plain(parameter) is not None:
            found.append(parameter)
    return found


def fingerprints(parameters: Iterable[Any]) -> dict[int, Print]:
    """Version counters will not do: `.data` and fused optimizers go round them."""
    dense = ((id(each), plain(each)) for each in parameters)
    return {key: [sample(each), each.sum()] for key, each in dense if each is not None}


def are_unchanged(prints: dict[int, Print], parameters: Iterable[Any]) -> bool:
    return are_equal(prints, fingerprints(each for each in parameters if id(each) in prints))


def are_equal(earlier: dict[int, Print], now: dict[int, Print]) -> bool:
    shared = earlier.keys() & now.keys()
    pairs = (pair for key in shared for pair in zip(earlier[key], now[key], strict=True))
    return bool(shared) and all(
        (old.device, old.dtype) == (new.device, new.dtype) and torch.equal(old, new)
        for old, new in pairs
    )
