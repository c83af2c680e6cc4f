"""Finds the values that an operation refused, and the limit that they broke."""

from __future__ import annotations

import ast
import re
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from ..core import integration
from ..introspect import source
from ..introspect.limits import MAX_OFFENDERS, Limit
from ..introspect.module_tree import own_parameters
from ..introspect.tensors import is_readable, plain, rounded, value
from ..schema.base import Value
from ..schema.error_context import OutOfRange, RangeKind
from .models import Models
from .stack import Stack

_OUT_OF_RANGE = (
    r"out of (?:bounds|range)|between 0 and 1|Class values must|valid range|Assertion `.*[<>]"
    r"|must match the (?:size of tensor|existing size)"
)
_BAD_INDEX = r"index (-?\d+) is out of bounds for dimension \d+ with size (\d+)"
POSITIONAL = r"(?i)pos(?!t)|^wpe$|^pe$"


class Violation(NamedTuple):
    """An operand, and the limit that it broke."""

    limit: Limit
    name: str
    operand: torch.Tensor
    layer: nn.Module | None = None  # the one that sets the limit
    length: int | None = None  # of a sequence that is too long

    def record(self, models: Models) -> OutOfRange:
        described = OutOfRange(
            kind=cast(RangeKind, self.limit.kind),
            operand=value(self.name, self.operand) or Value(name=self.name),
            limit=self.limit.size,
            layer=None if self.layer is None else models.layer(self.layer),
            first_position=self.limit.first_position,
            length=self.length,
        )
        if described.kind == "position":
            return described
        operand = self.operand.detach().cpu()
        offenders, counted = self.limit.offenders(operand), self.limit.counted(operand)
        distinct = dict.fromkeys(map(plain, torch.unique(offenders)[: 2 * MAX_OFFENDERS].tolist()))
        return replace(
            described,
            values=tuple(distinct)[:MAX_OFFENDERS],
            count=offenders.numel(),
            low=rounded(counted.min().item()) if counted.numel() else None,
            high=rounded(counted.max().item()) if counted.numel() else None,
        )


def find(message: str, stack: Stack, models: Models) -> Violation | None:
    if not stack.frames or not re.search(_OUT_OF_RANGE, message):
        return None
    if "must match the" in message:
        return _sequence_beyond_table(message, stack, models)
    violation = _in_one_hot(stack) if "Class values" in message else _in_functional(stack, models)
    if violation:
        return violation if violation.limit.offending(violation.operand).any() else None
    return _in_indexing(message, stack, models)


def _in_functional(stack: Stack, models: Models) -> Violation | None:
    frame = stack.frames[-1]
    if frame.module != "torch.nn.functional":
        return None
    function, given = frame.site.function, frame.locals
    first, target, weight = (given.get(name) for name in ("input", "target", "weight"))
    if first is None or not is_readable(first):
        return None
    if function in ("embedding", "embedding_bag") and weight is not None:
        limit, layer = Limit("embedding", weight.shape[0]), models.owner(weight)
        violation = Violation(limit, users_name_for(first, "input", stack), first, layer)
        is_named_so = re.search(POSITIONAL, models.name_of(layer))
        positional = is_named_so or _are_positions_of_tokens(first, stack)
        return _as_position(violation) if positional else violation
    if target is None or not is_readable(target):
        return None
    if function in ("cross_entropy", "nll_loss", "multi_margin_loss"):
        classes = first.shape[min(1, first.dim() - 1)]
        name, layer = users_name_for(target, "target", stack), models.output_layer(first, classes)
        return Violation(Limit("label", classes, given.get("ignore_index")), name, target, layer)
    if function == "binary_cross_entropy":
        limit = Limit("probability", 1)
        name = "input" if limit.offending(first).any() else "target"
        return Violation(limit, name, given[name])
    return None


def _are_positions_of_tokens(ids: torch.Tensor, stack: Stack) -> bool:
    """Whether these are 0..n-1, beside sequences of n tokens."""
    caller = next((frame for frame in stack.frames[::-1] if frame.module[:6] != "torch."), None)
    if caller is None or not ids.dim() or not _is_arange(ids):
        return False
    held = (thing for thing in caller.locals.values() if is_readable(thing) and thing.dim() == 2)
    tokens = (t for t in held if not t.is_floating_point() and t.shape[1] == ids.shape[-1])
    return not all(map(_is_arange, tokens))


def _is_arange(tensor: torch.Tensor) -> bool:
    return bool((tensor.cpu() == torch.arange(tensor.shape[-1])).all())


def _in_one_hot(stack: Stack) -> Violation | None:
    frame = stack.frames[-1]
    for call in source.calls(frame.nesting[-1]):
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        if source.called(call) == "one_hot" and len(given) == 2:
            node = source.without_casts(given[0])
            labels, classes = source.look_up(node, frame.names), _size(given[1], frame.names)
            if is_readable(labels) and type(classes) is int:
                return Violation(Limit("label", classes), ast.unparse(node), labels)
    return None


def _size(node: ast.expr, names: dict[str, Any]) -> object:
    """The value of `n`, `x.size(1)` or `x.shape[-1]`."""
    asked = re.fullmatch(r"(.+)\.(?:size\(|shape\[)(-?\d)[)\]]", ast.unparse(node))
    if asked and re.fullmatch(r"[\w.]+", asked[1]):
        tensor = source.look_up(ast.parse(asked[1], mode="eval").body, names)
        return tensor.shape[int(asked[2])] if is_readable(tensor) else None
    return source.look_up(node, names)


def _in_indexing(message: str, stack: Stack, models: Models) -> Violation | None:
    if not (figures := re.search(_BAD_INDEX, message)):
        return None
    index, size = map(int, figures.groups())
    frame, limit = stack.frames[-1], Limit("index", size, lowest=0 if index < 0 else -size)
    indexed = source.indexed(frame.nesting[-1])  # a table of integers may hold this number too
    for name, thing in sorted(frame.named().items(), key=lambda item: item[0] in indexed):
        if is_readable(thing) and not thing.is_floating_point() and (thing.long() == index).any():
            violation = Violation(limit, name, thing)
            if re.search(r"(?i)position|^pos(?:_|$)", name) and index >= 0:
                table = position_table(models, size)
                return violation if table is None else _as_position(violation._replace(layer=table))
            return None if name in indexed else violation
    return None


def _as_position(violation: Violation) -> Violation:
    """Positions count up by one. RoBERTa's start after the padding id, which pads them too."""
    positions = torch.atleast_2d(violation.operand).flatten(end_dim=-2)
    if positions.shape[1] == 1:  # a column of positions, or one step of generation
        positions = positions.T
    row = positions[int(positions.amax(1).argmax())]
    padding = source.attribute(violation.layer, "padding_idx")
    row = row[row != padding] if type(padding) is int else row
    if not (row.diff() == 1).all():
        return violation  # a part-of-speech table, say
    first = first_position(violation.layer)
    limit = violation.limit._replace(kind="position", first_position=first)
    return violation._replace(limit=limit, length=int(row.max()) + 1 - first)


def first_position(table: nn.Module | None) -> int:
    padding, offset = (source.attribute(table, name) for name in ("padding_idx", "offset"))
    return padding + 1 if type(padding) is int else offset if type(offset) is int else 0


def _sequence_beyond_table(message: str, stack: Stack, models: Models) -> Violation | None:
    """BERT slices its positions, so a long sequence fails as two sizes that do not match."""
    sizes = sorted(map(int, re.findall(r"\((\d+)\)", message)[:2]))
    if len(sizes) != 2 or not models.called:
        return None
    layer = position_table(models, sizes[0])
    given = (thing for thing in stack.frames[-1].locals.values() if is_readable(thing))
    sequence = next((thing for thing in given if sizes[1] in thing.shape[:2]), None)
    if layer is None or sequence is None:
        return None
    return Violation(Limit("position", sizes[0]), "input", sequence, layer, length=sizes[1])


def position_table(models: Models, size: int) -> nn.Module | None:
    """The running module's position embedding of this size, or itself if it holds a plain table."""
    for module in models.called[-1:]:
        for name, child in module._modules.items():
            if re.search(POSITIONAL, name) and getattr(child, "num_embeddings", None) == size:
                return child
        for name, table in {**own_parameters(module), **module._buffers}.items():
            if re.search(POSITIONAL, name) and table is not None and size in table.shape[:-1]:
                return module
    return None


def users_name_for(tensor: torch.Tensor, default: str, stack: Stack) -> str:
    """The user's name for a tensor, if the failing line has one."""
    named = stack.own.named() if stack.own else {}
    return next((name for name, thing in named.items() if thing is tensor), default)


def tokenizer_in(stack: Stack) -> Any:
    """A tokenizer that a variable holds, if there is one."""
    libraries = integration.active()
    for _, thing in stack.variables():
        for candidate in (thing, *source.stored(thing).values()):
            if any(each.is_tokenizer(candidate) for each in libraries):
                return candidate
    return None


def with_tokens(described: OutOfRange, tokenizer: Any) -> OutOfRange:
    """Adds the size of the vocabulary, and the text of the refused ids."""
    if tokenizer is None:
        return described
    size, ids = len(tokenizer), list(described.values)
    are_known = all(isinstance(each, int) and 0 <= each < size for each in ids)
    tokens = tokenizer.convert_ids_to_tokens(ids) if are_known else []
    return replace(described, vocabulary=size, tokens=tuple(map(str, tokens)))
