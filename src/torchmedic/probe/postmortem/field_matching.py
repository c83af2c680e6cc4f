"""Finds the field of a recent batch, or the table in memory, from which refused values came."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..core.batch_fields import field_name, fields_of
from ..core.recent_batches import BatchRecord, Field, RecentBatches
from ..introspect.limits import Limit
from ..introspect.tensors import is_readable
from .out_of_range import Violation
from .stack import Stack

MAX_COLUMNS = 256
MIN_SHIFTED_ELEMENTS = 4  # fewer may differ by a constant by chance
# How closely a field matches an operand.
UNLIKE, SAME_SIZE, SLICED, SAME_OFFENDERS, DERIVED, EQUAL = range(6)


class FieldMatch(NamedTuple):
    """The field of a batch that an operand was made from."""

    batch: BatchRecord
    field: Field
    violation: Violation  # its limit says what counts as an offender in this field
    column: int | None = None  # the operand is `field[..., column]`
    shift: int = 0  # the code adds this to the field's values

    def operand_in(self, values: torch.Tensor) -> torch.Tensor:
        """What the code makes of this field, of one batch or of one sample."""
        values = values if self.column is None else values[..., self.column]
        return values.long() + self.shift if self.shift else values


def batch_in_use(stack: Stack) -> BatchRecord | None:
    """The newest batch of which the failing code holds the most tensors."""
    held = _tensors_in_reach(stack)

    def shared_tensors(batch: BatchRecord) -> int:
        tensors = [field.tensor for field in batch.fields if field.tensor is not None]
        return sum(any(_is_same(ours, theirs) for theirs in held) for ours in tensors)

    best = max(RecentBatches.current().newest_first(), key=shared_tensors, default=None)
    return best if best and shared_tensors(best) else None


def _tensors_in_reach(stack: Stack) -> list[torch.Tensor]:
    things = (item for _, thing in stack.variables() for _, item in fields_of(thing, ("",)))
    return list({id(t): t for t in things if is_readable(t) and t.is_cpu}.values())


def _is_same(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and is_readable(ours)
    return ours is theirs or (alike and ours.is_cpu and torch.equal(ours, theirs))


def find(violation: Violation, stack: Stack) -> FieldMatch | None:
    """The closest likeness wins, and among equals the batch in use."""
    in_use = batch_in_use(stack)
    if violation.limit.kind == "position":
        return _longest_field(violation, in_use) if in_use else None
    operand = violation.operand.detach().cpu()
    if violation.limit.kind == "probability" and violation.name == "input":
        return _field_with_nan(violation, in_use) if in_use and operand.isnan().any() else None
    best, found = UNLIKE, None
    batches = RecentBatches.current().newest_first()
    for batch in sorted(batches, key=lambda each: each is not in_use):
        for field in batch.fields:
            match = FieldMatch(batch, field, violation)
            likeness = _likeness(violation, operand, field)
            if likeness < DERIVED and batch is in_use and (made := _derived(match, operand)):
                likeness, match = DERIVED, made
            if likeness > best:
                best, found = likeness, match
    return found


def _longest_field(violation: Violation, batch: BatchRecord) -> FieldMatch | None:
    long = [f for f in batch.fields if max(f.shape[:2], default=0) >= (violation.length or 0)]
    long.sort(key=lambda field: (len(field.shape) < 2, "mask" in field_name(field.path)))
    return FieldMatch(batch, long[0], violation) if long else None


def _field_with_nan(violation: Violation, batch: BatchRecord) -> FieldMatch | None:
    fields = (f for f in batch.fields if f.tensor is not None and f.tensor.isnan().any())
    field = next(fields, None)
    return field and FieldMatch(batch, field, violation._replace(limit=Limit("nan")))


def _comparable(field: Field) -> torch.Tensor | None:
    tensor = field.tensor
    if tensor is None or not is_readable(tensor) or tensor.is_complex():
        return None
    return None if tensor.dtype == torch.bool else tensor.detach().cpu()


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().double().nan_to_num(float("inf"))


def _likeness(violation: Violation, operand: torch.Tensor, field: Field) -> int:
    if field.tensor is None:  # too large to keep: only loading it again can tell
        whole_numbers = not (field.dtype.is_floating_point or operand.is_floating_point())
        same_size = torch.Size(field.shape).numel() == operand.numel()
        return SAME_SIZE if whole_numbers and same_size else UNLIKE
    if (tensor := _comparable(field)) is None:
        return UNLIKE
    ours, theirs = (_flat(violation.limit.offenders(each)) for each in (operand, tensor))
    if tensor.numel() == operand.numel() and torch.equal(theirs, ours):
        return EQUAL if torch.equal(_flat(tensor), _flat(operand)) else SAME_OFFENDERS
    if not torch.isin(ours, theirs).all():
        return UNLIKE
    # A language model's inputs and targets each lack one token of every row.
    spare = len(tensor) if tensor.dim() > 1 else 0
    if operand.numel() == tensor.numel() - spare:
        return SLICED
    return SLICED if 0 <= len(theirs) - len(ours) <= spare // 2 else UNLIKE


def _derived(match: FieldMatch, operand: torch.Tensor) -> FieldMatch | None:
    """The operand as one column of the field, or as the field plus a constant."""
    if (tensor := _comparable(match.field)) is None:
        return None
    wanted, columns = _flat(operand), tensor.shape[-1] if tensor.dim() > 1 else 0
    if 1 < columns <= MAX_COLUMNS and tensor.numel() == columns * len(wanted):
        fitting = [n for n in range(columns) if torch.equal(_flat(tensor[..., n]), wanted)]
        return match._replace(column=fitting[0]) if len(fitting) == 1 else None
    if tensor.numel() == len(wanted) >= MIN_SHIFTED_ELEMENTS and len(torch.unique(wanted)) > 1:
        shifts = torch.unique(wanted - _flat(tensor)).tolist()
        if len(shifts) == 1 and shifts[0].is_integer() and not operand.is_floating_point():
            return match._replace(shift=int(shifts[0]))
    return None


def table_behind(violation: Violation, stack: Stack) -> tuple[str, torch.Tensor] | None:
    """Without a loader: the variable of which the operand is a slice or a choice of rows."""
    operand = violation.operand
    if not operand.dim():
        return None
    named = {name: t for name, t in reversed(list(stack.variables())) if is_readable(t) and t.dim()}
    choices = [t for t in named.values() if t.dtype == torch.long and t.shape == operand.shape[:1]]
    choices = [t for t in choices if t is not operand and t.is_cpu and int(t.min()) >= 0]
    for name, table in sorted(named.items(), key=lambda item: -len(item[1])):
        fits = (table.dtype, table.shape[1:]) == (operand.dtype, operand.shape[1:])
        if not fits or len(table) <= len(operand) or table.device != operand.device:
            continue
        sliced = table.untyped_storage().data_ptr() == operand.untyped_storage().data_ptr()
        picked = (torch.equal(table[rows], operand) for rows in choices if rows.max() < len(table))
        if (sliced and table.stride() == operand.stride()) or any(picked):
            return name, table.detach().cpu()
    return None
