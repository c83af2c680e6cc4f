"""Compares each survey with the one before, and follows what has grown."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, NamedTuple

from torch.nn import Parameter

from . import graphs, objects
from .scales import SAMPLES, Scales, Weight
from .walk import Holder, Name, Walk

# A sum reaches last survey's node in one hop for each step; a healthy graph is not searched out.
GLANCED_NODES, SEARCHED_NODES = 150, 20_000
WEIGHED = 12_000  # objects and nodes, for one holder
MAX_WEIGHED = 12  # holders in one survey
MAX_SEARCHED = 6  # graphs in one survey; a model may hold a tensor in every layer
ANCHOR_DEPTH, ANCHOR_VALUES = 3, 64
MAX_TRACKS = 20_000
MIN_TENSOR_BYTES = 1 << 20  # a tensor that grows is followed from this size on


class Moment(NamedTuple):
    step: int
    seconds: float
    epoch: int | None  # differs between two passes over the training loader


class Track:
    """One variable, for as long as it has only grown. It holds none of the job's objects."""

    def __init__(self, form: str, now: Moment, items: int, anchor: object) -> None:
        self.form = form  # "container", "hooks", "chain" or "tensor"
        self.began = self.seen = self.grew = now
        self.items = self.first_items = items
        self.anchor = anchor  # what shows next time that it is still the same thing
        self.added: Weight | None = None
        self.rises = 0
        self.pace = 0.0  # the items that a step added, since the survey before
        self.past_epoch = False  # it grew in more than one epoch
        self.released = False
        self.capped = self.keyed = False
        self.source: dict[str, Any] | None = None

    def rise(self, now: Moment, items: int, weight: Weight) -> None:
        self.added = (self.added or Weight()).add(weight)
        self.past_epoch |= self.rises > 0 and self.seen.epoch != self.began.epoch
        self.pace = (items - self.items) / max(now.step - self.seen.step, 1)
        self.items, self.seen, self.grew = items, now, now
        self.rises += 1

    def rest(self, now: Moment) -> None:
        self.seen, self.pace = now, 0.0
        if not self.rises:
            self.began = now


class Tracks:
    def __init__(self) -> None:
        self.open: dict[Name, Track] = {}
        self.closed: dict[Name, Track] = {}  # each variable's largest that was let go again
        self._weighings = self._searches = 0

    def update(self, walk: Walk, now: Moment, thorough: bool) -> None:
        self._weighings, self._searches = MAX_WEIGHED, MAX_SEARCHED * thorough
        for holder in walk.holders:
            if holder.kind.form == "container":
                self._container(holder, walk, now)
            elif holder.kind.form == "tensor" and (head := graphs.head_of(holder.thing)):
                self._chain(holder, head, walk, now)
            else:
                self._tensor(holder, walk, now)

    def _restart(self, name: Name, track: Track) -> None:
        old, largest = self.open.get(name), self.closed.get(name)
        if old and old.rises and not (largest and largest.items > old.items):
            old.released = True
            self.closed[name] = old
        if old or len(self.open) < MAX_TRACKS:
            self.open[name] = track

    def _container(self, holder: Holder, walk: Walk, now: Moment) -> None:
        name, thing, kind, _ = holder
        count, track = objects.length(thing, kind), self.open.get(name)
        form = "hooks" if name.path.endswith("_hooks") else "container"
        anchor = _anchor(holder, walk) if form == "container" else None
        if not track or track.form != form or count < track.items or anchor != track.anchor:
            self._restart(name, Track(form, now, count, anchor))
        elif count == track.items:
            track.rest(now)
        elif self._weighings:
            items = objects.last(thing, kind, min(count - track.items, SAMPLES) + 1)
            each = Scales(walk.kinds, WEIGHED).each_of(items)[1]
            self._weighings -= bool(each.nodes)  # the rest is quick
            track.capped = kind.base is deque and bool(kind.base.maxlen.__get__(thing))
            track.keyed = kind.base in (dict, set)
            track.rise(now, count, Weight().add(each, count - track.items))

    def _chain(self, holder: Holder, head: Any, walk: Walk, now: Moment) -> None:
        """A tensor whose graph holds its own earlier values: a sum, or a recurrent state."""
        track, mark = self.open.get(holder.name), graphs.mark_of(head)
        if not track or track.form != "chain":
            return self._restart(holder.name, Track("chain", now, 0, mark))
        earlier: Any = track.anchor
        if mark == earlier:
            return track.rest(now)
        holds = graphs.leads_back(head, earlier, GLANCED_NODES)
        if holds is None and (self._searches > 0 or track.rises):
            self._searches -= 1
            holds = graphs.leads_back(head, earlier, SEARCHED_NODES)
        if not (holds or (holds is None and track.rises > 1)):
            return self._restart(holder.name, Track("chain", now, 0, mark))
        if self._weighings:
            self._weighings -= 1
            scales = Scales(walk.kinds, WEIGHED)
            for other in walk.holders:  # weights and data are there anyway
                if other.kind.form == "tensor" and not graphs.head_of(other.thing):
                    scales.data(other.thing)
            weight, lowest = scales.graph(head, after=earlier[0])
            cut_short = weight.nodes >= WEIGHED // 2
            times = (mark[0] - earlier[0]) / (mark[0] - lowest + 1) if cut_short else 1
            track.anchor = mark
            track.rise(now, now.step - track.began.step, Weight().add(weight, times))
        return None

    def _tensor(self, holder: Holder, walk: Walk, now: Moment) -> None:
        """One that is made anew and longer, as by `torch.cat`. Its items are its bytes."""
        track = self.open.get(holder.name)
        if issubclass(type(holder.thing), Parameter):
            return
        weight = Scales(walk.kinds, SAMPLES).weigh(holder.thing)
        size = weight.total
        if track and track.form == "tensor" and size > track.items:
            track.rise(now, size, Weight().add(weight, 1 - track.items / size))
        elif track and track.form == "tensor" and size == track.items:
            track.rest(now)
        elif track or size >= MIN_TENSOR_BYTES:
            self._restart(holder.name, Track("tensor", now, size, None))


def _anchor(holder: Holder, walk: Walk) -> object:
    """A list that is refilled may be longer each time, but its first item is another."""
    if holder.kind.base is set:
        return None
    things = objects.first(holder.thing, holder.kind, 1)
    identity = [id(thing) for thing in things]
    for _depth in range(ANCHOR_DEPTH):
        inner = []
        for thing in things:
            kind = walk.kinds.of(thing)
            if kind.form == "array" and kind.base.base.__get__(thing) is None:
                # NumPy refuses to resize an array that has a weak reference.
                return identity, kind.base.view(thing, kind.base).flat[:ANCHOR_VALUES].tobytes()
            # Addresses are used again, but a weak reference is the same only while its object is.
            # A weight must have none: `swap_tensors` would refuse it.
            if kind.form in ("tensor", "array") and not issubclass(type(thing), Parameter):
                reference = weakref.ref(thing)
                return identity, id(reference), reference
            if kind.form == "container":
                inner += objects.first(thing, kind, ANCHOR_DEPTH)
        things = inner
    return identity
