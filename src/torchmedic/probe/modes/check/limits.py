"""What the model demands of a batch, and the test of a batch against that."""

from __future__ import annotations

import cmath
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...introspect.tensors import plain
from ...postmortem import Record
from ...postmortem.out_of_range import MAX_OFFENDERS
from .recipes import Fields, Recipe

FEW_ELEMENTS = 512  # Python is quicker than a kernel for these
FINITE = ("finite", "nan")  # "nan": it is added to something, as a mask of -inf rightly is


class Reading(NamedTuple):
    low: float
    high: float
    offenders: list[Any]  # a few of them
    values: Any = ()  # the distinct ones, where they came cheaply


@dataclass
class Limit:
    kind: str  # a breach's, or one of FINITE
    recipe: Recipe
    size: int = 0  # classes, rows or positions
    ignored: int | None = None
    lowest: int = 0
    first_position: int = 0
    axis: int | None = None  # along which a sequence's length lies; None if it gives the positions
    assumed: bool = False  # it was learnt from another loader's batches
    struck: bool = False  # one of the first steps broke it
    described: Record = field(default_factory=dict)  # its line, layer and operand

    def read(self, fields: Fields, thorough: bool = False) -> Reading | None:
        """None if there is nothing to say. `thorough` gathers the distinct values at any cost."""
        try:
            tensor = self.recipe.make(fields)
            if self.kind in FINITE:
                return self._non_finite(tensor)
            if self.kind == "position":
                return self._length(tensor)
            if self.kind == "probability":
                return self._probabilities(tensor)
            return self._ids(tensor, thorough)
        except (KeyError, IndexError, RuntimeError, TypeError, AttributeError):
            return None  # this batch is of another form than those that it was learnt from

    def _non_finite(self, tensor: torch.Tensor) -> Reading | None:
        if cmath.isfinite(tensor.sum().item()):
            return None
        bad = tensor.isnan() if self.kind == "nan" else ~tensor.isfinite()
        found = {"nan": tensor.isnan(), "inf": bad & (tensor > 0), "-inf": bad & (tensor < 0)}
        return Reading(0, 0, [name for name, where in found.items() if where.any()])

    def _length(self, tensor: torch.Tensor) -> Reading:
        first = self.first_position
        length = int(tensor.max()) + 1 - first if self.axis is None else tensor.shape[self.axis]
        return Reading(length, length, [length] * (length > self.size - first))

    def _probabilities(self, tensor: torch.Tensor) -> Reading | None:
        low, high = (each.item() for each in torch.aminmax(tensor))
        if low >= 0 and high <= 1:
            return Reading(low, high, [])
        tensor = tensor[tensor.isfinite()]  # a NaN has a limit of its own
        bad = torch.unique(tensor[(tensor < 0) | (tensor > 1)])[:MAX_OFFENDERS].tolist()
        return Reading(tensor.min().item(), tensor.max().item(), list(map(plain, bad)))

    def _ids(self, tensor: torch.Tensor, thorough: bool) -> Reading | None:
        if (shape := tensor.shape).numel() <= FEW_ELEMENTS:
            values = set((tensor if len(shape) == 1 else tensor.flatten()).tolist())
        else:
            if not thorough:
                low, high = (int(each) for each in torch.aminmax(tensor))
                if low == self.ignored:
                    low = int(tensor.masked_fill(tensor == low, high).min())
                if high == self.ignored:
                    high = int(tensor.masked_fill(tensor == high, low).max())
                if low >= self.lowest and high < self.size and low != self.ignored:
                    return Reading(low, high, [])
            values = set(torch.unique(tensor).tolist())
        values.discard(self.ignored)
        if not values:
            return None
        low, high = min(values), max(values)
        if low >= self.lowest and high < self.size:
            return Reading(low, high, [], values)
        bad = sorted(each for each in values if not self.lowest <= each < self.size)
        return Reading(low, high, bad[:MAX_OFFENDERS], values)
