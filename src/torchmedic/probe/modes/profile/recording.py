"""The steps that run under torch's profiler and the tracer."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from ...core import optimizers
from ...core.recent_batches import RecentBatches
from ...core.session import current_session
from ...core.watcher import Watcher
from ...introspect.heap import instances
from .blocks import EARLIER, INPUTS, OTHER, Label, Ledgers
from .census import Census, allocated, storages, storages_in
from .clock import FORWARD, Clock
from .tracer import Tracer

# No further step is begun past these: the trace would be too large to open, or too slow to make.
ENOUGH_STRETCHES, ENOUGH_EVENTS = 300_000, 10_000_000
RAW_TRACE = "raw-trace"
BUCKETS = Label(OTHER, "DDP's gradient buckets")


class Sighting(NamedTuple):
    time: int
    device: str
    address: int
    label: Label


class Recording:
    """Its times are `perf_counter_ns`. Adding `offset` gives the profiler's."""

    def __init__(self, clock: Clock) -> None:
        self.watcher = Watcher("profile")  # should it fail, the steps can still be timed
        self.on = False
        self.results: Any = None
        self.bounds: list[int] = []  # the start, and the end of each step
        self.totals: dict[Any, list[int]] = {}  # the tracer's, at the last of these
        self.calls: dict[int, int] = {}
        self.changes: list[tuple[int, str]] = []
        self.models: set[type] = set()
        self.titles: set[str] = set()  # the classes of whole models, which have no path
        self.ledgers = Ledgers()
        self.sightings: list[Sighting] = []
        self.frees: list[tuple[int, str, int]] = []  # of older blocks, which leave no event
        self.offset = time.time_ns() - time.perf_counter_ns()
        self._clock = clock
        self._profiler: Any = None
        self._older: dict[int, tuple[weakref.ref[Any], str, int]] = {}

    def start(self, profiled: bool) -> None:
        _shed_batches()
        modules, tensors = instances(nn.Module, torch.Tensor)
        self._census = Census(modules, optimizers.living(), tensors)
        self.titles = {type(module).__name__ for module in modules}
        self.tracer = Tracer(self.watcher, self._clock, self._census.paths)
        self.tracer.on_model, self.tracer.on_overflow = self._model_called, self.stop
        if profiled:
            self._count_older(modules, tensors)
        del modules, tensors
        if profiled:
            self._profiler = _new_profiler()
            self._profiler.__enter__()
        self.on = True
        self.bounds.append(time.perf_counter_ns())
        self._clock.changes = self.changes = [(self.bounds[0], self._clock.phase)]
        self.tracer.start()

    def step_ended(self) -> None:
        self._see(self._census.state())
        _shed_batches()
        self.bounds.append(time.perf_counter_ns())
        self.totals = {where: total[:] for where, total in list(self.tracer.totals.items())}
        self.calls = dict(self.tracer.calls)
        if len(self.tracer.starts) > ENOUGH_STRETCHES or self.tracer.events > ENOUGH_EVENTS:
            self.stop()

    def gradients_made(self) -> None:
        self._see(self._census.gradients())

    def batch_loaded(self, batch: object) -> None:
        self._see((storage, Label(INPUTS)) for storage in storages_in(batch))

    def stop(self) -> None:
        self.on = False
        self.tracer.stop()
        self._clock.changes = None
        self._older.clear()
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.__exit__(None, None, None)
            self.results = profiler.kineto_results
            profiler.export_chrome_trace(current_session().writer.path(RAW_TRACE))

    def drop_profiler(self) -> None:
        """Only one can run, and the job wants its own. The tracer goes on."""
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.__exit__(None, None, None)

    def leave_in_child(self) -> None:
        """A forked loader worker would trace and record for nobody."""
        if self.on:
            self.on = False
            self.tracer.stop()
            torch._C._autograd._enable_record_function(False)

    def _model_called(self, module: object, inputs: object) -> None:
        if self._clock.phase == FORWARD:
            self.models.add(type(module))
            self.batch_loaded(inputs)

    def _see(self, found: Iterable[tuple[torch.UntypedStorage, Label]]) -> None:
        now = time.perf_counter_ns()
        self.sightings += [Sighting(now, str(s.device), s.data_ptr(), label) for s, label in found]

    def _count_older(self, modules: list[Any], tensors: list[Any]) -> None:
        """The profiler says nothing of blocks that are older than it, on the CPU not even frees."""
        sizes = _cuda_blocks()
        named = [*self._census.state(), *self._census.gradients()]
        random_state = torch.get_rng_state().numel()  # the probe keeps one for each pass
        rest = allocated([storage for tensor in tensors for storage in storages(tensor)])
        unnamed = [(storage, EARLIER) for storage in rest if storage.nbytes() != random_state]
        freed = self.watcher.guard(self._freed)
        for storage, label in (*named, *unnamed):
            device, address = str(storage.device), storage.data_ptr()
            if not self.ledgers[device].knows(address):
                size = sizes.get((device, address), storage.nbytes())
                self.ledgers[device].add_older(address, size, label)
                reference = weakref.ref(storage, freed)
                self._older[id(reference)] = reference, device, address
        for (device, address), size in sizes.items():
            self.ledgers[device].add_older(address, size, EARLIER)
        for number, module in enumerate(modules, 1):
            copies = getattr(module, "__dict__", {}).get("gradient_as_bucket_view") is False
            if copies and isinstance(module, nn.parallel.DistributedDataParallel):
                trained = [p for p in module.parameters() if p.requires_grad and p.is_cpu]
                size = sum(p.numel() * p.element_size() for p in trained)
                self.ledgers["cpu"].add_older(-number, size, BUCKETS)

    def _freed(self, reference: object) -> None:
        if older := self._older.pop(id(reference), None):
            self.frees.append((time.perf_counter_ns(), *older[1:]))


def _new_profiler() -> Any:
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")  # it would log each start and stop
    device = "cuda" if torch.cuda.is_initialized() else None
    profile: Any = torch.autograd.profiler.profile
    return profile(use_device=device, use_kineto=True, profile_memory=True)


def _cuda_blocks() -> dict[tuple[str, int], int]:
    """All that the caching allocator has handed out, to C++ as well, with its own rounding."""
    sizes = {}
    with contextlib.suppress(RuntimeError):  # cudaMallocAsync keeps no such list
        for segment in torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else ():
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    sizes[f"cuda:{segment['device']}", address] = block["size"]
                address += block["size"]
    return sizes


def _shed_batches() -> None:
    """The batches that the probe keeps in case of a failure are not the job's memory."""
    for delivery in RecentBatches.current().batches:
        if delivery._light is not None:
            delivery.take_apart(delivery._light)
        delivery.drop_data()
