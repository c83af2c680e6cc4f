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
from .objects import SCALAR_TYPE_IDS, TypeInfo, TypeInfoCache

# Longer containers hold data, and are measured whole. Shorter ones are structure, and are opened.
MAX_OPENED_LENGTH = {dict: 64, list: 16, tuple: 16}
# The distance that each reference adds. The user's own objects are the nearest, so that a scan
# that is cut short has seen them.
OWN_DISTANCE, LIBRARY_DISTANCE, LIBRARY_FRAME_DISTANCE, MAX_DISTANCE = 1, 3, 6, 30
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_tensor_hooks = torch._C.TensorBase.__dict__["_backward_hooks"].__get__


class VariableName(NamedTuple):
    path: str  # "meter.sum", "history['loss']"
    function: str = ""  # the one whose variable it starts from; empty for a global
    file: str = ""  # where that variable, or the class of `owner`, is
    owner: str = ""  # the class of the object that it is an attribute of


class FoundObject(NamedTuple):
    name: VariableName
    value: Any
    kind: TypeInfo
    opened: bool = False  # its items are listed separately


class VariableScan:
    def __init__(self, frames: Iterable[FrameType], max_objects: int) -> None:
        """`frames` are innermost first. At most `max_objects` objects are visited."""
        self.types = TypeInfoCache()
        self.objects_found: list[FoundObject] = []
        self.files: dict[str, None] = {}  # the user's, as they were met
        self._queue: list[tuple[int, int, VariableName, Any, TypeInfo]] = []
        self._nearest: dict[int, int] = {}
        self._queued = 0
        for frame in frames:
            self._start_from(frame)
        while self._queue and max_objects:
            distance, _, name, value, kind = heapq.heappop(self._queue)
            if distance == self._nearest[id(value)]:
                self._visit(distance, name, value, kind)
                max_objects -= 1
        self._queue.clear()

    def _start_from(self, frame: FrameType) -> None:
        code = frame.f_code
        if is_own(frame):
            within = VariableName("", code.co_name, code.co_filename)
            self._add_all(0, within, objects.variables(frame))
            self._add_globals(0, code.co_filename, frame.f_globals)
        elif code.co_varnames[:1] == ("self",) and not is_ours(code):
            # In `Trainer(callbacks=[Recorder()]).fit(Net())` nothing has a name of the user's.
            for name, value in objects.variables(frame):
                if name == "self":
                    by_class = VariableName(objects.class_name(type(value)))
                    self._add(LIBRARY_FRAME_DISTANCE, by_class, value)

    def _add_globals(self, distance: int, file: str, names: Any) -> None:
        self.files[file] = None
        if id(names) not in self._nearest:
            self._nearest[id(names)] = -1
            self._add_all(distance, VariableName("", "", file), list(names.items()))

    def _add_all(
        self, distance: int, within: VariableName, named: Iterable[tuple[Any, Any]]
    ) -> None:
        prefix, function, file, owner = within
        for name, value in named:
            if id(type(value)) not in SCALAR_TYPE_IDS and type(name) is str and name[-2:] != "__":
                kind = self.types.of(value)
                if kind.form != "container" or kind.file or kind.base.__len__(value):
                    self._add(distance, VariableName(prefix + name, function, file, owner), value)

    def _add(self, distance: int, name: VariableName, value: object) -> None:
        kind = self.types.of(value)
        distance += LIBRARY_DISTANCE if kind.form == "object" and not kind.file else OWN_DISTANCE
        if kind.form != "opaque" and distance < self._nearest.get(id(value), MAX_DISTANCE):
            self._nearest[id(value)] = distance
            self._queued += 1
            heapq.heappush(self._queue, (distance, self._queued, name, value, kind))

    def _visit(self, distance: int, name: VariableName, value: Any, kind: TypeInfo) -> None:
        if kind.form in ("tensor", "array"):
            self.objects_found.append(FoundObject(name, value, kind))
            if kind.form == "tensor" and (hooks := _tensor_hooks(value)):
                self._add(distance, name._replace(path=f"{name.path}._backward_hooks"), hooks)
        elif kind.form == "function":
            self._visit_function(distance, value)
        elif kind.form == "namespace":
            self._visit_namespace(distance, value)
        elif kind.form == "container":
            opened = objects.length(value, kind) <= MAX_OPENED_LENGTH.get(kind.base, -1)
            self.objects_found.append(FoundObject(name, value, kind, opened))
            for key, item in _items(value, kind) if opened else ():
                self._add(distance, name._replace(path=f"{name.path}[{key}]"), item)
        if kind.form == "object" or (kind.form == "container" and kind.file):
            self._visit_attributes(distance, name, value, kind)

    def _visit_attributes(
        self, distance: int, name: VariableName, value: Any, kind: TypeInfo
    ) -> None:
        if issubclass(type(value), torch.optim.Optimizer):  # its state is counted separately
            return
        named = objects.attributes(value, kind)
        if issubclass(type(value), torch.nn.Module):
            tables = [t for key, t in named if key in MODULE_TABLES and issubclass(type(t), dict)]
            named = [pair for pair in named if pair[0] not in MODULE_TABLES]
            named += [pair for table in tables for pair in list(dict.items(table))]
        if kind.file:
            self.files[kind.file] = None
            self._add(distance, name, type(value))
        owner = objects.class_name(type(value))
        within = VariableName(f"{name.path}.", name.function, kind.file, owner)
        self._add_all(distance, within, named)

    def _visit_function(self, distance: int, function: Any) -> None:
        if type(function) is FunctionType:
            code = function.__code__
            if is_own_file(code.co_filename, function.__module__):
                within = VariableName("", code.co_name, code.co_filename)
                self._add_all(distance, within, objects.enclosed(function))
                self._add_globals(distance, code.co_filename, function.__globals__)

    def _visit_namespace(self, distance: int, value: Any) -> None:
        if file := objects.own_file(value):
            names = objects.namespace(value)
            if issubclass(type(value), type):
                owner = objects.class_name(value)
                within = VariableName(f"{owner}.", "", file, owner)
                self._add_all(distance, within, list(names.items()))
            else:
                self._add_globals(distance, file, names)


def _items(container: Any, kind: TypeInfo) -> Iterator[tuple[str, Any]]:
    if kind.base is dict:
        pairs = list(dict.items(container))
    else:
        pairs = list(enumerate(objects.first(container, kind, MAX_OPENED_LENGTH[kind.base])))
    for number, (key, item) in enumerate(pairs):
        if id(type(item)) not in SCALAR_TYPE_IDS:
            plain = type(key) is int or (type(key) is str and key.isprintable() and len(key) < 80)
            yield repr(key) if plain else f"<key {number}>", item
