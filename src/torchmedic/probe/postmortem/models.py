"""The modules that were being called, and the models that they belong to."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import nn

from ..core.batch_fields import field_name, fields_of
from ..core.modules import Modules
from ..core.own_code import frame_at
from ..introspect import source
from ..introspect.tensors import is_tensor, values
from . import Record
from .stack import Level, Stack

MAX_EMPTY = 8
MAX_GRAPH_NODES = 40  # the output layer is a few views and activations away from the loss


def _is_module(thing: object) -> bool:
    return issubclass(type(thing), nn.Module) and "_modules" in source.stored(thing)


class Models:
    def __init__(self, stack: Stack) -> None:
        calls = stack.within("torch.nn.modules.module", "_call_impl")
        self._calls = [level for level in calls if _is_module(level.locals.get("self"))]
        self.called: list[nn.Module] = [level.locals["self"] for level in self._calls]
        self.paths: dict[int, str] = {}
        self.modules: list[nn.Module] = []
        # A module in several models gets its path in the largest.
        for named in sorted(map(_named_modules, _in_reach(stack)), key=len, reverse=True):
            for path, module in named:
                if id(module) not in self.paths:
                    self.paths[id(module)] = path
                    self.modules.append(module)

    def layer(self, module: nn.Module, call: Level | None = None) -> Record:
        return {
            "path": self.paths.get(id(module), ""),
            "kind": type(module).__name__,
            "arguments": _arguments(module),
            "built": frame_at(Modules.current().built.get(module)),
            "parameters": values(own_parameters(module).items()),
            "inputs": values(_inputs(module, call)) if call else [],
        }

    def layers(self) -> list[Record]:
        return [self.layer(level.locals["self"], level) for level in self._calls]

    def empty_layers(self) -> list[Record]:
        """Those of the models that were running: another model's do not explain this error."""
        running = {id(m): m for root in self.called[:1] for _, m in _named_modules(root)}
        empty = (m for m in running.values() if _has_empty_weight(m))
        return [self.layer(module) for module in empty][:MAX_EMPTY]

    def parameters(self) -> list[torch.Tensor]:
        held = (p for module in self.modules for p in own_parameters(module).values())
        return list({id(p): p for p in held if p is not None}.values())

    def owner(self, parameter: object) -> nn.Module | None:
        """Of tied weights' owners, the one that is being called."""
        candidates = (*reversed(self.called), *reversed(self.modules))
        return next((m for m in candidates if source.attribute(m, "weight") is parameter), None)

    def output_layer(self, logits: torch.Tensor, classes: int) -> nn.Module | None:
        """The nearest layer in the graph behind `logits` that has this many outputs."""
        queue: deque[Any] = deque([logits.grad_fn])
        for _ in range(MAX_GRAPH_NODES):
            if not queue:
                break
            node = queue.popleft()
            weight = getattr(node, "variable", None)
            if weight is not None and weight.dim() > 1:
                if weight.shape[0] == classes:
                    return self.owner(weight)
                break
            queue.extend(before for before, _ in getattr(node, "next_functions", ()) if before)
        # Evaluation leaves no graph.
        fitting = [m for m in self.modules if classes in _output_sizes(m)]
        return fitting[0] if len(fitting) == 1 else None


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """As a plain dict: under ZeRO-3, a look-up in the module's own is a collective."""
    return dict(dict.items(module._parameters))


def _arguments(module: nn.Module) -> str:
    if not type(module).__module__.startswith("torch.nn.modules."):  # another's may do anything
        return ""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _parameters=own_parameters(module))
    return copy.extra_repr()


def _output_sizes(module: nn.Module) -> list[int]:
    sizes = (source.attribute(module, name) for name in ("out_features", "out_channels"))
    return [size for size in sizes if type(size) is int]


def _named_modules(root: nn.Module) -> list[tuple[str, nn.Module]]:
    return list(nn.Module.named_modules(root))


def _in_reach(stack: Stack) -> list[nn.Module]:
    found: dict[int, nn.Module] = {}
    for name, thing in stack.variables():
        held = source.stored(thing).values() if name == "self" else ()
        for candidate in [thing] if _is_module(thing) else held:
            if _is_module(candidate):
                found[id(candidate)] = candidate
    return list(found.values())


def _inputs(module: nn.Module, call: Level) -> list[tuple[str, Any]]:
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
