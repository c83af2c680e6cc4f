"""Learns which field's length a position table limits.

Positions are counted out from a size, not computed from the batch, so they are matched by length.
"""

from __future__ import annotations

import dis
import re
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import nn

from ...introspect import source
from ...introspect.limits import Limit
from ...postmortem.out_of_range import POSITIONAL, first_position
from .batch_tracing import Tag
from .call_site import CallSite, Usage, caller
from .field_limits import FieldLimit
from .loaders import CheckedLoader
from .recipes import Recipe

NEAR = 6  # events; tokens and their positions are looked up side by side
MAX_EVENTS = 20_000


class PositionTable(NamedTuple):
    limit: Limit
    usage: Usage


class TableUse(NamedTuple):
    table: int
    length: int
    measured: SequenceInput | None  # the latest of the batch's tensors whose size was asked for


class SequenceInput(NamedTuple):
    loader: CheckedLoader
    recipe: Recipe
    lengths: dict[int, int]  # by axis, the likeliest first


def _input(tag: Tag, tensor: torch.Tensor) -> SequenceInput | None:
    if not (tag.exact and tag.recipe) or tensor.dim() < 2:
        return None
    if tensor.is_floating_point():
        axes = (1, 0) if tensor.dim() == 3 else ()
    else:
        axes = (tensor.dim() - 1, 0)
    return SequenceInput(tag.batch.loader, tag.recipe, {axis: tensor.shape[axis] for axis in axes})


class PositionLearner:
    def __init__(self) -> None:
        self._tables: dict[int, PositionTable | None] = {}
        self._events: list[TableUse | SequenceInput] = []
        self._measured: SequenceInput | None = None

    def input_used(self, tag: Tag, tensor: torch.Tensor) -> None:
        if (seen := _input(tag, tensor)) and len(self._events) < MAX_EVENTS:
            self._events.append(seen)

    def measured(self, tag: Tag, tensor: torch.Tensor) -> None:
        self._measured = _input(tag, tensor) or self._measured

    def looked_up(self, ids: torch.Tensor, weight: torch.Tensor) -> None:
        if id(weight) not in self._tables:
            here = CallSite()
            layer = here.models.owner(weight)
            name = here.models.name_of(layer)
            named = re.search(POSITIONAL, name) or re.search(POSITIONAL, type(layer).__name__)
            limit = Limit("position", len(weight), first_position=first_position(layer))
            table = PositionTable(limit, here.usage(ids, "input", layer))
            self._tables[id(weight)] = table if named or _counted_length(ids, 0) else None
        known = self._tables[id(weight)]
        if known and (length := _counted_length(ids, known.limit.first_position)):
            self._use(id(weight), length)
        else:
            self._tables[id(weight)] = None

    def sliced(self, tensor: torch.Tensor, key: Any) -> None:
        """Notes a table that is cut to a length, as in `self.pe[:, :length]`."""
        parts = key if type(key) is tuple else (key,)
        cuts = [n for n, part in enumerate(parts) if type(part) is slice and part.stop is not None]
        if len(cuts) != 1 or any(part is ... for part in parts):
            return
        cut, axis = parts[cuts[0]], sum(part is not None for part in parts[: cuts[0]])
        if cut.start not in (None, 0) or type(cut.stop) is not int:
            return
        if id(tensor) not in self._tables:
            holder = _holder_of(tensor)
            if holder is None:
                return
            usage = CallSite().usage(tensor, "input", holder)
            self._tables[id(tensor)] = PositionTable(Limit("position", tensor.shape[axis]), usage)
        self._use(id(tensor), cut.stop)

    def _use(self, table: int, length: int) -> None:
        if len(self._events) < MAX_EVENTS:
            self._events.append(TableUse(table, length, self._measured))

    def limits(self) -> list[tuple[CheckedLoader, FieldLimit]]:
        """One limit for each table that mostly went with the same axis of the same input."""
        seen: Counter[object] = Counter()
        hits: Counter[tuple[int, object, int]] = Counter()
        found: dict[tuple[int, object, int], tuple[CheckedLoader, FieldLimit]] = {}
        for at, event in enumerate(self._events):
            if isinstance(event, SequenceInput):
                seen[_identity(event)] += 1
            elif table := self._tables[event.table]:
                seen[event.table] += 1
                was_broken = event.length > table.limit.max_length
                if match := self._match(at, event, was_broken):
                    sequence, axis = match
                    key = event.table, _identity(sequence), axis
                    hits[key] += 1
                    limit = FieldLimit(table.limit, sequence.recipe, table.usage, axis)
                    limit.was_broken = was_broken
                    found[key] = sequence.loader, limit
        steady = (key for key, n in hits.items() if 2 * n > min(seen[key[0]], seen[key[1]]))
        return [found[key] for key in steady]

    def _match(self, at: int, use: TableUse, was_broken: bool) -> tuple[SequenceInput, int] | None:
        before, after = self._events[max(at - NEAR, 0) : at][::-1], self._events[at + 1 :][:NEAR]
        # A sequence that is too long may raise before its tokens are looked up.
        near = [each for pair in zip(before, after, strict=False) for each in pair]
        for event in (*near, *before, *after, use.measured if was_broken else None):
            if isinstance(event, SequenceInput):
                for axis, length in event.lengths.items():
                    if length == use.length:
                        return event, axis
        return None


def _identity(sequence: SequenceInput) -> object:
    return sequence.loader, repr(sequence.recipe)


def _counted_length(ids: torch.Tensor, first: int) -> int:
    """The length of the sequence, if these are its positions."""
    if not ids.numel() or ids.dim() > 2:
        return 0
    length = int(ids.max()) + 1 - first
    count = torch.arange(first, first + max(length, 0), device=ids.device)
    along_rows = ids.shape[-1:] == (length,) and bool((ids == count).all())
    down_columns = ids.dim() == 2 and len(ids) == length and bool((count == ids.T).all())
    return length if along_rows or down_columns else 0


def _holder_of(table: torch.Tensor) -> nn.Module | None:
    """The module whose method is running, if this is its position table and cannot grow."""
    frame = caller()
    if frame.f_code.co_varnames[:1] != ("self",):
        return None
    module = frame.f_locals.get("self")
    if not isinstance(module, nn.Module):
        return None
    held = {**source.stored(module), **module._parameters, **module._buffers}
    name = next((name for name, thing in held.items() if thing is table), "")
    return module if re.search(POSITIONAL, name) and not _is_replaced(module, name) else None


def _is_replaced(module: nn.Module, name: str) -> bool:
    """Some modules extend their table when a longer sequence comes."""
    kinds = (kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch."))
    methods = (each for kind in kinds for key, each in vars(kind).items() if key != "__init__")
    for code in filter(None, (getattr(method, "__code__", None) for method in methods)):
        stores = (op.argval for op in dis.get_instructions(code) if op.opname == "STORE_ATTR")
        if name in stores or ("register_buffer" in code.co_names and name in code.co_consts):
            return True
    return False
