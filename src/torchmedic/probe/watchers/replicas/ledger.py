"""All of this rank's wrapped models, and the hooks that follow them."""

from __future__ import annotations

import itertools
from typing import Any

from torch.optim import optimizer as hooks
from torch.utils._python_dispatch import _disable_current_modes

from ...core.session import current_session
from ...core.sheet import Sheet
from ...core.side_table import SideTable
from ...core.watcher import Watcher
from .replica import Replica

MAX_RECORDS = 8  # a job may wrap a new model for each fold or trial
SPACING, LONGEST_SECONDS = 1.5, 2.0  # between two writes: a kill loses the readings since

Args = tuple[Any, ...]


class Ledger:
    def __init__(self) -> None:
        self.replicas: SideTable[Replica] = SideTable()
        self._stepped_by: SideTable[list[Replica]] = SideTable()
        self._ordinals = itertools.count()
        self._records: dict[int, dict[str, Any]] = {}
        self._step = self._written_in = 0
        self._written_at = 0.0
        self._hooked = self._unwritten = False

    def enter(self, wrapper: Any, watcher: Watcher) -> None:
        replica = Replica(wrapper, next(self._ordinals))
        self.replicas.put(wrapper, replica)
        self._stepped_by = SideTable()
        if len(replica.group) > 1 and not self._hooked:
            self._hooked, self._watcher, self._sheet = True, watcher, Sheet("replicas")
            # Lightning's manual optimisation calls this by itself, outside `forward`.
            watcher.wrap(type(wrapper.reducer), "prepare_for_backward", after=self._synced)
            watcher.keep(hooks.register_optimizer_step_pre_hook(watcher.guard(self._stepping)))
            watcher.keep(hooks.register_optimizer_step_post_hook(watcher.guard(self._stepped)))
            watcher.at_end(self._write)

    def _synced(self, args: Args, _: None) -> None:
        for replica in self.replicas.notes():
            if getattr(replica.wrapper(), "reducer", None) is args[0]:
                replica.synced += 1
                replica.synced_in = current_session().progress.steps

    def _of(self, optimizer: Any) -> list[Replica]:
        found = self._stepped_by.get(optimizer)
        if found is None:
            shared = (each for each in self.replicas.notes() if len(each.group) > 1)
            found = [each for each in shared if each.is_stepped_by(optimizer)]
            self._stepped_by.put(optimizer, found)
        return found

    def _stepping(self, optimizer: Any, *_: object) -> None:
        self._step = current_session().progress.steps
        for replica in self._of(optimizer):
            if replica.is_due():
                with _disable_current_modes():
                    replica.read(optimizer, self._step)
                self._records[replica.ordinal] = replica.record(optimizer)
                self._unwritten = True
                self._write_if_due()

    def _write_if_due(self) -> None:
        """Writing all readings takes longer than making one."""
        old = current_session().progress.seconds() > self._written_at + LONGEST_SECONDS
        if old or self._step >= self._written_in * SPACING:
            self._write()

    def _write(self) -> None:
        if self._unwritten:
            self._unwritten = False
            self._written_in, self._written_at = self._step, current_session().progress.seconds()
            self._sheet.write(list(self._records.values())[-MAX_RECORDS:])

    def _stepped(self, optimizer: Any, *_: object) -> None:
        if (
            current_session().progress.steps > self._step
        ):  # else this one is stepped by another optimizer
            for replica in self._of(optimizer):
                replica.stepped(optimizer, self._step, self._watcher)


ledger = Ledger()
