"""The job's models, and which layer owns each parameter. It keeps none of them alive.

Parameters go by `id`: a weak reference to one would make `torch.utils.swap_tensors` refuse it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn

from ...core.modules import Modules
from ...core.own_code import frame_at

Record = dict[str, Any]
MAX_NAMED = 8
# A wrapper's mode says nothing of its model's, and users leave its name out of a path.
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "OptimizedModule")
# Under these the parameters that compute are not those that the optimizer holds.
_SHARDERS = ("torch.distributed.fsdp", "torch.distributed._composable", "deepspeed", "fairscale")


def own_parameters(module: Any) -> list[tuple[str, Any]]:
    held = vars(module).get("_parameters")
    return [(name, p) for name, p in held.items() if p is not None] if held else []


def children(module: Any) -> list[tuple[str, Any]]:
    held = vars(module).get("_modules")
    return [(name, child) for name, child in held.items() if child is not None] if held else []


def definition_of(module: Any) -> tuple[object, ...]:
    return type(module).__name__, Modules.current().built.get(module)


class Layer:
    """A module, at its place in a model."""

    __slots__ = ("_module", "kind", "members", "parent", "path", "root")

    def __init__(self, module: nn.Module, path: str, parent: Layer | None) -> None:
        self._module = weakref.ref(module)
        self.kind = type(module).__name__
        self.path = path
        self.parent = parent
        self.root: Layer = parent.root if parent else self
        self.members: list[Layer] = []  # of a root: its layers, itself first

    @property
    def module(self) -> Any:
        return self._module()

    @property
    def training(self) -> bool:
        return bool(getattr(self.module, "training", False))

    @property
    def definition(self) -> tuple[object, ...]:
        """The same for the layers that one line of code builds."""
        return definition_of(self.module) if self.module is not None else ()

    def lineage(self) -> list[Layer]:
        """From the root down to this layer."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    def living(self) -> list[Layer]:
        return [layer for layer in self.members if layer.module is not None]

    def record(self) -> Record:
        module = self.module
        stock = type(module).__module__.startswith("torch.nn.")  # others' `extra_repr` is code
        return {
            "path": self.path,
            "kind": self.kind,
            "arguments": module.extra_repr() if stock else "",
            "built": frame_at(Modules.current().built.get(module)),
        }


class Census:
    def __init__(self, trained: Collection[int]) -> None:
        """A layer that is in several models counts to the one with most `trained` parameters."""
        self.layers: dict[int, Layer] = {}
        self.models: list[Layer] = []
        self._owners: dict[int, tuple[Layer, str]] = {}
        found = [*Modules.current().built.subjects(), *Modules.current().copies.subjects()]
        self.sharded = any(kind.__module__.startswith(_SHARDERS) for kind in set(map(type, found)))
        models = [module for module in found if type(module).__name__ not in _WRAPPERS]
        inner = {id(child) for module in models for _, child in children(module)}
        trees = [list(_walk(module, "", set())) for module in models if id(module) not in inner]

        def weight(tree: list[tuple[str, Any]]) -> tuple[int, int]:
            held = (id(p) in trained for _, module in tree for _, p in own_parameters(module))
            return sum(held), len(tree)

        for tree in sorted(trees, key=weight, reverse=True):
            self._enter(tree)

    def _enter(self, tree: list[tuple[str, Any]]) -> None:
        root = None
        by_path: dict[str, Layer] = {}
        for path, module in tree:
            if id(module) not in self.layers:
                parent = by_path.get(path.rpartition(".")[0], root)
                layer = by_path[path] = self.layers[id(module)] = Layer(module, path, parent)
                root = layer.root
                root.members.append(layer)
                for name, parameter in own_parameters(module):
                    self._owners.setdefault(id(parameter), (layer, name))
        if root:
            self.models.append(root)

    def owner(self, parameter: Any) -> Layer | None:
        layer, name = self._owners.get(id(parameter), (None, ""))
        module = layer and layer.module
        held = {} if module is None else vars(module).get("_parameters", {})
        # ZeRO-3's own look-up would gather the weight. A scripted module's is not a dict.
        found = dict.get(held if isinstance(held, dict) else dict(held.items()), name)
        return layer if found is parameter else None

    def models_of(self, parameters: Iterable[int]) -> set[Layer]:
        return {self._owners[each][0].root for each in parameters if each in self._owners}

    def name(self, parameter: Any) -> str:
        layer, name = self._owners.get(id(parameter), (None, ""))
        return f"{layer.path}.{name}".lstrip(".") if layer else ""

    def parts(self, parameters: Iterable[Any]) -> dict[Layer, list[Any]]:
        """These parameters, by the largest parts of their models that have no others."""
        given = list(parameters)
        is_whole = functools.cache(functools.partial(has_only, chosen=set(map(id, given))))
        found: dict[Layer, list[Any]] = {}
        for parameter in given:
            if owner := self.owner(parameter):
                part = next(filter(is_whole, owner.lineage()), owner)
                found.setdefault(part, []).append(parameter)
        return found

    def records(self, parameters: Iterable[Any]) -> list[Record]:
        return [layer.record() for layer in list(self.parts(parameters))[:MAX_NAMED]]


def modules_in(layer: Layer) -> Iterator[Any]:
    tree = () if layer.module is None else _walk(layer.module, "", set())
    return (module for _, module in tree)


def has_only(layer: Layer, chosen: set[int]) -> bool:
    return all(id(p) in chosen for module in modules_in(layer) for _, p in own_parameters(module))


def _walk(module: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(module) not in seen:
        seen.add(id(module))
        yield path, module
        for name, child in children(module):
            yield from _walk(child, f"{path}.{name}" if path else name, seen)
