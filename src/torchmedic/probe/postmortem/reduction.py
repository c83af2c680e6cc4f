"""Names the parameters that DDP's errors refer to by number."""

from __future__ import annotations

import re
from typing import Any

from ..core import integration
from ..core.modules import Modules
from ..core.own_code import frame_at
from ..core.session import current_session
from ..introspect.ddp_models import DdpModel, DdpModels
from ..schema.base import Layer
from ..schema.error_context import DdpReduction
from .stack import Stack

NO_GRADIENT = r"Parameter indices which did not receive grad for rank \d+:((?: \d+)+)"
READY_TWICE = r"Parameter at index (\d+) .*has been marked as ready twice"
MAX_NAMES = 200


def examine(message: str, stack: Stack) -> DdpReduction | None:
    model = _failed_model(stack)
    wrapper = model.wrapper() if model else None
    if model is None or wrapper is None:
        return None
    managed = [(name, parameter()) for name, parameter in model.managed]
    message = _original_message(wrapper, message)
    numbers = re.search(NO_GRADIENT, message) or re.search(READY_TWICE, message)
    named = [
        managed[n] for n in map(int, numbers[1].split() if numbers else ()) if n < len(managed)
    ]
    current = dict(wrapper.module.named_parameters(remove_duplicate=False))
    modules, built = dict(wrapper.module.named_modules()), Modules.current().built
    return DdpReduction(
        names=tuple(name for name, _ in named[:MAX_NAMES]),
        managed=len(managed),
        layers=tuple(
            Layer(path=path, kind=type(layer).__name__, built=frame_at(built.get(layer)))
            for path in _layers({name for name, _ in named}, [name for name, _ in managed])
            if (layer := modules.get(path)) is not None
        ),
        frozen=bool(named) and all(p is not None and not p.requires_grad for _, p in named),
        replaced=bool(named) and all(p is None or current.get(n) is not p for n, p in named),
        wrapped=frame_at(model.built),
        finds_unused=bool(wrapper.find_unused_parameters),
    )


def _original_message(wrapper: Any, message: str) -> str:
    """A library may replace DDP's message. This raises it again, and talks to no other rank."""
    if not integration.ask(lambda each: each.hides_ddp_error(message)):
        return message
    try:
        wrapper.reducer._check_reducer_finalized()
    except RuntimeError as error:
        return str(error)
    return ""


def _failed_model(stack: Stack) -> DdpModel | None:
    """The model being called or, in a backward pass, the only one that can be meant."""
    models, step = DdpModels.current().by_wrapper, current_session().progress.steps
    calls = stack.within("torch.nn.parallel.distributed", "forward", "_pre_forward")
    if calls and (called := models.get(calls[-1].locals.get("self"))):
        return called
    active = [each for each in models.notes() if each.last_synced_step == step] or models.notes()
    return active[0] if len(active) == 1 else None


def _layers(named: set[str], every: list[str]) -> list[str]:
    """The largest modules whose parameters are all among those named."""
    others = {name[:at] for name in every if name not in named for at in _dots(name)}
    found = {}
    for name in (name for name in every if name in named):
        whole = (name[:at] for at in _dots(name) if name[:at] not in others)
        found[next(whole, name.rpartition(".")[0])] = True
    return [path for path in found if path][:MAX_NAMES]


def _dots(name: str) -> list[int]:
    return [at for at, character in enumerate(name) if character == "."]
