"""Learns the model's limits from the calls that a batch's tensors reach."""

from __future__ import annotations

import dataclasses
import linecache
import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from ...core.batch_fields import Path
from ...core.own_code import Site, frame_at, is_own
from ...core.probe_frames import is_ours
from ...introspect.limits import Limit
from ...introspect.tensors import is_readable, is_tensor
from ...postmortem import out_of_range
from . import guards
from .batch_tracing import Tag, TorchCall, tag_of
from .call_site import CallSite, Usage, caller
from .field_limits import FINITE, FieldLimit
from .loaders import CheckedLoader
from .position_limits import PositionLearner

MAX_RECIPES = 16  # for one line; a loop over time steps has one for each
CLASS_LOSSES = {"cross_entropy": 4, "nll_loss": 4, "multi_margin_loss": 99}  # where ignore_index is
TAKES_FLOATS = re.compile(
    r"linear|conv(?:_transpose)?\dd|(?:batch|layer|group|instance)_norm|lstm.*|gru.*|rnn_.*|b?mm"
    r"|matmul|einsum|multi_head_attention_forward|(?!ctc|nll).*_loss|kl_div|binary_cross_entropy.*"
)
ARITHMETIC = ("add", "sub", "__rsub__", "mul")
SIZES = ("size", "shape", "__len__")
TO_PYTHON = ("__bool__", "item", "tolist", "__int__", "__float__", "__contains__")
SEEKS_NAN = ("isnan", "isinf", "isfinite", "nanmean", "nansum")


class LimitGroup(NamedTuple):
    """The limits of one line on one set of fields."""

    loader: CheckedLoader
    kind: str
    line: tuple[object, int]
    table: int
    paths: tuple[Path, ...]


class LimitLearner:
    def __init__(self) -> None:
        self.tokenizer: Any = None
        self.latest: CheckedLoader | None = None  # whose batch the job is working on
        self._groups: dict[LimitGroup, dict[str, FieldLimit]] = defaultdict(dict)
        self._unsteady: set[LimitGroup] = set()
        self._positions = PositionLearner()
        self._feeding: set[CheckedLoader] = set()  # since the last backward pass
        self._non_finite: list[Path] = []  # fields that held a NaN since then
        self._masked: set[Path] = set()
        self._size_reads: dict[CheckedLoader, dict[Site, None]] = defaultdict(dict)
        self._value_reads: dict[tuple[CheckedLoader, Path], dict[Site, None]] = defaultdict(dict)
        self._nan_reads: dict[tuple[CheckedLoader, Path], Site] = {}

    def see(self, call: TorchCall) -> None:
        name, first = call.name, call.given(0, "input")
        if name in ("embedding", "embedding_bag"):
            self._embedding(first, call.given(1, "weight"))
        elif name == "__getitem__" and not ((tag := tag_of(first)) and tag.exact):
            self._indexing(first, call.args[1])
        elif name == "gather":
            self._index(call.given(2, "index"), first.shape[call.given(1, "dim")], 0)
        elif name == "one_hot" and (classes := call.given(1, "num_classes", -1)) > 0:
            self._add(Limit("label", classes), first, operation="one_hot")
        elif name in CLASS_LOSSES and (target := call.given(1, "target")).is_floating_point():
            self._add(Limit("finite"), target)
        elif name in CLASS_LOSSES:
            ignored = call.given(CLASS_LOSSES[name], "ignore_index")
            self._add(Limit("label", first.shape[min(1, first.dim() - 1)], ignored), target, first)
        elif name in SIZES or name in TO_PYTHON or name in SEEKS_NAN:
            self._inspected(name, first)
        elif name in ARITHMETIC or TAKES_FLOATS.fullmatch(name):
            self._floats(call)

    def trained_on(self, loss: Any) -> None:
        for loader in self._feeding or filter(None, [self.latest]):
            loader.trained = True
        # A NaN went in and none came out: the job masks this field's in a way of its own.
        if self._non_finite and is_readable(loss) and loss.isfinite().all():
            self._masked.update(self._non_finite)
        self._feeding, self._non_finite = set(), []

    def _embedding(self, ids: Any, weight: torch.Tensor) -> None:
        tag = tag_of(ids)
        if tag is None and is_readable(ids):
            self._positions.looked_up(ids, weight)
        elif tag and tag.exact and _counts_tokens(tag):
            self._add(Limit("position", weight.shape[0]), ids, weight)
        elif tag:
            self._positions.input_used(tag, ids)
            self._add(Limit("embedding", weight.shape[0]), ids, weight)

    def _indexing(self, table: torch.Tensor, key: Any) -> None:
        if is_tensor(key) and table.dim():
            self._index(key, table.shape[0], -table.shape[0])
        elif tag_of(table) is None:
            self._positions.sliced(table, key)

    def _index(self, index: torch.Tensor, size: int, lowest: int) -> None:
        tag = tag_of(index)
        if tag and tag.exact and index.dtype in (torch.int64, torch.int32):
            limit = Limit("position" if _counts_tokens(tag) else "index", size, lowest=lowest)
            self._add(limit, index)

    def _floats(self, call: TorchCall) -> None:
        tensors = list(call.tensors())
        if call.name in ARITHMETIC and not any(each.requires_grad for each in tensors):
            return  # still on its way to the model
        if call.name == "batch_norm" and call.given(5, "training"):
            self._batch_norm(tensors[0])
        if call.name == "binary_cross_entropy":
            self._add(Limit("probability", 1), call.given(1, "target"))
        for tensor in tensors[:2]:  # the others are weights and masks
            if (tag := tag_of(tensor)) and tag.recipe and tensor.is_floating_point():
                self._positions.input_used(tag, tensor)
                limit = Limit("nan" if call.name == "add" else "finite")  # an added mask holds -inf
                self._add(limit, tensor, operation=call.name)

    def _batch_norm(self, values: torch.Tensor) -> None:
        if (tag := tag_of(values)) is None or tag.batch.loader.batch_norm:
            return
        rows = {len(each) for each in tag.batch.fields.values() if each.dim()}
        if rows == {len(values)} and values.shape[2:].numel() == 1:
            here = CallSite()
            layer = here.models.called[-1] if here.models.called else None
            tag.batch.loader.batch_norm = here.usage(values, "input", layer)

    def _inspected(self, name: str, tensor: Any) -> None:
        if (tag := tag_of(tensor)) is None or is_ours((frame := caller()).f_code):
            return
        site = Site(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        if name in SIZES:
            self._positions.measured(tag, tensor)
            if is_own(frame):
                self._size_reads[tag.batch.loader][site] = None
        elif tag.recipe and is_own(frame):
            for path in tag.recipe.paths:
                if name in TO_PYTHON:
                    self._value_reads[tag.batch.loader, path][site] = None
                elif not _only_tests(site):
                    self._nan_reads.setdefault((tag.batch.loader, path), site)

    def _add(self, limit: Limit, operand: Any, size_from: Any = None, operation: str = "") -> None:
        """`size_from` is the embedding table, or the scores, that the limit's size comes from."""
        tag, kind = tag_of(operand), limit.kind
        if tag is None or tag.recipe is None or not (tag.exact or kind in FINITE):
            return
        batch, recipe, frame = tag.batch, tag.recipe, caller()
        if is_ours(frame.f_code):
            return
        self.latest = batch.loader
        if torch.is_grad_enabled():
            self._feeding.add(batch.loader)
        if kind in FINITE and not any(batch.fields[p].is_floating_point() for p in recipe.paths):
            return
        table = id(size_from) if kind in ("embedding", "position") else 0
        line = frame.f_code, frame.f_lineno
        group = LimitGroup(batch.loader, kind, line, table, tuple(recipe.paths))
        known, name = self._groups[group], repr(recipe)
        if name not in known and len(known) < (1 if kind in FINITE else MAX_RECIPES):
            located, usage = self._locate(limit, operand, size_from)
            known[name] = FieldLimit(located, recipe, usage._replace(operation=operation))
            if usage.layer is None and _may_vary_with_batch(limit, tag):
                self._unsteady.add(group)
        if (seen := known.get(name)) is None:
            return
        if (measured := seen.measure(batch.fields)) and measured.offenders:
            seen.was_broken = True
            self._non_finite += recipe.paths * (kind in FINITE)
        if kind not in FINITE and (seen.limit.size != limit.size or not _reproduces(tag, operand)):
            self._unsteady.add(group)

    def _locate(self, limit: Limit, operand: Any, size_from: Any) -> tuple[Limit, Usage]:
        """Finds the line of the running call, and the layer that sets its limit."""
        here, layer = CallSite(), None
        if limit.kind == "label" and size_from is not None:
            layer = here.models.output_layer(size_from, limit.size)
        elif size_from is not None:
            layer = here.models.owner(size_from)
            if self.tokenizer is None:
                self.tokenizer = out_of_range.tokenizer_in(here.stack)
        elif limit.kind == "position":
            layer = out_of_range.position_table(here.models, limit.size)
        if limit.kind == "position":
            limit = limit._replace(first_position=out_of_range.first_position(layer))
        default_name = "target" if limit.kind in ("label", "probability") else "input"
        return limit, here.usage(operand, default_name, layer)

    def assign_limits(self, loaders: list[CheckedLoader]) -> None:
        """Give each loader its limits. One that has not fed the model gets the trained one's."""
        found = self._positions.limits()
        for group, known in self._groups.items():
            varies = len({learnt.recipe.arithmetic for learnt in known.values()}) > 1
            masked = group.kind in FINITE and self._masked.intersection(group.paths)
            if group not in self._unsteady and not (varies or masked):
                found += [(group.loader, learnt) for learnt in known.values()]
        # Of two equal limits the first is kept, and one with an embedding table is clearer.
        found.sort(key=lambda pair: not pair[1].usage.layer or pair[1].kind == "index")
        kept: dict[tuple[object, ...], tuple[CheckedLoader, FieldLimit]] = {}
        for loader, learnt in found:
            learnt.usage = learnt.usage._replace(guard=frame_at(self._guard(loader, learnt)))
            kind = "id" if learnt.kind in ("embedding", "index") else learnt.limit.kind
            key = loader, kind, repr(learnt.recipe), learnt.limit.max_length, learnt.limit.ignored
            kept.setdefault(key, (loader, learnt))[1].was_broken |= learnt.was_broken
        for loader, learnt in kept.values():
            loader.limits.append(learnt)
        trained = max(loaders, key=lambda each: (each.trained, len(each.limits)), default=None)
        for each in loaders:
            if each.batch_norm:
                guard = frame_at(guards.on_rows(self._size_reads[each]))
                each.batch_norm = each.batch_norm._replace(guard=guard)
            if trained and not (each.limits or each.trained or each is trained):
                each.layout = trained.layout
                each.limits = [
                    dataclasses.replace(learnt, assumed=True, was_broken=False)
                    for learnt in trained.limits
                ]

    def _guard(self, loader: CheckedLoader, learnt: FieldLimit) -> Site | None:
        if learnt.was_broken:
            return None
        paths = [(loader, path) for path in learnt.recipe.paths]
        if learnt.kind == "position" and (site := guards.on_length(self._size_reads[loader])):
            return site
        sought = (self._nan_reads.get(path) for path in paths if learnt.kind == "non-finite")
        reads = (site for path in paths for site in self._value_reads[path])
        return next(filter(None, sought), None) or guards.on_values(reads)


def _may_vary_with_batch(limit: Limit, tag: Tag) -> bool:
    """Whether a size that no layer sets may be the batch's own, and not the model's."""
    sizes = {size for each in tag.batch.fields.values() for size in each.shape}
    return limit.kind == "position" or (limit.kind in ("label", "index") and limit.size in sizes)


def _counts_tokens(tag: Tag) -> bool:
    """RoBERTa's positions are a running count of the tokens that are not padding."""
    parts = tag.recipe.parts() if tag.recipe else ()
    return any(part.operation.endswith("cumsum") for part in parts)


def _only_tests(site: Site) -> bool:
    """An `assert` handles nothing, and an `if` is looked at with the other conditions."""
    return linecache.getline(site.file, site.line).lstrip().startswith(("assert ", "if ", "elif "))


def _reproduces(tag: Tag, operand: torch.Tensor) -> bool:
    """Whether the recipe gives the operand, so that nothing was done to it unseen."""
    try:
        ours = tag.recipe.make(tag.batch.fields) if tag.recipe else None
    except (IndexError, RuntimeError, TypeError):
        return False
    if ours is None or not is_readable(operand):
        return False
    ours, theirs = ours.flatten().double(), operand.detach().cpu().flatten().double()
    if len(ours) != len(theirs):  # it was expanded
        ours, theirs = torch.unique(ours), torch.unique(theirs)
    return len(ours) == len(theirs) and torch.allclose(ours, theirs, 0, 1e-3, equal_nan=True)
