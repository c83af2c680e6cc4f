"""Sees every operation of a step, and follows each non-finite value back to where it was made."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import torch
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ...core.own_code import is_own
from ...core.probe_frames import is_ours
from ...core.session import current_session
from ...introspect.tensors import on_host
from ...postmortem.stack import StackFrame
from ...schema.base import Frame
from . import bounds
from .tape import Tape, is_dense, storage_of

FINITE, INFINITE, NAN = range(3)
MAX_KEPT_OPERANDS = 200
_UNTRACED_NAMESPACES = ("c10d", "profiler", "prim")
# Their results hold whatever was in the memory before.
_UNINITIALISED = ("empty", "new_empty", "resize_", "record_stream")
# They overwrite their first operand without reading it.
_OVERWRITING = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_")
# An infinity that one of these writes is a mask.
_FILLS = ("masked_fill", "full", "fill", "new_full", "scalar_tensor", "index_fill", "constant_pad")


class OperationSite(NamedTuple):
    """Where an operation was called."""

    own: Frame | None
    library: Frame | None  # the innermost frame outside torch, if that is not the user's
    module: torch.nn.Module | None
    in_optimizer: bool
    step: int


@dataclass
class BadResult:
    """An operation whose result was not finite."""

    entry: int
    name: str
    has_nan: bool
    node: tuple[int, str] | None  # in backward: the autograd node's number and name
    causes: list[BadResult] = field(default_factory=list)  # what made its bad operands
    bad_inputs: list[torch.Tensor] = field(default_factory=list)  # operands older than the trace
    operands: Any = None  # (args, kwargs), kept where this may be the origin
    result: torch.Tensor | None = None
    is_mask: bool = False  # an infinity that the code asked for


def worst_value(tensor: Any) -> int:
    """Return FINITE, which is 0, or INFINITE or NAN."""
    if not (is_dense(tensor) and tensor.is_floating_point()) or tensor.element_size() == 1:
        return FINITE
    return FINITE if tensor.isfinite().all() else NAN if tensor.isnan().any() else INFINITE


def name_of(operation: Any) -> str:
    if isinstance(operation, HigherOrderOperator):
        return str(operation.name())
    return str(operation._schema.name.partition("::")[2])


class NanTracer(TorchDispatchMode):
    supports_higher_order_operators = True  # such as flex attention; each counts as one operation

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # a replay compiles nothing, and importing dynamo takes a second

    def __init__(self, inputs_may_be_masks: bool) -> None:
        """With `inputs_may_be_masks`, an infinity from before the trace may be no fault."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._inputs_may_be_masks = inputs_may_be_masks
        self.tape = Tape()
        self.sites: list[OperationSite] = []  # one for each entry of the tape
        self.entry_of_node: dict[int, int] = {}  # the tape's entry that made each autograd node
        self._bad_results: dict[int, BadResult] = {}  # by storage
        self.failed_call: tuple[Any, Any] | None = None  # the operation and its operands
        # Called with the last non-finite scalar when the job reads a number, as to skip the batch.
        self.on_read: Callable[[torch.Tensor], object] | None = None
        self._bad_scalar: torch.Tensor | None = None
        self._kept = 0
        self._frames: dict[tuple[Any, int], Frame] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        plain = not isinstance(func, HigherOrderOperator)
        if plain and (not hasattr(func, "_schema") or func.namespace in _UNTRACED_NAMESPACES):
            return func(*args, **kwargs)
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
            return func(*args, **kwargs)  # torch is only making a graph of a function
        name = name_of(func)
        if name == "_local_scalar_dense" and self.on_read and self._bad_scalar is not None:
            self.on_read(self._bad_scalar)
        if name == "set_":  # it only points a tensor at a storage, and the tape goes by storages
            return func(*args, **kwargs)
        written = _written(func, args, kwargs) if plain else []
        arguments = self.tape.slots((args, kwargs), written)
        before = {id(t): t.clone() for t in written if t.is_floating_point()}
        try:
            on_device = any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for leaf in args[:1])
            if on_device and func.namespace == "aten":  # torch_scatter's take other arguments
                bounds.check(name, args)
            result = func(*args, **kwargs)
        except Exception as error:
            self.failed_call = (func, (args, kwargs)) if plain else None
            raise error.with_traceback(None) from None
        node = torch._C._current_autograd_node()
        entry = self.tape.add(func, arguments, result, written)
        self.sites.append(self._site())
        if node is None:
            self.entry_of_node.setdefault(torch.autograd._get_sequence_nr() - 1, entry)
        if not ((plain and func.is_view) or name.startswith(_UNINITIALISED)):
            operands = tree_map(lambda x: before.get(id(x), x), (args, kwargs)) if before else None
            made = written or [leaf for leaf in tree_leaves(result) if is_dense(leaf)]
            self._follow(entry, name, node, (args, kwargs), operands or (args, kwargs), made)
        return result

    def _follow(
        self, entry: int, name: str, node: Any, live: Any, operands: Any, made: list[torch.Tensor]
    ) -> None:
        """If the result is not finite, link it to the earlier results that made it so."""
        bad = [(level, tensor) for tensor in made if (level := worst_value(tensor))]
        if not bad:
            return
        level, result = max(bad, key=lambda pair: pair[0])
        found = BadResult(entry, name, level == NAN, node and (node._sequence_nr(), node.name()))
        pairs = list(zip(tree_leaves(live), tree_leaves(operands), strict=True))
        inherited = False
        for tensor, value in pairs[name in _OVERWRITING :]:
            if its_level := worst_value(value):
                cause = self._bad_results.get(storage_of(tensor))
                from_mask = cause.is_mask if cause else self._may_be_mask(tensor)
                if its_level == NAN or level == INFINITE or not from_mask:
                    inherited = True
                    found.causes += [cause] if cause else []
                    found.bad_inputs += [] if cause else [tensor]
        literal = any(isinstance(value, float) and abs(value) == float("inf") for _, value in pairs)
        if level == INFINITE:
            masks = inherited and all(cause.is_mask for cause in found.causes)
            masks = masks and all(map(self._may_be_mask, found.bad_inputs))
            found.is_mask = literal or masks or (not inherited and name.startswith(_FILLS))
        if not (inherited or found.is_mask) and self._kept < MAX_KEPT_OPERANDS:
            self._kept += 1
            found.operands = tree_map(on_host, operands)
            found.result = on_host(result)
        if result.numel() == 1 and not found.is_mask:
            self._bad_scalar = result
        for _, tensor in bad:
            self._bad_results[storage_of(tensor)] = found

    def _may_be_mask(self, given: torch.Tensor) -> bool:
        return self._inputs_may_be_masks and not given.requires_grad

    def origin(self, tensor: torch.Tensor) -> BadResult | None:
        """Return the first bad result that led to this tensor. Its `bad_inputs` are older still."""
        found = self._bad_results.get(storage_of(tensor))
        while found and found.causes:
            # A NaN explains a NaN better than an infinity does, and a mask explains nothing.
            found = min(found.causes, key=lambda each: (not each.has_nan, each.is_mask, each.entry))
        return found

    def _site(self) -> OperationSite:
        own = library = module = None
        in_optimizer = False
        frame: FrameType | None = sys._getframe(1)  # on a device's autograd thread, the only one
        while frame and (own is None or module is None):
            package = str(frame.f_globals.get("__name__"))
            if package == "torch.nn.modules.module" and frame.f_code.co_name == "_call_impl":
                module = frame.f_locals.get("self") if module is None else module
            elif own is None and is_own(frame):
                own = self._describe(frame)
            elif not (own or library or package.startswith("torch.") or is_ours(frame.f_code)):
                library = self._describe(frame)
            in_optimizer = in_optimizer or (own is None and package.startswith("torch.optim."))
            frame = frame.f_back
        return OperationSite(own, library, module, in_optimizer, current_session().progress.steps)

    def _describe(self, frame: FrameType) -> Frame:
        key = frame.f_code, frame.f_lasti
        if key not in self._frames:
            entry = TracebackType(None, frame, frame.f_lasti, frame.f_lineno)
            self._frames[key] = StackFrame(entry).record(with_values=False)
        return self._frames[key]


def _written(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if not func._schema.is_mutable:
        return []
    parameters = func._schema.arguments
    given = {**{each.name: value for each, value in zip(parameters, args, strict=False)}, **kwargs}
    targets = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [leaf for leaf in tree_leaves(targets) if is_dense(leaf)]
