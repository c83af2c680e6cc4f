"""Keeps the run folder's positions up to date for as long as the job stands still."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from torchmedic import probe
from torchmedic.model.record import POSITIONS_SUFFIX, PROBE_FOLDER
from torchmedic.probe.schema.base import Origin
from torchmedic.probe.schema.positions import Position, by_rank, merge_alike
from torchmedic.sources.run_folder.positions import farewells
from torchmedic.supervisor import folder
from torchmedic.supervisor.stalls.exchange import Exchange
from torchmedic.supervisor.stalls.look import Look
from torchmedic.supervisor.stalls.pulses import Process, Pulses

SHORTEST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # between two looks at the same stall
CLEAN_UP_SECONDS = 3.0  # a launcher ends all its ranks within this time
LINGER_SECONDS = 1.5  # for the other nodes to read the proof before the store goes down
UNSHARED = (
    "other nodes' ranks were not heard from ({}); give all nodes' standard error to `torchmedic "
    "explain`"
)


class Stalls:
    """A `Monitor`. `judge` is called when the positions change, and says why the job must end."""

    def __init__(
        self,
        record: Path,
        hang_after: float,
        own_packages: tuple[str, ...],
        judge: Callable[[], str],
    ) -> None:
        self._record = record
        self._file = record / PROBE_FOLDER / f"{os.urandom(4).hex()}{POSITIONS_SUFFIX}"
        self._own_packages = own_packages
        self._judge = judge
        self._pulses = Pulses(record / PROBE_FOLDER, hang_after)
        self._pause = min(max(hang_after / 2, SHORTEST_PAUSE), LONGEST_PAUSE)
        self._look: Look | None = None
        self._looked_at = self._next = 0.0
        self._stalled: dict[Process, tuple[int, int]] = {}  # with its moves and events then
        self._exchange: Exchange | None = None
        self._saved: list[Position] = []
        self._reason, self._stop_at = "", float("inf")
        self.is_unheard = False  # the nodes cannot tell each other
        self._own: list[Position] = []  # this node's

    @property
    def spans_nodes(self) -> bool:
        return self._pulses.spans_nodes

    @property
    def ranks(self) -> set[int]:
        return {each.pulse.rank for each in self._pulses.ranks if each.pulse.rank is not None}

    def __call__(self, _pid: int) -> str:
        now = time.monotonic()
        if not self._reason and (self._look or now >= self._next):
            try:
                self._pulses.read()
                self._follow(now)
            except OSError:  # the disk is full, or the folder was removed
                self._pulses.excuse_silence()
            self._next = now + (probe.TICK_SECONDS if self._stalled else self._pulses.interval())
            if self._update() and (reason := self._judge()):
                self._reason = reason
                self._stop_at = time.monotonic() + LINGER_SECONDS * self.spans_nodes
        return self._reason if time.monotonic() >= self._stop_at else ""

    def finish(self) -> None:
        """Pass on the last farewells, and remove the files that only a running job needs."""
        with contextlib.suppress(OSError):
            self._pulses.read()
            if not self._reason:
                self._update()
            for kind in (f"*.{probe.PULSE}", f"*.{probe.ANSWER}", probe.QUESTION, probe.STACKS):
                for path in (self._record / PROBE_FOLDER).glob(kind):
                    path.unlink()
        if self._exchange:
            self._exchange.close()

    def _follow(self, now: float) -> None:
        overdue = self._pulses.overdue()
        if self._stalled and not overdue and self._has_recovered():
            self._stalled, self._look = {}, None
            self._own = [replace(position, recovered=True) for position in self._own]
        elif self._is_being_ended():
            self._look = None  # keep what was seen before the launcher cleaned up
        elif self._look:
            if self._look.is_complete():
                self._own = merge_alike(self._look.positions() if overdue else ()) or self._own
                self._look, self._looked_at = None, now
        elif overdue and (overdue - self._stalled.keys() or now > self._looked_at + self._pause):
            self._stalled = {each: (each.pulse.moves, each.pulse.events) for each in overdue}
            self._look = Look(self._record / PROBE_FOLDER, self._pulses, self._own_packages)

    def _has_recovered(self) -> bool:
        """A collective that times out ends too, so its end alone is no recovery."""
        stalled = self._stalled
        return all(
            each.pulse.moves > moves and each.pulse.left != "failed"
            for each, (moves, _) in stalled.items()
        ) or any(
            each.pulse.events > stalled.get(each, (0, 0))[1] and each.idle < SHORTEST_PAUSE
            for each in self._pulses.living
            if not each.pulse.left
        )

    def _is_being_ended(self) -> bool:
        """Whether a rank that stood still has since timed out, or been killed."""
        seen = by_rank(self._own)
        for process in self._stalled:
            position = seen.get(-1 if process.pulse.rank is None else process.pulse.rank)
            was_killed = process.ended and not process.pulse.left
            if was_killed and process.silent < CLEAN_UP_SECONDS:
                return True
            stood_still = position and position.activity in ("still", "polling", "frozen")
            if stood_still and (was_killed or process.pulse.left == "failed"):
                return True
        return False

    def _update(self) -> bool:
        """Returns whether there is news."""
        positions = merge_alike([*self._from_other_nodes(), *self._own])
        if positions == self._saved:
            return False
        self._saved = positions
        return folder.save(self._file, msgspec.json.encode(positions))

    def _from_other_nodes(self) -> list[Position]:
        ranks = self._pulses.ranks
        has_left = any(each.pulse.left or each.ended for each in ranks)
        if not (self.spans_nodes and (self._own or has_left or self._exchange)):
            return []
        address = ranks[0].pulse.store
        if address is None:
            self._note_gap("the job has no TCP store")
            return []
        if self._exchange is None or self._exchange.address != address:
            self._exchange = Exchange(address)
        return self._shared(self._exchange, ranks, has_left)

    def _shared(self, exchange: Exchange, ranks: list[Process], has_left: bool) -> list[Position]:
        here = self.ranks
        stalled = [position for position in self._own if not position.recovered]
        said = farewells(self._record, self._own_packages) if has_left else []
        gone = {each.pulse.rank for each in ranks if each.pulse.left}
        # To the others a rank that goes on is one of which nothing is known.
        origin = Origin(ranks=tuple(sorted(here)))
        own = merge_alike(
            [
                Position(recovered=True, origin=origin),
                *(position for position in said if position.origin.rank in gone),
                *stalled,
            ]
        )
        if not (stalled or has_left) and own == exchange.posted:
            return []
        heard = by_rank(exchange.share(own))
        if exchange.trouble and stalled and heard.keys() <= here:
            self._note_gap(f"the job's store: {exchange.trouble}")
        if not (stalled or any(each.pulse.left == "failed" for each in ranks)):
            return []
        return [
            replace(position, origin=replace(position.origin, ranks=(rank,)))
            for rank, position in heard.items()
            if rank not in here and not position.recovered
        ]

    def _note_gap(self, why: str) -> None:
        file = self._record / PROBE_FOLDER / "supervisor.gaps"
        if self._own and not self.is_unheard:
            self.is_unheard = True
            folder.save(file, UNSHARED.format(why).encode() + b"\n")
