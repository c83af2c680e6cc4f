"""Remembers where `eval()` was last called on each model."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.nn import Module

from ...core import events
from ...core.integration import Integrations
from ...core.own_code import Site, site_of
from ...core.probe_frames import calling_frame
from ...core.session import Event, SessionState
from ...core.side_table import SideTable
from ...core.watcher import Watcher
from ...introspect.module_tree import children, unwrapped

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
        names = Integrations.current().wrappers.values()
        inner = (child for name, child in children(module).items() if name in names)
        for model in {id(each): each for each in (module, *inner, unwrapped(module))}.values():
            latest.put(model, call)
            watcher.session.publish(model_set_to_eval, model)

    watcher.subscribe(events.eval_called, note)
