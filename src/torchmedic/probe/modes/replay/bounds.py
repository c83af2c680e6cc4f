"""Makes the CPU's index checks for devices whose kernels would only assert."""

from __future__ import annotations

from typing import Any

import torch

from ...introspect.limits import Limit


def check(name: str, args: tuple[Any, ...]) -> None:
    """Raise what the CPU raises for this operation, in its words."""
    if name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        if _first_offender(args[1], Limit("embedding", args[0].shape[0])) is not None:
            raise IndexError("index out of range in self")
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        classes = args[0].shape[min(1, args[0].dim() - 1)]
        if (label := _first_offender(args[1], Limit("label", classes, args[4]))) is not None:
            raise IndexError(f"Target {label} is out of bounds.")
    elif name.startswith(("gather", "scatter", "index_select", "index_add", "index_copy")):
        if args[0].dim():
            _check_index(args[2], args[1], args[0].shape[args[1]], negative=False)
    elif name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                _check_index(index, axis, args[0].shape[axis], negative=True)
            axis += index.dim() if is_mask else 1
    elif name == "binary_cross_entropy":
        for operand, values in zip(("input", "target"), args, strict=False):
            if Limit("probability").offending(values).any():
                raise RuntimeError(f"all elements of {operand} should be between 0 and 1")


def _check_index(index: torch.Tensor, axis: int, size: int, negative: bool) -> None:
    value = _first_offender(index, Limit("index", size, lowest=-size if negative else 0))
    if value is not None:
        raise IndexError(f"index {value} is out of bounds for dimension {axis} with size {size}")


def _first_offender(index: torch.Tensor, limit: Limit) -> int | None:
    offenders = limit.offenders(index.cpu().long())
    return int(offenders[0]) if len(offenders) else None
