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
from ...introspect.tensors import is_readable, is_tensor
from ...postmortem import out_of_range
from . import guards
from .limits import FINITE, Limit
from .loaders import Source
from .places import Here, caller
from .positions import Positions
from .tracing import Call, Tag, tag_of

MAX_RECIPES = 16  # for one line; a loop over time steps has one for each
CLASS_LOSSES = {"cross_entropy": 4, "nll_loss": 4, "multi_margin_loss": 99}  # where ignore_index is
TAKES_FLOATS = re.compile(
    r"linear|conv(?:_transpose)?\dd|(?:batch|layer|group|instance)_norm|lstm.*|gru.*|rnn_.*|b?mm"
    r"|matmul|einsum|multi_head_attention_forward|(?!ctc|nll).*_loss|kl_div|binary_cross_entropy.*"
)
ARITHMETIC = {"add": "nan", "sub": "finite", "__rsub__": "finite", "mul": "finite"}
SIZES = ("size", "shape", "__len__")
TO_PYTHON = ("__bool__", "item", "tolist", "__int__", "__float__", "__contains__")
SEEKS_NAN = ("isnan", "isinf", "isfinite", "nanmean", "nansum")


class Family(NamedTuple):
    """The limits of one line on one set of fields."""

    source: Source
    kind: str
    line: tuple[object, int]
    table: int
    paths: tuple[Path, ...]


class Learner:
    def __init__(self) -> None:
        self.tokenizer: Any = None
        self.latest: Source | None = None  # whose batch the job is working on
        self._families: dict[Family, dict[str, Limit]] = defaultdict(dict)
        self._unsteady: set[Family] = set()
        self._positions = Positions()
        self._feeding: set[Source] = set()  # since the last backward pass
        self._non_finite: list[Path] = []  # likewise
        self._masked: set[Path] = set()
        self._size_reads: dict[Source, dict[Site, None]] = defaultdict(dict)
        self._value_reads: dict[tuple[Source, Path], dict[Site, None]] = defaultdict(dict)
        self._nan_reads: dict[tuple[Source, Path], Site] = {}

    def see(self, call: Call) -> None:
        name, first = call.name, call.given(0, "input")
        if name in ("embedding", "embedding_bag"):
            self._embedding(first, call.given(1, "weight"))
        elif name == "__getitem__" and not _is_exact(first):
            self._indexing(first, call.args[1])
        elif name == "gather":
            self._index(call.given(2, "index"), first.shape[call.given(1, "dim")], 0)
        elif name == "one_hot" and (classes := call.given(1, "num_classes", -1)) > 0:
            self._add("label", first, classes, taker="one_hot")
        elif name in CLASS_LOSSES and (target := call.given(1, "target")).is_floating_point():
            self._add("finite", target)
        elif name in CLASS_LOSSES:
            ignored = call.given(CLASS_LOSSES[name], "ignore_index")
            self._add("label", target, first.shape[min(1, first.dim() - 1)], first, ignored=ignored)
        elif name in SIZES or name in TO_PYTHON or name in SEEKS_NAN:
            self._looked_at(name, first)
        elif name in ARITHMETIC or TAKES_FLOATS.fullmatch(name):
            self._floats(call)

    def trained_on(self, loss: Any) -> None:
        for source in self._feeding or filter(None, [self.latest]):
            source.trained = True
        # A NaN went in and none came out: the job masks this field's in a way of its own.
        if self._non_finite and is_readable(loss) and loss.isfinite().all():
            self._masked.update(self._non_finite)
        self._feeding, self._non_finite = set(), []

    def _embedding(self, ids: Any, weight: torch.Tensor) -> None:
        tag = tag_of(ids)
        if tag is None and is_readable(ids):
            self._positions.looked_up(ids, weight)
        elif tag and tag.exact and _counts_tokens(tag):
            self._add("position", ids, weight.shape[0], weight)
        elif tag:
            self._positions.entered(tag, ids)
            self._add("embedding", ids, weight.shape[0], weight)

    def _indexing(self, table: torch.Tensor, key: Any) -> None:
        if is_tensor(key) and table.dim():
            self._index(key, table.shape[0], -table.shape[0])
        elif tag_of(table) is None:
            self._positions.sliced(table, key)

    def _index(self, index: torch.Tensor, size: int, lowest: int) -> None:
        tag = tag_of(index)
        if tag and tag.exact and index.dtype in (torch.int64, torch.int32):
            self._add("position" if _counts_tokens(tag) else "index", index, size, lowest=lowest)

    def _floats(self, call: Call) -> None:
        tensors = list(call.tensors())
        if call.name in ARITHMETIC and not any(each.requires_grad for each in tensors):
            return  # still on its way to the model
        if call.name == "batch_norm" and call.given(5, "training"):
            self._normalised(tensors[0])
        if call.name == "binary_cross_entropy":
            self._add("probability", call.given(1, "target"), 1)
        for tensor in tensors[:2]:  # the others are weights and masks
            if (tag := tag_of(tensor)) and tag.recipe and tensor.is_floating_point():
                self._positions.entered(tag, tensor)
                self._add(ARITHMETIC.get(call.name, "finite"), tensor, taker=call.name)

    def _normalised(self, values: torch.Tensor) -> None:
        if (tag := tag_of(values)) is None or tag.batch.source.norm:
            return
        rows = {len(each) for each in tag.batch.fields.values() if each.dim()}
        if rows == {len(values)} and values.shape[2:].numel() == 1:
            here = Here()
            layer = here.models.called[-1] if here.models.called else None
            tag.batch.source.norm = here.described(values, "input", layer)

    def _looked_at(self, name: str, tensor: Any) -> None:
        if (tag := tag_of(tensor)) is None or is_ours((frame := caller()).f_code):
            return
        site = Site(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        if name in SIZES:
            self._positions.measured(tag, tensor)
            if is_own(frame):
                self._size_reads[tag.batch.source][site] = None
        elif tag.recipe and is_own(frame):
            for path in tag.recipe.paths:
                if name in TO_PYTHON:
                    self._value_reads[tag.batch.source, path][site] = None
                elif not _only_tests(site):
                    self._nan_reads.setdefault((tag.batch.source, path), site)

    def _add(
        self,
        kind: str,
        operand: Any,
        size: int = 0,
        behind: Any = None,
        taker: str = "",
        **rest: Any,
    ) -> None:
        """`behind` is the table, or the scores, that the size comes from."""
        tag = tag_of(operand)
        if tag is None or tag.recipe is None or not (tag.exact or kind in FINITE):
            return
        batch, recipe, frame = tag.batch, tag.recipe, caller()
        if is_ours(frame.f_code):
            return
        self.latest = batch.source
        if torch.is_grad_enabled():
            self._feeding.add(batch.source)
        if kind in FINITE and not any(batch.fields[p].is_floating_point() for p in recipe.paths):
            return
        table = id(behind) if kind in ("embedding", "position") else 0
        line = frame.f_code, frame.f_lineno
        family = Family(batch.source, kind, line, table, tuple(recipe.paths))
        known, name = self._families[family], repr(recipe)
        if name not in known and len(known) < (1 if kind in FINITE else MAX_RECIPES):
            known[name] = Limit(kind, recipe, size, **rest)
            if not self._describe(known[name], tag, operand, behind, taker):
                self._unsteady.add(family)
        if limit := known.get(name):
            reading = limit.read(batch.fields)
            if reading and reading.offenders:
                limit.struck = True
                self._non_finite += recipe.paths * (kind in FINITE)
            if kind not in FINITE and (limit.size != size or not _reproduces(tag, operand)):
                self._unsteady.add(family)

    def _describe(self, limit: Limit, tag: Tag, operand: Any, behind: Any, taker: str) -> bool:
        """Returns whether the size is the model's own, and not one that varies with the batch."""
        here, layer = Here(), None
        if limit.kind == "label" and behind is not None:
            layer = here.models.output_layer(behind, limit.size)
        elif behind is not None:
            layer = here.models.owner(behind)
            if self.tokenizer is None:
                self.tokenizer = out_of_range.tokenizer_in(here.stack)
        elif limit.kind == "position":
            layer = out_of_range.position_table(here.models, limit.size)
        if limit.kind == "position":
            limit.first_position = out_of_range.first_position(layer)
        default = "target" if limit.kind in ("label", "probability") else "input"
        limit.described = {**here.described(operand, default, layer), "taker": taker}
        if layer is not None or limit.kind not in ("label", "index", "position"):
            return True
        sizes = {size for each in tag.batch.fields.values() for size in each.shape}
        return limit.kind != "position" and limit.size not in sizes

    def hand_out(self, sources: list[Source]) -> None:
        """Give each loader its limits. One that has not fed the model gets the trained one's."""
        found = self._positions.limits()
        for family, known in self._families.items():
            varies = len({limit.recipe.arithmetic for limit in known.values()}) > 1
            masked = family.kind in FINITE and self._masked.intersection(family.paths)
            if family not in self._unsteady and not (varies or masked):
                found += [(family.source, limit) for limit in known.values()]
        # Of two limits that say the same, the one with an embedding table says it better.
        found.sort(key=lambda pair: not pair[1].described["layer"] or pair[1].kind == "index")
        kept: dict[tuple[object, ...], tuple[Source, Limit]] = {}
        for fed, limit in found:
            limit.described = {**limit.described, "guard": frame_at(self._guard(fed, limit))}
            kind = "id" if limit.kind in ("embedding", "index") else limit.kind
            key = fed, kind, repr(limit.recipe), limit.size - limit.first_position, limit.ignored
            kept.setdefault(key, (fed, limit))[1].struck |= limit.struck
        for fed, limit in kept.values():
            fed.limits.append(limit)
        taught = max(sources, key=lambda each: (each.trained, len(each.limits)), default=None)
        for each in sources:
            if each.norm:
                each.norm["guard"] = frame_at(guards.on_rows(self._size_reads[each]))
            if taught and not (each.limits or each.trained or each is taught):
                each.layout = taught.layout
                each.limits = [
                    dataclasses.replace(limit, assumed=True, struck=False)
                    for limit in taught.limits
                ]

    def _guard(self, fed: Source, limit: Limit) -> Site | None:
        if limit.struck:
            return None
        paths = [(fed, path) for path in limit.recipe.paths]
        if limit.kind == "position" and (site := guards.on_length(self._size_reads[fed])):
            return site
        sought = (self._nan_reads.get(path) for path in paths if limit.kind in FINITE)
        reads = (site for path in paths for site in self._value_reads[path])
        return next(filter(None, sought), None) or guards.on_values(reads)


def _is_exact(tensor: Any) -> bool:
    tag = tag_of(tensor)
    return bool(tag and tag.exact)


def _counts_tokens(tag: Tag) -> bool:
    """RoBERTa's positions are a running count of the tokens that are not padding."""
    parts = tag.recipe.parts() if tag.recipe else ()
    return any(part.operation.endswith("cumsum") for part in parts)


def _only_tests(site: Site) -> bool:
    """An `assert` handles nothing, and an `if` is looked at with the other conditions."""
    return linecache.getline(site.file, site.line).lstrip().startswith(("assert ", "if ", "elif "))


def _reproduces(tag: Tag, operand: torch.Tensor) -> bool:
    """The proof that nothing was done to the operand unseen."""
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
