"""What the model demands of a batch, and the test of a batch against that."""

from __future__ import annotations

import cmath
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from ...introspect.limits import MAX_OFFENDERS, Limit
from ...introspect.tensors import plain
from ...schema.error_context import RangeKind
from .call_site import Usage
from .recipes import Fields, Recipe

FEW_ELEMENTS = 512  # Python is quicker than a kernel for these
FINITE = ("finite", "nan")


class Measurement(NamedTuple):
    low: float
    high: float
    offenders: list[Any]  # a few of them
    values: Any = ()  # the distinct ones, where they came cheaply


@dataclass
class FieldLimit:
    """A limit on the tensor that a recipe makes from a batch's fields."""

    limit: Limit
    recipe: Recipe
    usage: Usage
    axis: int | None = None  # along which a sequence's length lies; None if it gives the positions
    assumed: bool = False  # it was learnt from another loader's batches
    was_broken: bool = False  # in one of the first steps

    @property
    def kind(self) -> RangeKind | Literal["non-finite"]:
        kind = self.limit.kind
        return "non-finite" if kind == "finite" or kind == "nan" else kind

    def measure(self, fields: Fields, thorough: bool = False) -> Measurement | None:
        """Returns None if there is nothing to say. `thorough` gathers all the distinct values."""
        try:
            tensor, kind = self.recipe.make(fields), self.limit.kind
            if kind in FINITE:
                return self._non_finite(tensor)
            if kind == "position":
                return self._length(tensor)
            if kind == "probability":
                return self._probabilities(tensor)
            return self._ids(tensor, thorough)
        except (KeyError, IndexError, RuntimeError, TypeError, AttributeError):
            return None  # this batch is of another form than those that it was learnt from

    def _non_finite(self, tensor: torch.Tensor) -> Measurement | None:
        if cmath.isfinite(tensor.sum().item()):
            return None
        bad = self.limit.offending(tensor)
        found = {"nan": tensor.isnan(), "inf": bad & (tensor > 0), "-inf": bad & (tensor < 0)}
        return Measurement(0, 0, [name for name, where in found.items() if where.any()])

    def _length(self, tensor: torch.Tensor) -> Measurement:
        first = self.limit.first_position
        length = int(tensor.max()) + 1 - first if self.axis is None else tensor.shape[self.axis]
        return Measurement(length, length, [length] * (length > self.limit.max_length))

    def _probabilities(self, tensor: torch.Tensor) -> Measurement | None:
        low, high = (each.item() for each in torch.aminmax(tensor))
        if low >= 0 and high <= 1:
            return Measurement(low, high, [])
        tensor = tensor[tensor.isfinite()]  # a NaN has a limit of its own
        bad = torch.unique(self.limit.offenders(tensor))[:MAX_OFFENDERS].tolist()
        return Measurement(tensor.min().item(), tensor.max().item(), list(map(plain, bad)))

    def _ids(self, tensor: torch.Tensor, thorough: bool) -> Measurement | None:
        size, ignored, lowest = self.limit.size, self.limit.ignored, self.limit.lowest
        if (shape := tensor.shape).numel() <= FEW_ELEMENTS:
            values = set((tensor if len(shape) == 1 else tensor.flatten()).tolist())
        else:
            if not thorough:
                low, high = (int(each) for each in torch.aminmax(tensor))
                if low == ignored:
                    low = int(tensor.masked_fill(tensor == low, high).min())
                if high == ignored:
                    high = int(tensor.masked_fill(tensor == high, low).max())
                if low >= lowest and high < size and low != ignored:
                    return Measurement(low, high, [])
            values = set(torch.unique(tensor).tolist())
        values.discard(ignored)
        if not values:
            return None
        low, high = min(values), max(values)
        if low >= lowest and high < size:
            return Measurement(low, high, [], values)
        bad = self.limit.offenders(torch.unique(tensor)).tolist()
        return Measurement(low, high, bad[:MAX_OFFENDERS], values)
