"""Makes short numbers that are equal for equal samples, in any process."""

from __future__ import annotations

import itertools
import zlib
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ...core.batch_fields import fields_of

SAMPLED_ELEMENTS = 48  # read from each sample's tensor
MAX_SUMMED = 1 << 16  # integers are summed too, since two texts may differ in a single token
_BITS = (1 << 48) - 1


def of_rows(batch: Any, batched: bool) -> list[tuple[int, int]]:
    """Return, for each sample, a digest of it all and one of its labels, ids and texts alone."""
    # The path makes a list of texts count as one field.
    fields = [each for _, each in fields_of(batch, ("",)) if _can_digest(each)]
    lengths = {_length(each) for each in fields}
    rows = lengths.pop() if batched and len(lengths) == 1 else 0
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        columns = [_column(each, rows) for each in fields]
    exact = [not (isinstance(each, torch.Tensor) and each.is_floating_point()) for each in fields]
    return [
        (hash(row) & _BITS, hash(tuple(itertools.compress(row, exact))) & _BITS)
        for row in zip(*columns, strict=True)
    ]


def of_tensors(things: Any) -> int | None:
    """Return one digest of a call's tensors. Plain numbers, such as a batch index, are left out."""
    tensors = [each for _, each in fields_of(things) if isinstance(each, torch.Tensor)]
    if not (tensors and all(map(_can_digest, tensors))):
        return None
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return hash(tuple(tuple(_column(each, _length(each))) for each in tensors)) & _BITS


def _can_digest(field: Any) -> bool:
    if type(field) is torch.Tensor:
        special = field.is_meta or field.is_nested or field.is_complex() or field.is_quantized
        return field.layout == torch.strided and not special
    items = field if type(field) in (list, tuple) else [field]
    return all(type(each) in (str, int, float) for each in items)


def _length(field: Any) -> int:
    if type(field) is torch.Tensor:
        return len(field) if field.dim() else 0
    return len(field) if type(field) in (list, tuple) else 0


def _column(field: Any, rows: int) -> list[int]:
    """Return a digest of each row. With no `rows`, the field is one sample's."""
    if type(field) is not torch.Tensor:
        values = field if rows else [field]
        return [zlib.crc32(repr(each).encode(errors="replace")) for each in values]
    if not field.numel():
        return [0] * max(rows, 1)
    flat = field.detach().reshape(max(rows, 1), -1)
    chosen = flat[:, :: flat.shape[1] // SAMPLED_ELEMENTS | 1].cpu().double().nan_to_num()
    if not flat.is_floating_point() and SAMPLED_ELEMENTS < flat.shape[1] <= MAX_SUMMED:
        chosen = torch.cat([chosen, flat.sum(1, keepdim=True).cpu().double()], 1)
    return [hash(tuple(row)) for row in chosen.tolist()]
