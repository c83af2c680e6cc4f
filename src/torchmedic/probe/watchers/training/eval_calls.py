"""Remembers where `eval()` was last called on each model."""

from __future__ import annotations

import sys
from typing import NamedTuple

import torch
from torch.nn import Module

from ...core import events
from ...core.own_code import Site, site_of
from ...core.probe_frames import calling_frame
from ...core.session import Event, SessionState
from ...core.side_table import SideTable
from ...core.watcher import Watcher
from ...introspect.module_tree import WRAPPERS, children, unwrapped

model_set_to_eval: Event[[Module]] = Event()  # for a wrapper, and again for the model inside it


class EvalCall(NamedTuple):
    site: Site | None
    with_gradients: bool
    from_pretrained: bool


class EvalCalls(SessionState):
    carried_over = True  # one cell evaluates, and the next trains on without `model.train()`

    def __init__(self) -> None:
        self.latest: SideTable[EvalCall] = SideTable()


def install(watcher: Watcher) -> None:
    latest = EvalCalls.current().latest

    def note(module: Module) -> None:
        caller = calling_frame()
        assert caller
        from_pretrained = "pretrained" in caller.f_code.co_name
        call = EvalCall(site_of(caller), torch.is_grad_enabled(), from_pretrained)
        # By the child's name, so that subclasses and other libraries' wrappers count too.
        inner = (child for name, child in children(module).items() if name in WRAPPERS.values())
        for model in {id(each): each for each in (module, *inner, unwrapped(module))}.values():
            latest.put(model, call)
            watcher.session.publish(model_set_to_eval, model)

    watcher.subscribe(events.eval_called, note)
    found_transformers = False

    def follow_transformers(_: Module) -> None:
        """The `eval` of transformers' models does not call torch's."""
        nonlocal found_transformers
        if not found_transformers and (loaded := sys.modules.get("transformers.modeling_utils")):
            base = vars(loaded).get("PreTrainedModel")
            found_transformers = base is not None
            if base is not None and "eval" in vars(base):
                watcher.wrap(base, "eval", after=lambda args, _: note(args[0]))

    watcher.subscribe(events.module_built, follow_transformers)
