"""What a recording says about each block of memory, and about lines outside the timed phases."""

from __future__ import annotations

import heapq

from .blocks import ACTIVATIONS, INPUTS, Block, Label, Ledger
from .clock import BACKWARD, COMMUNICATION, DATA, FORWARD, OPTIMIZER, OTHER
from .recording import Recording
from .tracer import Where
from .tree import Tree


class Attribution:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._tracer = recording, recording.tracer
        self.tree = Tree(recording.results)
        self.moved: dict[int, str] = {}  # the phase that a line's "other" time belongs to
        self.backward: dict[int, int] = {}  # nanoseconds, by the chain of modules behind it
        self._phases: dict[int, set[str]] = {}
        for phase, line, _, ours in recording.totals:
            self._phases.setdefault(line, set()).update([] if ours else [phase])
        self.end = recording.offset + recording.bounds[-1] if recording.bounds[1:] else 1 << 63
        self._replay()
        self._follow_nodes()
        seen = [
            (block, sighting.label)
            for sighting in recording.sightings
            for ledger in [recording.ledgers[sighting.device]]
            if (block := ledger.at(sighting.time + recording.offset, sighting.address))
        ]
        self._find_loading([block for block, label in seen if label.category == INPUTS])
        for ledger in self.ledgers:
            for block in ledger.blocks:
                self._label(block)
        for block, label in seen:
            block.seen_as(label)
            block.hidden = False

    @property
    def ledgers(self) -> list[Ledger]:
        return self._recording.ledgers.in_use()

    def _at(self, time: int) -> Where:
        return self._tracer.at(time - self._recording.offset)

    def _replay(self) -> None:
        ledgers, offset = self._recording.ledgers, self._recording.offset
        frees = ((t + offset, device, at, 0, 0, None) for t, device, at in self._recording.frees)
        events = heapq.merge(self.tree.allocations, frees, key=lambda event: event[0])
        for time, device, address, size, total, within in events:
            ledger = ledgers[device]
            if size > 0:
                ledger.allocate(time, address, size, within)
            elif within or ((block := ledger.at(time, address)) and block.born is None):
                ledger.free(time, address)
            if device != "cpu" and time <= self.end:  # the CPU's count starts with the profiler
                ledger.allocator_peak = max(ledger.allocator_peak or 0, total)

    def _follow_nodes(self) -> None:
        """A line that computes the loss, or calls no module, is still part of the forward pass."""
        for node in self.tree.nodes:
            maker = self.tree.maker(node)
            if maker is None or node.end > self.end:
                continue
            where = self._at((maker.start + maker.end) // 2)
            self.backward[where.module] = self.backward.get(where.module, 0) + node.end - node.start
            trains = self._phases.get(where.line, set()) & {BACKWARD, OPTIMIZER, DATA}
            if where.phase == OTHER and where.line and not trains:
                self.moved[where.line] = FORWARD

    def _find_loading(self, inputs: list[Block]) -> None:
        """A line that makes the model's inputs, and does no training, loads data."""
        chains = self._tracer.lines.chains
        training = {FORWARD, BACKWARD, OPTIMIZER, COMMUNICATION}
        busy = [line for line, phases in self._phases.items() if phases & training]
        above_training = {
            chains[line][:depth]
            for line in (*busy, *self.moved)
            for depth in range(len(chains[line]) + 1)
        }
        made_at = {self._at(block.born) for block in inputs if block.born}
        loading = set()
        for chain in (chains[where.line] for where in made_at if where.phase == OTHER):
            callers = (chain[:depth] for depth in range(1, len(chain) + 1))
            loading.add(next((each for each in callers if each not in above_training), None))
        for line, chain in enumerate(chains):
            if any(each and chain[: len(each)] == each for each in loading):
                self.moved[line] = DATA

    def _label(self, block: Block) -> None:
        if block.born is None:
            return
        where, operator = self._at(block.born), block.maker.operator
        phase = self.moved.get(where.line, OTHER) if where.phase == OTHER else where.phase
        block.hidden = where.ours
        if maker := self.tree.maker(operator):
            where = self._at((maker.start + maker.end) // 2)
        is_scratch = operator and block.died is not None and block.died < operator.end
        category = {FORWARD: ACTIVATIONS, DATA: INPUTS}.get(phase) if not is_scratch else None
        block.label = Label(
            category or OTHER,
            operator.name if operator else "",
            self._tracer.module(where.module),
            self._tracer.site(where.line),
        )
