"""The range of values that an operation accepts, and the test of a tensor against it."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch

from ..schema.error_context import RangeKind

MAX_OFFENDERS = 5  # distinct values that a report quotes
# "finite" refuses NaN and the infinities. "nan" accepts the infinities, as an added mask needs.
LimitKind = RangeKind | Literal["finite", "nan"]


class Limit(NamedTuple):
    kind: LimitKind
    size: int = 0  # the number of classes, rows or positions
    ignored: int | None = None  # a loss's `ignore_index`
    lowest: int = 0  # Python's own indexing takes negative indices
    first_position: int = 0  # RoBERTa counts positions from 2

    @property
    def max_length(self) -> int:
        """The longest sequence that a position table can take."""
        return self.size - self.first_position

    def offending(self, tensor: torch.Tensor) -> torch.Tensor:
        """A mask of the elements that are refused."""
        if self.kind == "nan":
            return tensor.isnan()
        if self.kind == "finite":
            return ~tensor.isfinite()
        if self.kind == "probability":
            return ~((tensor >= 0) & (tensor <= 1))
        tensor = tensor if tensor.is_floating_point() else tensor.long()  # uint8 would wrap `size`
        return ((tensor < self.lowest) | (tensor >= self.size)) & self._is_counted(tensor)

    def offenders(self, tensor: torch.Tensor) -> torch.Tensor:
        """The refused elements, in their order."""
        return tensor[self.offending(tensor)]

    def counted(self, tensor: torch.Tensor) -> torch.Tensor:
        """The finite elements that are not ignored."""
        return tensor[self._is_counted(tensor) & tensor.isfinite()]

    def _is_counted(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.ignored is None:
            return torch.ones_like(tensor, dtype=torch.bool)
        return tensor.double() != self.ignored
