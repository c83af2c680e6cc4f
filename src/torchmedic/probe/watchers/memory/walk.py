"""Finds the tensors and containers that the job's variables lead to, each by its shortest name."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch

from ...core.own_code import is_own, is_own_file
from ...core.probe_frames import is_ours
from . import objects
from .objects import ATOMS, Kind, Kinds

# Longer containers hold data, and are weighed whole. Shorter ones are structure, and are opened.
LONGEST_OPENED = {dict: 64, list: 16, tuple: 16}
# The user's own objects are reached first, so that a walk that is cut short has seen them.
NEAR, LIBRARY, LIBRARY_FRAME, FARTHEST = 1, 3, 6, 30
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_tensor_hooks = torch._C.TensorBase.__dict__["_backward_hooks"].__get__


class Name(NamedTuple):
    path: str  # "meter.sum", "history['loss']"
    function: str = ""  # the one whose variable it starts from; empty for a global
    file: str = ""  # where that variable, or the class of `owner`, is
    owner: str = ""  # the class of the object that it is an attribute of


class Holder(NamedTuple):
    name: Name
    thing: Any
    kind: Kind
    opened: bool = False  # its items are holders themselves


class Walk:
    def __init__(self, frames: Iterable[FrameType], most: int) -> None:
        """`frames` are innermost first. At most `most` objects are visited."""
        self.kinds = Kinds()
        self.holders: list[Holder] = []
        self.files: dict[str, None] = {}  # the user's, as they were met
        self._queue: list[tuple[int, int, Name, Any, Kind]] = []
        self._nearest: dict[int, int] = {}
        self._queued = 0
        for frame in frames:
            self._start_from(frame)
        while self._queue and most:
            distance, _, name, thing, kind = heapq.heappop(self._queue)
            if distance == self._nearest[id(thing)]:
                self._visit(distance, name, thing, kind)
                most -= 1
        self._queue.clear()

    def _start_from(self, frame: FrameType) -> None:
        code = frame.f_code
        if is_own(frame):
            self._add_all(0, Name("", code.co_name, code.co_filename), objects.variables(frame))
            self._add_globals(0, code.co_filename, frame.f_globals)
        elif code.co_varnames[:1] == ("self",) and not is_ours(code):
            # In `Trainer(callbacks=[Recorder()]).fit(Net())` nothing has a name of the user's.
            for name, thing in objects.variables(frame):
                if name == "self":
                    self._add(LIBRARY_FRAME, Name(objects.class_name(type(thing))), thing)

    def _add_globals(self, distance: int, file: str, names: Any) -> None:
        self.files[file] = None
        if id(names) not in self._nearest:
            self._nearest[id(names)] = -1
            self._add_all(distance, Name("", "", file), list(names.items()))

    def _add_all(self, distance: int, within: Name, named: Iterable[tuple[Any, Any]]) -> None:
        prefix, function, file, owner = within
        for name, thing in named:
            if id(type(thing)) not in ATOMS and type(name) is str and name[-2:] != "__":
                kind = self.kinds.of(thing)
                if kind.form != "container" or kind.file or kind.base.__len__(thing):
                    self._add(distance, Name(prefix + name, function, file, owner), thing)

    def _add(self, distance: int, name: Name, thing: object) -> None:
        kind = self.kinds.of(thing)
        distance += LIBRARY if kind.form == "object" and not kind.file else NEAR
        if kind.form != "opaque" and distance < self._nearest.get(id(thing), FARTHEST):
            self._nearest[id(thing)] = distance
            self._queued += 1
            heapq.heappush(self._queue, (distance, self._queued, name, thing, kind))

    def _visit(self, distance: int, name: Name, thing: Any, kind: Kind) -> None:
        if kind.form in ("tensor", "array"):
            self.holders.append(Holder(name, thing, kind))
            if kind.form == "tensor" and (hooks := _tensor_hooks(thing)):
                self._add(distance, name._replace(path=f"{name.path}._backward_hooks"), hooks)
        elif kind.form == "function":
            self._visit_function(distance, thing)
        elif kind.form == "namespace":
            self._visit_namespace(distance, thing)
        elif kind.form == "container":
            opened = objects.length(thing, kind) <= LONGEST_OPENED.get(kind.base, -1)
            self.holders.append(Holder(name, thing, kind, opened))
            for key, item in _items(thing, kind) if opened else ():
                self._add(distance, name._replace(path=f"{name.path}[{key}]"), item)
        if kind.form == "object" or (kind.form == "container" and kind.file):
            self._visit_attributes(distance, name, thing, kind)

    def _visit_attributes(self, distance: int, name: Name, thing: Any, kind: Kind) -> None:
        if issubclass(type(thing), torch.optim.Optimizer):  # a census counts these by themselves
            return
        named = objects.attributes(thing, kind)
        if issubclass(type(thing), torch.nn.Module):
            tables = [table for key, table in named if key in MODULE_TABLES]
            named = [pair for pair in named if pair[0] not in MODULE_TABLES]
            for table in tables:
                named += list(dict.items(table)) if issubclass(type(table), dict) else []
        if kind.file:
            self.files[kind.file] = None
            self._add(distance, name, type(thing))
        owner = objects.class_name(type(thing))
        self._add_all(distance, Name(f"{name.path}.", name.function, kind.file, owner), named)

    def _visit_function(self, distance: int, function: Any) -> None:
        if type(function) is FunctionType:
            code = function.__code__
            if is_own_file(code.co_filename, function.__module__):
                within = Name("", code.co_name, code.co_filename)
                self._add_all(distance, within, objects.enclosed(function))
                self._add_globals(distance, code.co_filename, function.__globals__)

    def _visit_namespace(self, distance: int, thing: Any) -> None:
        if file := objects.own_file(thing):
            names = objects.namespace(thing)
            if issubclass(type(thing), type):
                owner = objects.class_name(thing)
                self._add_all(distance, Name(f"{owner}.", "", file, owner), list(names.items()))
            else:
                self._add_globals(distance, file, names)


def _items(container: Any, kind: Kind) -> Iterator[tuple[str, Any]]:
    if kind.base is dict:
        pairs = list(dict.items(container))
    else:
        pairs = list(enumerate(objects.first(container, kind, LONGEST_OPENED[kind.base])))
    for number, (key, item) in enumerate(pairs):
        if id(type(item)) not in ATOMS:
            plain = type(key) is int or (type(key) is str and key.isprintable() and len(key) < 80)
            yield repr(key) if plain else f"<key {number}>", item
