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
from torchmedic.model.run_folder import POSITIONS_SUFFIX, PROBE_FOLDER
from torchmedic.probe.schema.base import Origin, with_origin
from torchmedic.probe.schema.positions import Position, by_rank, merge_alike
from torchmedic.sources.run_folder.positions import exit_positions
from torchmedic.supervisor import folder
from torchmedic.supervisor.stalls.exchange import Exchange
from torchmedic.supervisor.stalls.heartbeats import Heartbeats, WatchedProcess
from torchmedic.supervisor.stalls.snapshot_request import SnapshotRequest

MIN_PAUSE, MAX_PAUSE = 1.0, 30.0  # between two requests during the same stall
CLEAN_UP_SECONDS = 3.0  # a launcher ends all its ranks within this time
LINGER_SECONDS = 1.5  # for the other nodes to read the proof before the store goes down
NOT_SHARED_GAP = (
    "other nodes' ranks were not heard from ({}); give all nodes' standard error to `torchmedic "
    "explain`"
)


class StallMonitor:
    """A `Monitor`. `judge` is called when the positions change, and says why the job must end."""

    def __init__(
        self,
        record: Path,
        hang_after: float,
        own_packages: tuple[str, ...],
        judge: Callable[[], str],
    ) -> None:
        self._record, self._folder = record, record / PROBE_FOLDER
        self._file = self._folder / f"{os.urandom(4).hex()}{POSITIONS_SUFFIX}"
        self._own_packages = own_packages
        self._judge = judge
        self._heartbeats = Heartbeats(self._folder, hang_after)
        self._pause = min(max(hang_after / 2, MIN_PAUSE), MAX_PAUSE)
        self._request: SnapshotRequest | None = None
        self._answered_at = self._next = 0.0
        self._stalled: dict[WatchedProcess, tuple[int, int]] = {}  # with its moves and events then
        self._exchange: Exchange | None = None
        self._saved: list[Position] = []
        self._reason, self._stop_at = "", float("inf")
        self.is_unheard = False  # the nodes cannot tell each other
        self._own: list[Position] = []  # this node's

    @property
    def spans_nodes(self) -> bool:
        return self._heartbeats.spans_nodes

    @property
    def ranks(self) -> set[int]:
        ranks = (each.heartbeat.rank for each in self._heartbeats.ranks)
        return {rank for rank in ranks if rank is not None}

    def __call__(self, _pid: int) -> str:
        now = time.monotonic()
        if not self._reason and (self._request or now >= self._next):
            try:
                self._heartbeats.read()
                self._follow(now)
            except OSError:  # the disk is full, or the folder was removed
                self._heartbeats.reset_silence()
            interval = probe.HEARTBEAT_SECONDS if self._stalled else self._heartbeats.interval()
            self._next = now + interval
            if self._update() and (reason := self._judge()):
                self._reason = reason
                self._stop_at = time.monotonic() + LINGER_SECONDS * self.spans_nodes
        return self._reason if time.monotonic() >= self._stop_at else ""

    def finish(self) -> None:
        """Pass on the last exits, and remove the files that only a running job needs."""
        with contextlib.suppress(OSError):
            self._heartbeats.read()
            if not self._reason:
                self._update()
            of_processes = f"*.{probe.HEARTBEAT_FILE}", f"*.{probe.SNAPSHOT_FILE}"
            for kind in (*of_processes, probe.SNAPSHOT_REQUEST_FILE, probe.STACK_DUMPS_FILE):
                for path in self._folder.glob(kind):
                    path.unlink()
        if self._exchange:
            self._exchange.close()

    def _follow(self, now: float) -> None:
        overdue = self._heartbeats.overdue()
        if self._stalled and not overdue and self._has_recovered():
            self._stalled, self._request = {}, None
            self._own = [replace(position, recovered=True) for position in self._own]
        elif self._is_being_ended():
            self._request = None  # keep what was seen before the launcher cleaned up
        elif self._request:
            if self._request.is_complete():
                self._own = merge_alike(self._request.positions() if overdue else ()) or self._own
                self._request, self._answered_at = None, now
        elif overdue and (overdue - self._stalled.keys() or now > self._answered_at + self._pause):
            self._stalled = {p: (p.heartbeat.moves, p.heartbeat.events) for p in overdue}
            self._request = SnapshotRequest(self._folder, self._heartbeats, self._own_packages)

    def _has_recovered(self) -> bool:
        """A collective that times out ends too, so its end alone is no recovery."""
        stalled = self._stalled
        return all(
            each.heartbeat.moves > moves and each.heartbeat.left != "failed"
            for each, (moves, _) in stalled.items()
        ) or any(
            each.heartbeat.events > stalled.get(each, (0, 0))[1] and each.idle < MIN_PAUSE
            for each in self._heartbeats.living
            if not each.heartbeat.left
        )

    def _is_being_ended(self) -> bool:
        """Whether a rank that stood still has since timed out, or been killed."""
        seen = by_rank(self._own)
        for process in self._stalled:
            position = seen.get(-1 if process.heartbeat.rank is None else process.heartbeat.rank)
            was_killed = process.ended and not process.heartbeat.left
            if was_killed and process.silent_seconds < CLEAN_UP_SECONDS:
                return True
            stood_still = position and position.activity in ("still", "polling", "frozen")
            if stood_still and (was_killed or process.heartbeat.left == "failed"):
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
        ranks = self._heartbeats.ranks
        has_left = any(each.heartbeat.left or each.ended for each in ranks)
        if not (self.spans_nodes and (self._own or has_left or self._exchange)):
            return []
        address = ranks[0].heartbeat.store
        if address is None:
            self._note_gap("the job has no TCP store")
            return []
        if self._exchange is None or self._exchange.address != address:
            self._exchange = Exchange(address)
        return self._shared(self._exchange, ranks, has_left)

    def _shared(
        self, exchange: Exchange, ranks: list[WatchedProcess], has_left: bool
    ) -> list[Position]:
        here = self.ranks
        stalled = [position for position in self._own if not position.recovered]
        exits = exit_positions(self._record, self._own_packages) if has_left else []
        gone = {each.heartbeat.rank for each in ranks if each.heartbeat.left}
        # To the others a rank that goes on is one of which nothing is known.
        origin = Origin(ranks=tuple(sorted(here)))
        exits = [position for position in exits if position.origin.rank in gone]
        own = merge_alike([Position(recovered=True, origin=origin), *exits, *stalled])
        if not (stalled or has_left) and own == exchange.posted:
            return []
        received = by_rank(exchange.share(own))
        if exchange.error_text and stalled and received.keys() <= here:
            self._note_gap(f"the job's store: {exchange.error_text}")
        if not (stalled or any(each.heartbeat.left == "failed" for each in ranks)):
            return []
        return [
            with_origin(position, ranks=(rank,))
            for rank, position in received.items()
            if rank not in here and not position.recovered
        ]

    def _note_gap(self, why: str) -> None:
        file = self._folder / "supervisor.gaps"
        if self._own and not self.is_unheard:
            self.is_unheard = True
            folder.save(file, NOT_SHARED_GAP.format(why).encode() + b"\n")
