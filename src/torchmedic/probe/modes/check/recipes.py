"""How the job computes a tensor from a batch's fields, in a form that any batch can be put through.

A recipe holds only operations that work on a batch of any shape, and constants.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...core.batch_fields import Path

Fields = Mapping[Path, Any]
MAX_PARTS = 48  # RoBERTa's positions take 14

# These are recorded as they are called.
REPEATABLE = frozenset(
    """add sub mul div true_divide floor_divide remainder neg abs pow sqrt log log1p log2 log10 exp
    sign round floor ceil sigmoid tanh relu clamp clip clamp_min clamp_max nan_to_num minimum
    maximum eq ne lt le gt ge isnan isinf isfinite logical_and logical_or logical_not where
    masked_fill masked_select cumsum sum mean std max min amax amin argmax any all transpose permute
    t squeeze unsqueeze flatten select narrow flip roll pad cat concat stack __getitem__ __eq__
    __ne__ __lt__ __le__ __gt__ __ge__ __and__ __or__ __invert__ __rsub__ __rdiv__ __floordiv__
    """.split()  # noqa: SIM905
)
CASTS = frozenset(
    """to type type_as long int short byte bool float double half bfloat16 cpu cuda contiguous clone
    detach data pin_memory requires_grad tensor as_tensor""".split()  # noqa: SIM905
)
RESHAPES = frozenset(("view", "reshape", "view_as", "reshape_as", "expand", "expand_as", "repeat"))
_PARTIAL_FUNCTIONS = tuple("log log1p log2 log10 sqrt div divide __rdiv__ pow exp".split())  # noqa: SIM905
_CONSTANTS = (int, float, bool, str, type(None), type(...), torch.dtype)


def _put(tensor: torch.Tensor, key: Any, value: Any) -> torch.Tensor:
    tensor = tensor.clone()
    tensor[key] = value
    return tensor


_EXTRA_OPERATIONS: dict[str, Callable[..., Any]] = {
    "put": _put,
    "rows": lambda tensor: tensor.reshape(-1, tensor.shape[-1]),
    "F.pad": torch.nn.functional.pad,
}


@dataclass(frozen=True)
class Recipe:
    operation: str  # "field", a method of Tensor, "torch.where", or one of `_EXTRA_OPERATIONS`
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()

    def make(self, fields: Fields) -> Any:
        name = self.operation
        if name == "field":
            return fields[self.args[0]]
        function = _EXTRA_OPERATIONS.get(name) or (
            getattr(torch, name[6:]) if name.startswith("torch.") else getattr(torch.Tensor, name)
        )
        keywords = {key: _filled(each, fields) for key, each in self.keywords}
        return function(*_filled(self.args, fields), **keywords)

    def parts(self) -> Iterator[Recipe]:
        yield self
        for inner in _recipes_in((self.args, self.keywords)):
            yield from inner.parts()

    @property
    def paths(self) -> list[Path]:
        """The fields that it reads."""
        leaves = (part.args[0] for part in self.parts() if part.operation == "field")
        return list(dict.fromkeys(leaves))

    @property
    def arithmetic(self) -> str:
        """What it does to the values, whichever of them it picks."""
        steps = (part for part in self.parts() if part.operation not in ("__getitem__", "select"))
        return repr([[a for a in step.args if isinstance(a, (int, float))] for step in steps])

    @property
    def may_make_non_finite(self) -> bool:
        """Whether it can turn finite values of the field into a NaN or an infinity."""
        return any(part.operation.endswith(_PARTIAL_FUNCTIONS) for part in self.parts())

    @property
    def shift(self) -> int:
        """The constant that it adds, if it does no other arithmetic."""
        total = 0
        for part in self.parts():
            name = part.operation.removeprefix("torch.")
            if name in ("add", "sub") and len(part.args) == 2 and type(part.args[1]) is int:
                total += part.args[1] if name == "add" else -part.args[1]
            elif name not in ("field", "to", "flatten", "rows", "squeeze", "__getitem__"):
                return 0
        return total


def _filled(thing: Any, fields: Fields) -> Any:
    if type(thing) is Recipe:
        return thing.make(fields)
    if type(thing) in (tuple, list):
        return type(thing)(_filled(each, fields) for each in thing)
    return thing


def _recipes_in(thing: Any) -> Iterator[Recipe]:
    if type(thing) is Recipe:
        yield thing
    elif type(thing) in (tuple, list):
        for each in thing:
            yield from _recipes_in(each)


class _UnknownArgument(Exception):
    """An argument is neither a constant nor made from the batch."""


def of_call(
    name: str,
    function: Any,
    args: tuple[Any, ...],
    keywords: Mapping[str, Any],
    recipe_of: Callable[[Any], Recipe | None],
) -> Recipe | None:
    """The recipe for what this call returns, if there is one."""

    def recorded(thing: Any) -> Any:
        if type(thing) in (tuple, list, torch.Size):
            return (list if type(thing) is list else tuple)(map(recorded, thing))
        if type(thing) is slice:
            return slice(*map(_constant, (thing.start, thing.stop, thing.step)))
        return recipe_of(thing) or _constant(thing)

    if name == "__setitem__":
        name = "put"
    elif name not in REPEATABLE:
        return None
    elif name == "pad":
        name = "F.pad"
    elif function is getattr(torch, name, None) or not hasattr(torch.Tensor, name):
        name = f"torch.{name}"
    try:
        named = tuple((key, recorded(each)) for key, each in keywords.items())
        recipe = Recipe(name, recorded(args), named)
    except _UnknownArgument:
        return None
    return recipe if sum(1 for _ in recipe.parts()) <= MAX_PARTS else None


def _constant(thing: Any) -> Any:
    if type(thing) not in _CONSTANTS:
        raise _UnknownArgument
    return thing


def of_cast(recipe: Recipe, before: torch.Tensor, after: torch.Tensor) -> Recipe:
    return recipe if before.dtype == after.dtype else Recipe("to", (recipe, after.dtype))


def of_reshape(recipe: Recipe, before: torch.Tensor, after: torch.Tensor) -> Recipe:
    """Its arguments hold this batch's sizes, so only the usual patterns keep their shape."""
    if before.shape == after.shape:
        return recipe
    if after.dim() == 2 and before.shape[-1:] == after.shape[-1:]:
        return Recipe("rows", (recipe,))
    flat = Recipe("flatten", (recipe,))
    return Recipe("unsqueeze", (flat, 1)) if after.shape[1:] == (1,) else flat
