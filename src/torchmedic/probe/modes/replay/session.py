"""Steers the relaunched job to the failing step, and has that step traced.

Direct: the training loader's first batches are replaced with the capsule's.
Forward: the job trains as it did, up to the failing step.
"""

from __future__ import annotations

import atexit
import json
import os
import re
from collections import deque
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import dataloader

from ... import REPLAY
from ...core import events, optimizers, rng
from ...core.backward_passes import Epoch
from ...core.loaders import Loaders
from ...core.recent_batches import MAX_BATCHES, BatchRecord
from ...core.session import current_session
from ...core.watcher import Watcher
from ...core.wrapper_importlib_bootstrap import calling_after
from ...introspect import datasets
from ...introspect.tensors import on_host
from ...postmortem import Record
from ...postmortem.capsule import weights
from ...postmortem.capsule.crash import ABOUT_NUMBERS, IN_BACKWARD
from ...postmortem.stack import Stack
from ...watchers.numerics import sentry, wrap_scalers
from . import feeding, findings, repro, verdict
from .tape import Override, is_dense
from .tracer import Tracer, badness

MAX_TRACED_PASSES = 300

Args = tuple[Any, ...]


class Session:
    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan
        self.direct: bool = plan["direct"]
        self.step: verdict.Step | None = None
        self.notes: Record = {}
        self._capsule: dict[str, Any] | None = None
        self._batches: deque[tuple[BatchRecord, Any]] = deque(maxlen=MAX_BATCHES)
        self._initial: list[Override] = []
        self._passes = 0
        self._leaves: list[torch.Tensor] = []
        self._node = -1
        self._scaler: Any = None
        self._is_set = self._is_over = False

    def _load(self, name: str) -> Any:
        path = os.path.join(self.plan["capsule"], name)
        return torch.load(path, "cpu", weights_only=True) if os.path.isfile(path) else None

    @property
    def capsule(self) -> dict[str, Any]:
        """A rank that saved none goes along with its own first batch."""
        if self._capsule is None:
            own = self._load(f"rank-{current_session().progress.rank() or 0}.pt")
            self._capsule = own or {"start": {}, "rng": [{}] * self.plan["passes"], "batches": []}
        return self._capsule

    def restore_start(self) -> None:
        if current_session().progress.rank() is not None or not os.environ.get("MASTER_PORT"):
            rng.restore(self.capsule["start"])
            self._capsule = None  # a spawned rank learns its number later

    def _trace(self) -> verdict.Step:
        if self.step is None:
            self.step = verdict.Step(
                Tracer(not self.plan["bad_input"]), self._batches, self._initial
            )
            if self.plan["skipped"]:
                self.step.tracer.on_read = lambda loss: self._judge([loss], "loss")
            state = rng.portable(rng.snapshot())
            self.step.reseed = lambda: rng.restore(state)
            self.step.tracer.__enter__()  # type: ignore[no-untyped-call]
        return self.step

    def _set_weights(self) -> list[Any]:
        self._is_set = True
        names = (f"weights-rank-{current_session().progress.rank() or 0}.pt", "weights.pt")
        saved = next(filter(None, map(self._load, names)), None) if self.plan["weights"] else None
        if saved is None:
            return []
        initial, unplaced = weights.load(saved)
        self.notes.update(weights_loaded=len(initial), weights_unplaced=unplaced)
        return initial

    def _reseed(self) -> None:
        states = self.capsule["rng"]
        if self.direct and self._passes < len(states):
            rng.restore(states[self._passes])

    def deliver(self, iterator: Any, data: Any) -> Any:
        """Called with each batch that a loader made. Returns the one that the job gets."""
        lane = Loaders.current().epoch_of(iterator)
        if lane is None or self._is_over:
            return data
        with _disable_current_modes():
            fed = self._feed(lane, data) if self.direct else None
            starts = fed is not None or (
                self.direct and lane.ordinal >= self.plan["opening"] and not self.capsule["batches"]
            )
            initial = self._set_weights() if starts and not self._is_set else []
        if starts or self.step:
            self._reseed()
            self._initial += initial
            self._trace()
            data = data if fed is None else fed
        near = (
            not self.direct
            and current_session().progress.steps + 2 > self.plan["step"] - self.plan["steps_before"]
        )
        if lane.waiting and (fed is not None or near):
            self._batches.append((lane.waiting[-1], data))
        return data

    def _feed(self, lane: Epoch, usual: Any) -> Any:
        waiting = self.capsule["batches"]
        mine = (b for b in waiting if b["loader"] == lane.loader.signature and not b.get("fed"))
        saved = next(mine, None)
        # A pass before training, for validation or for statistics, may use a loader of this kind.
        if saved is None or (lane.ordinal != saved["opening"] and not self._is_set):
            return None
        if saved["length"] not in (None, datasets.length(lane.loader)):  # samples have moved
            self.finish({"result": "unfed"})
        saved["fed"] = True
        loadable = feeding.can_load(saved, lane.loader)
        loaded = self._load_as_the_loader(lane, saved["indices"]) if loadable else None
        fed = feeding.choose(saved, lane.loader, usual, loaded)
        if fed is None:
            self.finish({"result": "unfed"})
        self.notes["fed"] = (
            fed.how if self.notes.get("fed", "same") == "same" else self.notes["fed"]
        )
        lane.replace_latest(saved["indices"], fed.data, saved["keys"], *saved["place"])
        return fed.data

    def _load_as_the_loader(self, lane: Epoch, indices: Any) -> Any:
        """Through torch's own fetcher, so that an error is examined as a loader's."""
        dataset, collate = lane.loader.source() or (None, None)
        lane.loader.ordered[None] = indices
        fetcher = dataloader._DatasetKind.create_fetcher(
            dataloader._DatasetKind.Map, dataset, lane.loader.batched, collate, False
        )
        return fetcher.fetch(indices)

    def optimizer_made(self, args: Args, _: None) -> None:
        if not self.direct:
            with _disable_current_modes():
                held = filter(is_dense, optimizers.parameters(args[0]))
                self._initial += [(p, on_host(p)) for p in held]
            self.reached()

    def reached(self, *_: object) -> None:
        """Called after each step."""
        if self.direct or self._is_over:
            return
        last = self.plan["step"]
        if current_session().progress.steps >= last and not self._is_set and last:
            with _disable_current_modes():
                initial = self._set_weights()
            if initial:  # what came before is of no use with other weights
                self.stop_tracing()
                self.step = None
        if current_session().progress.steps >= last - self.plan["steps_before"]:
            self._trace()

    def backward_starts(self, args: Args, keywords: dict[str, Any]) -> None:
        if self.step is None or self._is_over or torch._C._current_graph_task_id() != -1:
            return
        if not keywords.get("accumulate_grad"):
            return
        if self._passes >= (len(self.capsule["rng"]) if self.direct else MAX_TRACED_PASSES):
            self.finish({"result": "passed"})
        self._leaves = []
        nodes, seen = [getattr(output, "grad_fn", None) for output in args[0]], set()
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [before for before, _ in node.next_functions]
                if hasattr(node, "variable"):
                    self._leaves.append(node.variable)
                else:
                    node.register_prehook(self._noting(self.step, node._sequence_nr()))

    def _noting(self, step: verdict.Step, number: int) -> Any:
        def note(gradients: Args) -> None:
            self._node = number
            step.upstream[number] = step.tracer.tape.slots(list(gradients))

        return note

    def backward_done(self, args: Args, gradients: object) -> None:
        if self.step is None or self._is_over or gradients:
            return
        if torch._C._current_graph_task_id() != -1:
            return
        self._passes += 1
        with _disable_current_modes():
            # A scaled gradient overflows now and then by design.
            scaled = self._scaler is not None and self._scaler.get_scale() > 1
            grads = [] if scaled else [leaf.grad for leaf in self._leaves]
            self._judge([*args[0]], "loss")
            self._judge(grads, "gradients")
        self._reseed()

    def _judge(self, tensors: list[Any], what: str) -> None:
        bad = [tensor for tensor in tensors if badness(tensor)]
        if bad and self.step and self.plan["numeric"]:
            self._is_over = True
            self.finish({"result": what, **verdict.trace_back(self.step, bad)})

    def scaling(self, args: Args, _: object) -> None:
        self._scaler = args[0] if args[0].is_enabled() else None
        if self.direct and self._scaler and self._scaler._scale is None:
            self._scaler._init_scale = 1.0

    def stepping(self, optimizer: Any, args: Args, keywords: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else keywords.get("closure")
        if not callable(closure):
            return self._about_to_step(optimizer, keywords.get("grad_scaler") is not None)
        return args[:1], {
            **keywords,
            "closure": calling_after(closure, lambda: self._about_to_step(optimizer)),
        }

    def _about_to_step(self, optimizer: Any, may_skip: bool = False) -> None:
        if self.step is None:
            if self.direct:
                self.finish({"result": "unfed"})
            return
        with _disable_current_modes():
            if not (may_skip or "found_inf" in optimizer.__dict__):
                self._judge(optimizers.gradients(optimizer), "gradients")
        self._passes = self._passes or int(self.direct)  # the job calls the autograd engine itself
        if (
            self._passes >= len(self.capsule["rng"])
            if self.direct
            else current_session().progress.steps >= self.plan["step"]
        ):
            self.finish({"result": "passed"})
        if self.direct:  # a GAN's other optimizer: without gradients its step does nothing
            for parameter in optimizers.parameters(optimizer):
                parameter.grad = None

    def failed(self, error: Exception) -> None:
        """The job is dying of this. The errors watcher records it as it would in any run."""
        if self._is_over:
            return
        self._is_over = True
        self.stop_tracing()
        trace: Record = {"result": "raised", "traced": self.step is not None}
        step, message = self.step, str(error)
        if step and re.search(IN_BACKWARD, message):
            if found := findings.rewrite(step.tracer, self._node, message):
                trace.update(rewrite=found[0], repro=verdict.offer(found[1]))
        elif step:
            things = (thing for _, thing in Stack(error).variables())
            bad = [t for t in things if badness(t)] if re.search(ABOUT_NUMBERS, message) else []
            trace.update(verdict.trace_back(step, bad))
            if "birth" not in trace and step.tracer.refused:
                case = repro.Case(*step.tracer.refused, "raises", message.partition("\n")[0][:30])
                trace["repro"] = verdict.offer(case)
        verdict.save({**self.notes, **trace})

    def exiting(self) -> None:
        """The failure may have been in evaluation, after the last step."""
        if not self._is_over and self.step:
            self.stop_tracing()
            done = (
                self._passes
                if self.direct
                else current_session().progress.steps >= self.plan["step"]
            )
            verdict.save({**self.notes, "result": "ended" if done else "unfed"})

    def stop_tracing(self) -> None:
        modes = torch.utils._python_dispatch
        if self.step and modes._get_current_dispatch_mode() is self.step.tracer:
            self.step.tracer.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def finish(self, trace: Record) -> NoReturn:
        verdict.leave({**self.notes, **trace})


def install(watcher: Watcher) -> None:
    with open(os.environ[REPLAY]) as file:
        session = Session(json.load(file))
    session.restore_start()
    # Before the traced step, a bad value shows that the failure began earlier than was known.
    sentry.stops = not session.direct and session.plan["numeric"]
    sentry.gives_grace = False
    # An earlier trial's NaN is no part of it, and neither is one that the job rolled back.
    since = session.plan["since"] if session.plan["numeric"] else float("inf")
    sentry.yields_to = lambda: session.step is not None or current_session().progress.steps < since

    def feed_through(kind: Any) -> None:
        kind._next_data = _delivering(kind._next_data, session)

    feed_through(dataloader._SingleProcessDataLoaderIter)
    feed_through(dataloader._MultiProcessingDataLoaderIter)
    watcher.subscribe(events.iterator_class_seen, feed_through)
    watcher.wrap(
        torch.autograd,
        "_engine_run_backward",
        before=session.backward_starts,
        after=session.backward_done,
    )
    watcher.wrap(torch.optim.Optimizer, "__init__", after=session.optimizer_made)
    wrap_scalers(watcher, "scale", before=session.scaling)
    register_optimizer_step_pre_hook(watcher.guard(session.stepping))
    register_optimizer_step_post_hook(watcher.guard(session.reached))
    watcher.subscribe(events.fatal_error, session.failed)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=watcher.guard(session.stop_tracing))
    atexit.register(watcher.guard(session.exiting))


def _delivering(original: Any, session: Session) -> Any:
    """Unguarded: an error of the dataset's, raised for the failing batch, belongs to the job."""

    def _next_data(self: Any) -> Any:
        with _disable_current_modes():
            data = original(self)
        return session.deliver(self, data)

    return _next_data
