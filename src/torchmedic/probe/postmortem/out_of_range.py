"""Finds the values that an operation refused, and the limit that they broke."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..introspect import source
from ..introspect.tensors import is_readable, plain, value
from . import Record
from .models import Models, own_parameters
from .stack import Stack

_OUT_OF_RANGE = (
    r"out of (?:bounds|range)|between 0 and 1|Class values must|valid range|Assertion `.*[<>]"
    r"|must match the (?:size of tensor|existing size)"
)
POSITIONAL = r"(?i)pos(?!t)|^wpe$|^pe$"
MAX_OFFENDERS = 5


@dataclass
class Breach:
    kind: str
    name: str
    operand: torch.Tensor
    limit: int
    layer: nn.Module | None = None
    ignored: int | None = None
    lowest: int = 0  # Python's own indexing takes negative indices
    first_position: int = 0
    length: int | None = None

    def offending(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.kind == "nan":
            return tensor.isnan()
        if self.kind == "probability":
            return ~((tensor >= 0) & (tensor <= 1))
        tensor = tensor if tensor.is_floating_point() else tensor.long()  # uint8 would wrap a limit
        return ((tensor < self.lowest) | (tensor >= self.limit)) & self.counted(tensor)

    def counted(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.ignored is None:
            return torch.ones_like(tensor, dtype=torch.bool)
        return tensor.double() != self.ignored

    def offenders(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[self.offending(tensor)]

    def record(self, models: Models) -> Record:
        described = {
            "kind": self.kind,
            "operand": value(self.name, self.operand),
            "limit": self.limit,
            "layer": None if self.layer is None else models.layer(self.layer),
            "first_position": self.first_position,
            "length": self.length,
        }
        if self.kind == "position":
            return described
        operand = self.operand.detach().cpu()
        offenders = self.offenders(operand)
        finite = operand[self.counted(operand) & operand.isfinite()]
        distinct = dict.fromkeys(map(plain, torch.unique(offenders)[: 2 * MAX_OFFENDERS].tolist()))
        return {
            **described,
            "values": list(distinct)[:MAX_OFFENDERS],
            "count": offenders.numel(),
            "low": plain(finite.min().item()) if finite.numel() else None,
            "high": plain(finite.max().item()) if finite.numel() else None,
        }


def find(message: str, stack: Stack, models: Models) -> Breach | None:
    if not stack.levels or not re.search(_OUT_OF_RANGE, message):
        return None
    if "must match the" in message:
        return _sequence_beyond_table(message, stack, models)
    breach = _in_one_hot(stack) if "Class values" in message else _in_functional(stack, models)
    if breach:
        return breach if breach.offending(breach.operand).any() else None
    return _in_indexing(message, stack, models)


def _in_functional(stack: Stack, models: Models) -> Breach | None:
    level = stack.levels[-1]
    if level.module != "torch.nn.functional":
        return None
    function, given = level.site.function, level.locals
    first, target, weight = (given.get(name) for name in ("input", "target", "weight"))
    if first is None or not is_readable(first):
        return None
    if function in ("embedding", "embedding_bag") and weight is not None:
        breach = Breach("embedding", called_by_user(first, "input", stack), first, weight.shape[0])
        breach.layer = models.owner(weight)
        path = models.paths.get(id(breach.layer), "").rpartition(".")[2]
        positional = re.search(POSITIONAL, path) or _counts_along_tokens(first, stack)
        return _as_position(breach) if positional else breach
    if target is None or not is_readable(target):
        return None
    if function in ("cross_entropy", "nll_loss", "multi_margin_loss"):
        classes = first.shape[min(1, first.dim() - 1)]
        name, layer = called_by_user(target, "target", stack), models.output_layer(first, classes)
        return Breach("label", name, target, classes, layer, given.get("ignore_index"))
    if function == "binary_cross_entropy":
        wrong = Breach("probability", "input", first, 1)
        return wrong if wrong.offending(first).any() else Breach("probability", "target", target, 1)
    return None


def _counts_along_tokens(ids: torch.Tensor, stack: Stack) -> bool:
    """Whether these are 0..n-1, beside sequences of n tokens."""
    caller = next((level for level in stack.levels[::-1] if level.module[:6] != "torch."), None)
    if caller is None or not ids.dim() or not _is_count(ids):
        return False
    held = (thing for thing in caller.locals.values() if is_readable(thing) and thing.dim() == 2)
    return any(
        not tokens.is_floating_point()
        and tokens.shape[1] == ids.shape[-1]
        and not _is_count(tokens)
        for tokens in held
    )


def _is_count(tensor: torch.Tensor) -> bool:
    return bool((tensor.cpu() == torch.arange(tensor.shape[-1])).all())


def _in_one_hot(stack: Stack) -> Breach | None:
    level = stack.levels[-1]
    for call in (node for part in source.expressions(level.nesting[-1]) for node in ast.walk(part)):
        if isinstance(call, ast.Call) and source.called(call) == "one_hot":
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            if len(given) != 2:
                continue
            node = source.without_casts(given[0])
            labels, classes = source.look_up(node, level.names), _size(given[1], level.names)
            if is_readable(labels) and type(classes) is int:
                return Breach("label", ast.unparse(node), labels, classes)
    return None


def _size(node: ast.expr, names: dict[str, Any]) -> object:
    """The value of `n`, `x.size(1)` or `x.shape[-1]`."""
    asked = re.fullmatch(r"(.+)\.(?:size\(|shape\[)(-?\d)[)\]]", ast.unparse(node))
    if asked and re.fullmatch(r"[\w.]+", asked[1]):
        tensor = source.look_up(ast.parse(asked[1], mode="eval").body, names)
        return tensor.shape[int(asked[2])] if is_readable(tensor) else None
    return source.look_up(node, names)


def _in_indexing(message: str, stack: Stack, models: Models) -> Breach | None:
    figures = re.search(
        r"index (-?\d+) is out of bounds for dimension \d+ with size (\d+)", message
    )
    if not figures:
        return None
    index, size = map(int, figures.groups())
    level = stack.levels[-1]
    indexed = source.indexed(level.nesting[-1])  # a table of integers may hold this number too
    for name, thing in sorted(level.named().items(), key=lambda item: item[0] in indexed):
        if is_readable(thing) and not thing.is_floating_point() and (thing.long() == index).any():
            breach = Breach("index", name, thing, size, lowest=0 if index < 0 else -size)
            if re.search(r"(?i)position|^pos(?:_|$)", name) and index >= 0:
                breach.layer = position_table(models, size)
                return _as_position(breach) if breach.layer is not None else breach
            return None if name in indexed else breach
    return None


def _as_position(breach: Breach) -> Breach:
    """Positions count up by one. RoBERTa's start after the padding id, which pads them too."""
    positions = breach.operand.reshape(-1, breach.operand.shape[-1] if breach.operand.dim() else 1)
    if positions.shape[1] == 1:  # a column of positions, or one step of generation
        positions = positions.T
    row = positions[int(positions.amax(1).argmax())]
    padding = source.attribute(breach.layer, "padding_idx")
    row = row[row != padding] if type(padding) is int else row
    if not (row.diff() == 1).all():
        return breach  # a part-of-speech table, say
    first = first_position(breach.layer)
    breach.kind, breach.first_position = "position", first
    breach.length = int(row.max()) + 1 - first
    return breach


def first_position(table: nn.Module | None) -> int:
    padding, offset = (source.attribute(table, name) for name in ("padding_idx", "offset"))
    return padding + 1 if type(padding) is int else offset if type(offset) is int else 0


def _sequence_beyond_table(message: str, stack: Stack, models: Models) -> Breach | None:
    """BERT slices its positions, so a long sequence fails as two sizes that do not match."""
    sizes = sorted(map(int, re.findall(r"\((\d+)\)", message)[:2]))
    if len(sizes) != 2 or not models.called:
        return None
    layer = position_table(models, sizes[0])
    given = (thing for thing in stack.levels[-1].locals.values() if is_readable(thing))
    sequence = next((thing for thing in given if sizes[1] in thing.shape[:2]), None)
    if layer is None or sequence is None:
        return None
    return Breach("position", "input", sequence, sizes[0], layer, length=sizes[1])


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


def called_by_user(tensor: torch.Tensor, default: str, stack: Stack) -> str:
    """The user's name for a tensor, if the failing line has one."""
    named = stack.own.named() if stack.own else {}
    return next((name for name, thing in named.items() if thing is tensor), default)


def tokenizer_facts(offenders: list[object], stack: Stack) -> Record:
    return token_facts(offenders, tokenizer_in(stack))


def tokenizer_in(stack: Stack) -> Any:
    for _, thing in stack.variables():
        for candidate in (thing, *source.stored(thing).values()):
            if any(base.__name__ == "PreTrainedTokenizerBase" for base in type(candidate).__mro__):
                return candidate
    return None


def token_facts(offenders: list[object], tokenizer: Any) -> Record:
    if tokenizer is None:
        return {}
    size = len(tokenizer)
    known = [n for n in offenders if isinstance(n, int) and 0 <= n < size]
    tokens = tokenizer.convert_ids_to_tokens(known) if known == offenders else []
    return {"vocabulary": size, "tokens": [str(token) for token in tokens]}
