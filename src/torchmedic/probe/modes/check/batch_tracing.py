"""Follows a batch's tensors through the job's first steps, and shows each call to a listener."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import overrides
from torch.overrides import TorchFunctionMode

from ...core.batch_fields import Path, fields_of
from ...core.probe_frames import is_compiling
from ...core.session import SessionState
from ...core.side_table import SideTable
from ...core.watcher import DEVICE_FAILED, came_from_signal_handler, record_bug
from ...introspect.tensors import is_readable, is_tensor, on_host
from . import recipes
from .loaders import CheckedLoader
from .recipes import Recipe

MAX_COLUMNS = 64
# Whatever their other arguments, a NaN that goes into these comes out.
PROPAGATE_NAN = frozenset(
    """add sub mul div true_divide __rsub__ cat concat stack dropout interpolate normalize unflatten
    """.split()  # noqa: SIM905
)
_TRANSPOSES = {"T": "t", "mT": "t"}


class TracedBatch(NamedTuple):
    loader: CheckedLoader
    fields: dict[Path, torch.Tensor]  # copies, as they were delivered


class Tag(NamedTuple):
    """What is known of a tensor that descends from a batch."""

    batch: TracedBatch
    recipe: Recipe | None = None
    exact: bool = False  # else the recipe gives an ancestor, whose NaNs it would inherit
    version: int = 0


class TorchCall(NamedTuple):
    name: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def given(self, position: int, keyword: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return self.keywords.get(keyword, default)

    def tensors(self) -> Iterator[torch.Tensor]:
        for thing in (*self.args, *self.keywords.values()):
            yield from filter(is_tensor, thing if type(thing) in (list, tuple) else (thing,))


class _Tags(SessionState):
    def __init__(self) -> None:
        self.by_tensor: SideTable[Tag] = SideTable()


def tag_of(thing: Any) -> Tag | None:
    tag = _Tags.current().by_tensor.get(thing)
    changed = tag and tag.recipe and tag.version != _version(thing)
    return Tag(tag.batch) if tag and changed else tag


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _mark(tensor: torch.Tensor, tag: Tag) -> None:
    tag = tag._replace(version=_version(tensor)) if tag.recipe else tag
    _Tags.current().by_tensor.put(tensor, tag)


def tag_batch(loader: CheckedLoader, data: Any) -> None:
    tensors = {path: each for path, each in fields_of(data) if is_readable(each)}
    batch = TracedBatch(loader, {path: on_host(t) for path, t in tensors.items()})
    loader.layout = loader.layout or {p: (t.dtype, t.dim()) for p, t in tensors.items()}
    for path, tensor in tensors.items():
        _mark(tensor, Tag(batch, Recipe("field", (path,)), exact=True))


class BatchTracer(TorchFunctionMode):
    def __init__(self, listener: Callable[[TorchCall], None]) -> None:
        self._listener = listener
        self.paused = False  # while a loader is at work
        self._installed = self._stopped = self._failed = False

    def start(self) -> None:
        """It goes beneath any other mode, since those are taken off from the top."""
        if not (self._installed or self._stopped):
            self._installed = True
            others = _take_modes_off()
            devices = [mode for mode in others if type(mode).__name__ == "DeviceContext"]
            for mode in (*devices, self, *(each for each in others if each not in devices)):
                overrides._push_mode(mode)

    def stop(self) -> None:
        self._stopped = True
        for mode in _take_modes_off():
            if mode is not self:
                overrides._push_mode(mode)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or self.paused or self._stopped:
            return func(*args, **kwargs)
        call = TorchCall(_name_of(func), args, kwargs)
        self._attempt(self._listener, call)  # first, since the call may raise
        tags = self._attempt(_tags_in, call)
        result = func(*args, **kwargs)
        if tags:
            self._attempt(_tag_results, call, func, tags, result)
        return result

    def _attempt(self, step: Callable[..., Any], *args: Any) -> Any:
        """One call that cannot be followed costs one limit, not the whole check."""
        try:
            return step(*args)
        except Exception as error:
            if came_from_signal_handler(error):
                raise
            if not (self._failed or re.search(DEVICE_FAILED, str(error))):
                self._failed = True
                record_bug("an operation could not be followed", error)
            return None


def _take_modes_off() -> list[Any]:
    return [overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _tags_in(call: TorchCall) -> dict[int, Tag]:
    return {id(tensor): tag for tensor in call.tensors() if (tag := tag_of(tensor))}


def _tag_results(call: TorchCall, function: Any, tags: dict[int, Tag], result: Any) -> None:
    name, first = call.name, call.given(0, "input")
    descendant = Tag(next(iter(tags.values())).batch)
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if in_place or name == "numpy":  # what is done to the array cannot be seen
        name, result = name.removesuffix("_") if name[0] != "_" else name, first
        if is_tensor(first) and first.is_inference() and first._base is not None:
            _mark(first._base, descendant)
    if is_tensor(result):
        known = _tag_for(name, function, call, tags, result) if is_readable(result) else None
        _mark(result, known or descendant)
    elif type(result) is not torch.Size and isinstance(result, (tuple, list)):
        whole = tags.get(id(first)) if name == "unbind" and len(result) <= MAX_COLUMNS else None
        for number, each in enumerate(result):
            if whole and whole.exact:
                column = Recipe("select", (whole.recipe, call.given(1, "dim", 0), number))
                _mark(each, whole._replace(recipe=column))
            elif is_tensor(each):
                _mark(each, descendant)


def _tag_for(
    name: str, function: Any, call: TorchCall, tags: dict[int, Tag], result: torch.Tensor
) -> Tag | None:
    known = [tag for tag in tags.values() if tag.recipe]
    if not known or (result.requires_grad and name not in recipes.CASTS):
        return None
    lead, first = known[0], call.args[0] if call.args else None
    if name in recipes.CASTS or name in recipes.RESHAPES or name in _TRANSPOSES:
        return _tag_after_reshape(name, tags.get(id(first)), first, result)
    joins_batches = name == "cat" and any(tag.batch is not lead.batch for tag in known)
    if joins_batches and all(tag.recipe == lead.recipe for tag in known):
        return lead  # accelerate's dispatcher, which then takes them apart again

    def recipe_of(thing: Any) -> Recipe | None:
        tag = tags.get(id(thing)) or (tag_of(thing) if is_tensor(thing) else None)
        return tag.recipe if tag and tag.exact and tag.batch is lead.batch else None

    if recipe := recipes.of_call(name, function, call.args, call.keywords, recipe_of):
        return Tag(lead.batch, recipe, exact=True)
    keeps_all = name in PROPAGATE_NAN or name in ("permute", "transpose", "flatten", "unsqueeze")
    return lead._replace(exact=False) if keeps_all else None


def _tag_after_reshape(name: str, tag: Tag | None, before: Any, after: torch.Tensor) -> Tag | None:
    if tag is None or tag.recipe is None:
        return None
    if not tag.exact:
        return tag if after.is_floating_point() else None
    if name in _TRANSPOSES:
        return tag._replace(recipe=Recipe("t", (tag.recipe,))) if before.dim() == 2 else None
    remake = recipes.of_cast if name in recipes.CASTS else recipes.of_reshape
    return tag._replace(recipe=remake(tag.recipe, before, after))
