"""The modules that were being called, and the models that they belong to."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..core.batch_fields import field_name, fields_of
from ..introspect import source
from ..introspect.module_tree import ModuleTree, named_modules, own_parameters
from ..introspect.tensors import is_tensor, values
from ..schema.base import Layer
from .stack import Stack, StackFrame

MAX_EMPTY = 8
MAX_GRAPH_NODES = 40  # the output layer is a few views and activations away from the loss


def _is_module(thing: object) -> bool:
    return issubclass(type(thing), nn.Module) and "_modules" in source.stored(thing)


class Models:
    def __init__(self, stack: Stack) -> None:
        calls = stack.within("torch.nn.modules.module", "_call_impl")
        self._calls = [frame for frame in calls if _is_module(frame.locals.get("self"))]
        self.called: list[nn.Module] = [frame.locals["self"] for frame in self._calls]
        roots = _in_reach(stack)
        self._tree = ModuleTree(roots)
        self.modules: list[nn.Module] = self._tree.modules()
        # Unlike the tree's, these paths include DDP's `module.`. The largest model's path wins.
        models = sorted((list(nn.Module.named_modules(root)) for root in roots[::-1]), key=len)
        self._paths: dict[int, str] = {id(m): path for model in models for path, m in model}

    def layer(self, module: nn.Module, call: StackFrame | None = None) -> Layer:
        return replace(
            self._tree.layer(module),
            path=self._paths.get(id(module), ""),
            parameters=values(own_parameters(module).items()),
            inputs=values(_inputs(module, call) if call else ()),
        )

    def name_of(self, module: nn.Module | None) -> str:
        """The last part of its path."""
        return self._paths.get(id(module), "").rpartition(".")[2]

    def layers(self) -> tuple[Layer, ...]:
        return tuple(self.layer(frame.locals["self"], frame) for frame in self._calls)

    def empty_layers(self) -> tuple[Layer, ...]:
        """Those of the models that were running: another model's do not explain this error."""
        running = (module for root in self.called[:1] for _, module in named_modules(root))
        return tuple(map(self.layer, filter(_has_empty_weight, running)))[:MAX_EMPTY]

    def parameters(self) -> list[torch.Tensor]:
        held = (p for module in self.modules for p in own_parameters(module).values())
        return list({id(p): p for p in held}.values())

    def owner(self, parameter: object) -> nn.Module | None:
        """Of tied weights' owners, the one that is being called."""
        candidates = (*reversed(self.called), *reversed(self.modules))
        return next((m for m in candidates if source.attribute(m, "weight") is parameter), None)

    def output_layer(self, logits: torch.Tensor, classes: int) -> nn.Module | None:
        """The nearest layer in the graph behind `logits` that has this many outputs."""
        for node in graph_nodes([logits], MAX_GRAPH_NODES):
            weight = getattr(node, "variable", None)
            if weight is not None and weight.dim() > 1:
                if weight.shape[0] == classes:
                    return self.owner(weight)
                break
        # Evaluation leaves no graph.
        fitting = [m for m in self.modules if classes in _output_sizes(m)]
        return fitting[0] if len(fitting) == 1 else None


def graph_nodes(tensors: Iterable[torch.Tensor], count: int) -> Iterator[Any]:
    """The first few autograd nodes behind these tensors, the nearest first."""
    queue = deque(tensor.grad_fn for tensor in tensors)
    while queue and (count := count - 1) >= 0:
        yield (node := queue.popleft())
        queue.extend(before for before, _ in getattr(node, "next_functions", ()) if before)


def _output_sizes(module: nn.Module) -> list[int]:
    sizes = (source.attribute(module, name) for name in ("out_features", "out_channels"))
    return [size for size in sizes if type(size) is int]


def _in_reach(stack: Stack) -> list[nn.Module]:
    found: dict[int, nn.Module] = {}
    for name, thing in stack.variables():
        held = source.stored(thing).values() if name == "self" else ()
        for candidate in [thing] if _is_module(thing) else held:
            if _is_module(candidate):
                found[id(candidate)] = candidate
    return list(found.values())


def _inputs(module: nn.Module, call: StackFrame) -> list[tuple[str, Any]]:
    code = getattr(type(module).forward, "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    given = call.locals.get("args") or call.locals.get("input") or ()
    named = {names[n] if n < len(names) else f"args[{n}]": thing for n, thing in enumerate(given)}
    named.update(call.locals.get("kwargs") or {})
    return [(field_name(path), thing) for path, thing in fields_of(named)]


def _has_empty_weight(module: nn.Module) -> bool:
    weight = source.attribute(module, "weight")
    if not is_tensor(weight) or nn.parameter.is_lazy(weight):
        return False
    # ZeRO and FSDP leave empty stand-ins for sharded weights; their layers' sizes are not 0.
    sizes = ("in_features", "out_features", "in_channels", "out_channels", "num_embeddings")
    declared = [source.attribute(module, size) for size in (*sizes, "embedding_dim")]
    return weight.numel() == 0 and any(type(size) is int and size == 0 for size in declared)
