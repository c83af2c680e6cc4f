"""Looks inside the job's objects without running their code: no property, `__len__` or `__eq__`."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterable
from itertools import islice
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from ...core.own_code import is_own_file
from ...introspect.frame_locals import drop_snapshot

SCALAR_TYPE_IDS = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes, bytearray)))
_CONTAINERS = (dict, list, tuple, deque, set)
_PROBE = __name__.partition(".watchers.")[0] + "."
_class_dict = type.__dict__["__dict__"].__get__
_module_dict = vars(ModuleType)["__dict__"].__get__
_class_mro = type.__dict__["__mro__"].__get__
class_name = type.__dict__["__name__"].__get__


class TypeInfo(NamedTuple):
    """What can safely be done with the instances of one class."""

    form: str  # "tensor", "array", "container", "function", "namespace", "object" or "opaque"
    base: Any = None  # the built-in class whose methods read it
    file: str = ""  # where the class is defined, if it is the user's
    getter: Any = None  # of `__dict__`
    slots: tuple[tuple[str, Any], ...] = ()


class TypeInfoCache:
    """It lives for one scan, so that it keeps no class alive."""

    def __init__(self) -> None:
        self._known: dict[int, TypeInfo] = {}  # by id: a metaclass may define `__hash__`

    def of(self, value: object) -> TypeInfo:
        kind = self._known.get(id(type(value)))
        if kind is None:
            kind = self._known[id(type(value))] = _type_info(type(value))
        return kind


def _type_info(cls: type) -> TypeInfo:
    if cls is FunctionType or cls is MethodType:
        return TypeInfo("function")
    if issubclass(cls, (type, ModuleType)):
        return TypeInfo("namespace")
    tables = [_class_dict(each) for each in _class_mro(cls)]
    module = tables[0].get("__module__")
    if type(module) is str and module.startswith(_PROBE):
        return TypeInfo("opaque")
    # A tensor class that does its own dispatch keeps its data in its attributes.
    if issubclass(cls, torch.Tensor):
        dispatch = next(t["__torch_dispatch__"] for t in tables if "__torch_dispatch__" in t)
        if dispatch is torch.Tensor.__torch_dispatch__:
            return TypeInfo("tensor")
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    if array and issubclass(cls, array):
        return TypeInfo("array", array)
    getter = next((table["__dict__"] for table in tables if "__dict__" in table), None)
    if not issubclass(type(getter), (types.GetSetDescriptorType, types.MemberDescriptorType)):
        getter = None
    slots = tuple(
        (name, slot)
        for table in tables
        if "__slots__" in table
        for name, slot in table.items()
        if type(slot) is types.MemberDescriptorType
    )
    base = next((each for each in _CONTAINERS if issubclass(cls, each)), None)
    form = "container" if base else "object" if getter or slots else "opaque"
    return TypeInfo(form, base, own_file(cls), getter, slots)


def namespace(value: Any) -> Any:
    """A class's or a module's names. A lazy module would import on any attribute."""
    return _class_dict(value) if issubclass(type(value), type) else _module_dict(value)


def own_file(value: Any) -> str:
    """The source of a class or a module, if it is the user's."""
    if issubclass(type(value), type):
        names = namespace(value)
        module = names.get("__module__")
        if type(module) is not str:
            return ""
        if module == "__main__":  # in a notebook only its functions know their cell
            methods = (each for each in list(names.values()) if type(each) is FunctionType)
            files = (method.__code__.co_filename for method in methods)
            if file := next((each for each in files if not each.startswith("<string")), ""):
                return file if is_own_file(file, module) else ""
        value = sys.modules.get(module)
    if not issubclass(type(value), ModuleType):
        return ""
    names = namespace(value)
    path = names.get("__file__")
    return path if type(path) is str and is_own_file(path, names.get("__name__")) else ""


def attributes(value: object, kind: TypeInfo) -> list[tuple[Any, Any]]:
    held = kind.getter.__get__(value) if kind.getter else None
    found = list(held.items()) if type(held) is dict else []
    for name, slot in kind.slots:
        with contextlib.suppress(AttributeError):
            found.append((name, slot.__get__(value)))
    return found


def enclosed(function: Any) -> list[tuple[str, Any]]:
    """What a function keeps between calls: its closure, and its defaults."""
    if type(function) is MethodType:
        return [("self", function.__self__)]
    code, defaults = function.__code__, function.__defaults__ or ()
    found = list(zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        with contextlib.suppress(ValueError):  # not yet assigned
            found.append((name, cell.cell_contents))
    return found


def length(container: Any, kind: TypeInfo) -> int:
    return int(kind.base.__len__(container))


def first(container: Any, kind: TypeInfo, count: int) -> list[Any]:
    values = dict.values(container) if kind.base is dict else kind.base.__iter__(container)
    return _take(values, count)


def last(container: Any, kind: TypeInfo, count: int) -> list[Any]:
    """The newest values, in the order in which they were added."""
    if kind.base is set:
        return first(container, kind, count)
    if kind.base is tuple:
        return list(tuple.__getitem__(container, slice(-count, None)))
    if kind.base is dict:
        return _take(reversed(dict.values(container)), count)[::-1]
    return _take(kind.base.__reversed__(container), count)[::-1]


def _take(values: Iterable[Any], count: int) -> list[Any]:
    try:
        return list(islice(values, count))
    except RuntimeError:  # another thread changed it
        return []


def variables(frame: FrameType) -> list[tuple[str, Any]]:
    """A function's own variables; none for a module's frame."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return []
    found = list(frame.f_locals.items())
    drop_snapshot(frame)
    return found
