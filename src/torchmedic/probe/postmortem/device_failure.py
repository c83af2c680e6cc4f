"""After a device has failed, checks the recent batches on the host against the model's limits.

No tensor on the device can be read any more, and the traceback's line may be far from the cause.
Sizes and the graph's shape can still be read. So this is inference, which a replay confirms.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..core.backward_passes import BackwardPasses
from ..core.batch_fields import field_name
from ..core.own_code import Site, frame_at
from ..core.recent_batches import BatchRecord, Field, RecentBatches
from ..introspect import source
from ..introspect.limits import Limit
from ..introspect.tensors import is_tensor
from ..schema.error_context import CheckedBatches, ErrorContext
from . import offending_samples
from .field_matching import FieldMatch
from .models import Models, graph_nodes
from .out_of_range import POSITIONAL, Violation, first_position
from .stack import Stack

RECENT_BATCHES = 8  # an error surfaces within a step or two, of a few batches each
MAX_GRAPH_NODES = 30
_LABELS = r"(?i)label|target|class|^y$"
_NOT_IDS = r"(?i)mask|length|index|idx|offset|position"
_LOSSES = {"cross_entropy", "nll_loss"}
_LOSS_MODULES = (nn.CrossEntropyLoss, nn.NLLLoss)


def examine(stack: Stack, may_reload: bool) -> ErrorContext:
    models, passes = Models(stack), BackwardPasses.current()
    # A batch that was read ahead has not reached the device's kernels, unless it is the next.
    epochs = (*passes.epochs, *passes.fresh)
    ahead = {id(batch) for epoch in epochs for batch in list(epoch.waiting)[1:]}
    used = [batch for batch in RecentBatches.current().newest_first() if id(batch) not in ahead]
    recent, older = used[:RECENT_BATCHES][::-1], used[RECENT_BATCHES:]
    limits = _ModelLimits(stack, models)
    checked = set()
    for batch in recent:
        for field, violation in limits.for_batch(batch):
            checked.add(field_name(field.path))
            # If an older batch broke this limit and did no harm, it is not this field's limit.
            before = ((v, f) for b in older for f, v in limits.for_batch(b) if f.path == field.path)
            if _breaks(violation, field) and not any(_breaks(*each) for each in before):
                site = frame_at(_site(violation, stack))
                described = replace(violation.record(models), inferred=True, site=site)
                match = FieldMatch(batch, field, violation)
                return offending_samples.in_batch(match, described, may_reload)
    sound = CheckedBatches(batches=len(recent), fields=tuple(sorted(checked)))
    return ErrorContext(checked=sound if checked else None)


def _breaks(violation: Violation, field: Field) -> bool:
    if violation.limit.kind == "position":
        return (violation.length or 0) > violation.limit.max_length
    return field.tensor is not None and bool(violation.limit.offending(field.tensor).any())


class _ModelLimits:
    def __init__(self, stack: Stack, models: Models) -> None:
        tables = [m for m in models.modules if isinstance(m, (nn.Embedding, nn.EmbeddingBag))]
        self.positions = [table for table in tables if re.search(POSITIONAL, models.name_of(table))]
        self.segments = [table for table in tables if "token_type" in models.name_of(table)]
        self.tokens = [table for table in tables if table not in self.positions + self.segments]
        self.head, self.classes, self.ignored = _classes(stack, models)

    def for_batch(self, batch: BatchRecord) -> Iterator[tuple[Field, Violation]]:
        """Each integer field, with each violation that it might be."""
        integers = [f for f in batch.fields if f.dtype in (torch.int64, torch.int32) and f.shape]
        for field in integers:
            name, values = str(field.path[-1]) if field.path else "", field.tensor
            if values is None or not values.is_cpu or re.search(_NOT_IDS, name):
                continue
            last_of_tuple = name.isdecimal() and field is integers[-1] and len(batch.fields) > 1
            if re.search(_LABELS, name) or last_of_tuple:
                if self.classes:
                    limit = Limit("label", self.classes, self.ignored)
                    yield field, Violation(limit, name, values, self.head)
            elif tables := self.segments if "token_type" in name else self.tokens:
                # Which table it feeds is not known, so only the largest one's limit is certain.
                table = max(tables, key=lambda each: each.num_embeddings)
                limit = Limit("embedding", table.num_embeddings)
                yield field, Violation(limit, name, values, table)
                if values.dim() == 2 and len(self.positions) == 1:
                    yield field, _position_violation(name, values, self.positions[0])


def _position_violation(name: str, ids: torch.Tensor, table: Any) -> Violation:
    padding, first = table.padding_idx, first_position(table)
    # RoBERTa gives padding no position.
    length = ids.shape[1] if padding is None else int((ids != padding).sum(1).max())
    limit = Limit("position", table.num_embeddings, first_position=first)
    return Violation(limit, name, ids, table, length)


def _classes(stack: Stack, models: Models) -> tuple[nn.Module | None, int | None, int]:
    """The output layer, the number of classes and the ignored label."""
    outputs = [m for m in models.modules if isinstance(m, (nn.Linear, nn.modules.conv._ConvNd))]
    losses = [m for m in models.modules if isinstance(m, _LOSS_MODULES)]
    if node := _loss_node(stack):
        classes = node.next_functions[0][0]._input_metadata[0].shape[1]
        ignored = node._saved_ignore_index
        ignored -= 2**64 * (ignored >= 2**63)  # it is handed out unsigned
        head = next((m for m in reversed(outputs) if _width(m) == classes), None)
        return head, classes, ignored
    if outputs and _width(outputs[-1]) > 1:
        return outputs[-1], _width(outputs[-1]), losses[0].ignore_index if losses else -100
    return None, None, -100


def _width(layer: Any) -> int:
    """As declared: its weight may be sharded, and reading that may be a collective."""
    return int(layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels)


def _loss_node(stack: Stack) -> Any:
    scalars = (t for _, t in stack.variables() if is_tensor(t) and t.dim() == 0)
    nodes = (n for n in graph_nodes(scalars, MAX_GRAPH_NODES) if hasattr(n, "_input_metadata"))
    return next((node for node in nodes if type(node).__name__.startswith("NllLoss")), None)


def _site(violation: Violation, stack: Stack) -> Site | None:
    """The user's line that calls the loss, or the deepest one that leads to the table."""
    calls = []  # the innermost frame's first, and in each the nearest to its current line
    for frame in reversed([frame for frame in stack.frames if frame.own]):
        scope = source.nesting_in_scope(frame.site.file, frame.site.line)[0]
        found = [(frame.site._replace(line=c.lineno), c, f) for c, f in _calls(scope, frame.names)]
        calls += sorted(found, key=lambda each: abs(each[0].line - frame.site.line))
    if is_label := violation.limit.kind == "label":
        for site, call, called in calls:
            if source.called(call) in _LOSSES or issubclass(type(called), _LOSS_MODULES):
                return site
        calls.reverse()  # the model computes its own loss: the outermost call to it
    for site, _, called in calls:
        if _contains(called, violation.layer):
            return site if is_label else _site_within(called, violation.layer) or site
    return None


def _site_within(module: Any, table: nn.Module | None) -> Site | None:
    forward = source.defined_at(inspect.getattr_static(type(module), "forward"))
    if forward is None:
        return None
    for call, called in _calls(source.nesting(forward.file, forward.line)[-1], {"self": module}):
        if _contains(called, table):
            return _site_within(called, table) or Site(forward.file, call.lineno, "forward")
    return None


def _calls(scope: ast.AST, names: dict[str, Any]) -> Iterator[tuple[ast.Call, Any]]:
    for statement in source.statements(scope):
        for call in source.calls(statement):
            yield call, source.look_up(call.func, names)


def _contains(module: Any, layer: nn.Module | None) -> bool:
    is_module = issubclass(type(module), nn.Module)
    return is_module and any(each is layer for each in nn.Module.modules(module))
