"""Compares each scan with the one before, and follows what has grown."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, NamedTuple

from torch.nn import Parameter

from ...schema.memory import GrowingVariable, GrowthForm
from . import autograd_nodes, objects
from .sizes import SAMPLED_ITEMS, Size, SizeEstimator
from .variable_scan import FoundObject, VariableName, VariableScan

# A sum reaches the last scan's node in one hop a step; a healthy graph is not searched in full.
QUICK_SEARCH_NODES, FULL_SEARCH_NODES = 150, 20_000
MAX_OBJECTS = 12_000  # objects and nodes, for one variable
MAX_MEASURED = 12  # variables in one scan
MAX_SEARCHED = 6  # graphs in one scan; a model may hold a tensor in every layer
IDENTITY_DEPTH, IDENTITY_VALUES = 3, 64
MAX_VARIABLES = 20_000
MIN_TENSOR_BYTES = 1 << 20  # a tensor that grows is followed from this size on


class ScanTime(NamedTuple):
    step: int
    seconds: float
    epoch: int | None  # differs between two passes over the training loader


class GrowthHistory:
    """One variable, for as long as it has only grown. It holds none of the job's objects."""

    def __init__(self, form: GrowthForm, now: ScanTime, items: int, identity: object) -> None:
        self.form = form
        self.began = self.seen = self.grew = now
        self.items = self.first_items = items
        self.identity = identity  # what shows next time that it is still the same object
        self.added: Size | None = None
        self.rises = 0
        self.recent_rate = 0.0  # the items that a step added, since the scan before
        self.spans_epochs = False  # it grew in more than one epoch
        self.released = False
        self.capped = self.keyed = False
        self.described: GrowingVariable | None = None  # with what the source code says

    def note_rise(self, now: ScanTime, items: int, size: Size) -> None:
        self.added = (self.added or Size()).add(size)
        self.spans_epochs |= self.rises > 0 and self.seen.epoch != self.began.epoch
        self.recent_rate = (items - self.items) / max(now.step - self.seen.step, 1)
        self.items, self.seen, self.grew = items, now, now
        self.rises += 1

    def note_unchanged(self, now: ScanTime) -> None:
        self.seen, self.recent_rate = now, 0.0
        if not self.rises:
            self.began = now


class GrowthTracker:
    def __init__(self) -> None:
        self.growing: dict[VariableName, GrowthHistory] = {}
        self.released: dict[VariableName, GrowthHistory] = {}  # each one's largest past growth
        self._measurements_left = self._searches_left = 0

    def update(self, scan: VariableScan, now: ScanTime, thorough: bool) -> None:
        self._measurements_left, self._searches_left = MAX_MEASURED, MAX_SEARCHED * thorough
        for found in scan.objects_found:
            if found.kind.form == "container":
                self._container(found, scan, now)
            elif found.kind.form == "tensor" and (head := autograd_nodes.grad_fn_of(found.value)):
                self._chain(found, head, scan, now)
            else:
                self._tensor(found, scan, now)

    def _restart(self, name: VariableName, history: GrowthHistory) -> None:
        old, largest = self.growing.get(name), self.released.get(name)
        if old and old.rises and not (largest and largest.items > old.items):
            old.released = True
            self.released[name] = old
        if old or len(self.growing) < MAX_VARIABLES:
            self.growing[name] = history

    def _container(self, found: FoundObject, scan: VariableScan, now: ScanTime) -> None:
        name, value, kind, _ = found
        count, history = objects.length(value, kind), self.growing.get(name)
        form: GrowthForm = "hooks" if name.path.endswith("_hooks") else "container"
        identity = _identity(found, scan) if form == "container" else None
        is_same = history and (history.form, history.identity) == (form, identity)
        if not (history and is_same) or count < history.items:
            self._restart(name, GrowthHistory(form, now, count, identity))
        elif count == history.items:
            history.note_unchanged(now)
        elif self._measurements_left:
            items = objects.last(value, kind, min(count - history.items, SAMPLED_ITEMS) + 1)
            each = SizeEstimator(scan.types, MAX_OBJECTS).first_and_each(items)[1]
            self._measurements_left -= bool(each.nodes)  # the rest is quick
            history.capped = kind.base is deque and bool(kind.base.maxlen.__get__(value))
            history.keyed = kind.base in (dict, set)
            history.note_rise(now, count, Size().add(each, count - history.items))

    def _chain(self, found: FoundObject, head: Any, scan: VariableScan, now: ScanTime) -> None:
        """A tensor whose graph holds its own earlier values: a sum, or a recurrent state."""
        history, node_id = self.growing.get(found.name), autograd_nodes.id_of(head)
        if not history or history.form != "chain":
            return self._restart(found.name, GrowthHistory("chain", now, 0, node_id))
        earlier: Any = history.identity
        if node_id == earlier:
            return history.note_unchanged(now)
        holds = autograd_nodes.leads_back(head, earlier, QUICK_SEARCH_NODES)
        if holds is None and (self._searches_left > 0 or history.rises):
            self._searches_left -= 1
            holds = autograd_nodes.leads_back(head, earlier, FULL_SEARCH_NODES)
        if not (holds or (holds is None and history.rises > 1)):
            return self._restart(found.name, GrowthHistory("chain", now, 0, node_id))
        if self._measurements_left:
            self._measurements_left -= 1
            estimator = SizeEstimator(scan.types, MAX_OBJECTS)
            for other in scan.objects_found:  # weights and data are there anyway
                if other.kind.form == "tensor" and not autograd_nodes.grad_fn_of(other.value):
                    estimator.storage(other.value)
            size, lowest = estimator.graph(head, after=earlier[0])
            cut_short = size.nodes >= MAX_OBJECTS // 2
            times = (node_id[0] - earlier[0]) / (node_id[0] - lowest + 1) if cut_short else 1
            history.identity = node_id
            history.note_rise(now, now.step - history.began.step, Size().add(size, times))
        return None

    def _tensor(self, found: FoundObject, scan: VariableScan, now: ScanTime) -> None:
        """One that is made anew and longer, as by `torch.cat`. Its items are its bytes."""
        history = self.growing.get(found.name)
        if issubclass(type(found.value), Parameter):
            return
        size = SizeEstimator(scan.types, SAMPLED_ITEMS).measure(found.value)
        nbytes = size.total
        if history and history.form == "tensor" and nbytes > history.items:
            history.note_rise(now, nbytes, Size().add(size, 1 - history.items / nbytes))
        elif history and history.form == "tensor" and nbytes == history.items:
            history.note_unchanged(now)
        elif history or nbytes >= MIN_TENSOR_BYTES:
            self._restart(found.name, GrowthHistory("tensor", now, nbytes, None))


def _identity(found: FoundObject, scan: VariableScan) -> object:
    """A list that is refilled may be longer each time, but its first item is another."""
    if found.kind.base is set:
        return None
    values = objects.first(found.value, found.kind, 1)
    ids = [id(value) for value in values]
    for _depth in range(IDENTITY_DEPTH):
        inner = []
        for value in values:
            kind = scan.types.of(value)
            if kind.form == "array" and kind.base.base.__get__(value) is None:
                # NumPy refuses to resize an array that has a weak reference.
                return ids, kind.base.view(value, kind.base).flat[:IDENTITY_VALUES].tobytes()
            # Addresses are used again, but a weak reference is the same only while its object is.
            # A weight must have none: `swap_tensors` would refuse it.
            if kind.form in ("tensor", "array") and not issubclass(type(value), Parameter):
                reference = weakref.ref(value)
                return ids, id(reference), reference
            if kind.form == "container":
                inner += objects.first(value, kind, IDENTITY_DEPTH)
        values = inner
    return ids
