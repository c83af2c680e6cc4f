"""The job's modules and tensors, found among Python's objects. No device is waited for."""

from __future__ import annotations

import bisect
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...core.batch_fields import fields_of
from .blocks import GRADIENTS, OPTIMIZER, OTHER, PARAMETERS, Label

ALIGNMENT = 64  # of every block from torch's CPU allocator, and of no large NumPy array
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}


def storages(tensor: Any) -> list[torch.UntypedStorage]:
    """Those that hold memory: a meta tensor has none, a sparse one two."""
    if not issubclass(type(tensor), torch.Tensor):
        return []
    with contextlib.suppress(Exception), torch._C.DisableTorchFunction():
        if hasattr(type(tensor), "__tensor_flatten__"):  # a DTensor, or a quantised weight
            parts = tensor.__tensor_flatten__()[0]
            return [each for part in parts for each in storages(getattr(tensor, part))]
        if tensor.is_sparse:
            return [*storages(tensor._indices()), *storages(tensor._values())]
        storage = tensor.untyped_storage()
        if storage.device.type != "meta" and storage.nbytes() and storage.data_ptr():
            return [storage]
    return []


def storages_in(data: Any) -> list[torch.UntypedStorage]:
    return [storage for _, item in fields_of(data) for storage in storages(item)]


def allocated(found: list[torch.UntypedStorage]) -> list[torch.UntypedStorage]:
    """Without those that only borrow a NumPy array's memory or a mapped file's."""
    mapped: list[tuple[int, ...]] = []
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        files = (line for line in maps if b" /" in line and b" /dev/" not in line)
        mapped = [tuple(int(edge, 16) for edge in line.split()[0].split(b"-")) for line in files]

    def is_borrowed(address: int) -> bool:
        at = bisect.bisect(mapped, (address + 1,))
        return bool(address % ALIGNMENT or (at and address < mapped[at - 1][1]))

    return [each for each in found if each.resizable() or not is_borrowed(each.data_ptr())]


class Census:
    """Keeps none of them alive."""

    def __init__(self, modules: list[Any], optimizers: list[Any], tensors: list[Any]) -> None:
        modules = [module for module in modules if "_modules" in vars(module)]
        self.paths = _paths(modules)  # by `id`
        self._optimizers = [weakref.ref(each) for each in optimizers if "state" in vars(each)]
        self._weights: dict[int, tuple[weakref.ref[Any], Label]] = {}
        self._buffers: list[tuple[weakref.ref[Any], Label]] = []
        for module in modules:
            path = self.paths.get(id(module))
            for name, weight in module._parameters.items():
                self._add(weight, name, path)
            held = ((name, each) for name, each in module._buffers.items() if each is not None)
            self._buffers += [(weakref.ref(each), Label(OTHER, name, path)) for name, each in held]
        for optimizer in optimizers:
            for group in vars(optimizer).get("param_groups", ()):
                for weight in group["params"]:
                    self._add(weight)
        with torch._C.DisableTorchFunction():
            for tensor in () if optimizers else tensors:  # the loop updates its weights by hand
                if tensor.requires_grad and tensor.is_leaf:
                    self._add(tensor)

    def gradients(self) -> Iterator[tuple[torch.UntypedStorage, Label]]:
        for reference, label in self._weights.values():
            weight = reference()
            for storage in storages(weight.grad) if weight is not None and weight.is_leaf else ():
                yield storage, label._replace(category=GRADIENTS)

    def state(self) -> Iterator[tuple[torch.UntypedStorage, Label]]:
        """Buffers, weights and what the optimizers keep."""
        for reference, label in (*self._buffers, *self._weights.values()):
            yield from ((storage, label) for storage in storages(reference()))
        for optimizer in filter(None, (reference() for reference in self._optimizers)):
            for weight, state in list(optimizer.state.items()):
                module = (
                    self._weights[id(weight)][1].module if id(weight) in self._weights else None
                )
                for path, item in fields_of(state):
                    label = Label(OPTIMIZER, str(path[0]) if path else "", module)
                    yield from ((storage, label) for storage in storages(item))

    def _add(self, weight: Any, name: str = "", module: str | None = None) -> None:
        if isinstance(weight, torch.Tensor) and id(weight) not in self._weights:
            self._weights[id(weight)] = weakref.ref(weight), Label(PARAMETERS, name, module)


def _paths(modules: list[nn.Module]) -> dict[int, str]:
    """As in the largest model's `named_modules()`, but without the names that wrappers add.

    A model itself goes by its class. So do the parts of one whose paths another has taken.
    """
    inner = {id(child) for module in modules for child in module._modules.values()}
    models = [_named(module, "", {}) for module in modules if id(module) not in inner]
    paths: dict[int, str] = {}
    taken: set[str] = set()
    for model in sorted(models, key=len, reverse=True):
        title = [type(module).__name__ for path, module in model.values() if not path][-1]
        new = {key: path for key, (path, _) in model.items() if key not in paths}
        prefix = f"{title}." if taken & set(new.values()) else ""
        paths.update({key: prefix + path if path else title for key, path in new.items()})
        taken.update(filter(None, new.values()))
    return paths


def _named(
    module: nn.Module, path: str, found: dict[int, tuple[str, nn.Module]]
) -> dict[int, tuple[str, nn.Module]]:
    found[id(module)] = path, module
    for name, child in module._modules.items():
        if child is not None and id(child) not in found:
            wrapped = _WRAPPERS.get(type(module).__name__) == name
            _named(child, path if wrapped else f"{path}.{name}".lstrip("."), found)
    return found
