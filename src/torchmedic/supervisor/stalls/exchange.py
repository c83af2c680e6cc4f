"""Shares positions with the other nodes' supervisors, through the job's own store.

Each node posts numbered messages. Whoever reads folds the new ones into one digest and puts that
back, so the traffic grows with the number of nodes and not with its square.
"""

from __future__ import annotations

import msgspec
from msgspec import Struct

from torchmedic.probe.schema.positions import Position, merge_alike
from torchmedic.supervisor.stalls.store import Store

_COUNT, _DIGEST, _MESSAGE = "torchmedic/count", "torchmedic/digest", "torchmedic/message/{}"
MAX_MESSAGES = 500  # at one reading; the next goes on from there
MAX_MISSES = 3  # a node may die between taking a number and posting under it
MAX_FAILURES = 3  # each can hold the supervisor up for the store's timeout


class _Digest(Struct, frozen=True):
    messages: int = 0
    positions: list[Position] = []


class Exchange:
    def __init__(self, address: tuple[str, int]) -> None:
        self.address = address
        self.error_text = ""
        self._store: Store | None = None
        self._digest = _Digest()
        self.posted: list[Position] = []
        self._misses = self._failures = 0

    def share(self, own: list[Position]) -> list[Position]:
        """Post this node's positions if they are new. Returns all nodes', as last heard."""
        if self._failures < MAX_FAILURES:
            try:
                self._store = self._store or Store(self.address)
                self._post(self._store, own)
                self._catch_up(self._store)
                self.error_text, self._failures = "", 0
            except (OSError, msgspec.MsgspecError) as error:
                self.error_text = getattr(error, "strerror", None) or str(error)
                self._failures += 1
                self.close()
        return self._digest.positions

    def close(self) -> None:
        if self._store:
            self._store.close()
        self._store = None

    def _post(self, store: Store, own: list[Position]) -> None:
        if own != self.posted:
            store.set(_MESSAGE.format(store.add(_COUNT, 1)), msgspec.json.encode(own))
            self.posted = own

    def _catch_up(self, store: Store) -> None:
        count = store.add(_COUNT, 0)
        if count == self._digest.messages:
            return
        stored = msgspec.json.decode(store.get(_DIGEST) or b"{}", type=_Digest)
        known = max(stored, self._digest, key=lambda digest: digest.messages)
        if known.messages > count:  # a restarted job has a new store at the same address
            known = stored
        read, positions = known.messages, list(known.positions)
        while read < min(count, known.messages + MAX_MESSAGES):
            message = store.get(_MESSAGE.format(read + 1))
            self._misses = 0 if message else self._misses + 1
            if 0 < self._misses <= MAX_MISSES:
                break
            positions += msgspec.json.decode(message or b"[]", type=list[Position])
            read += 1
        self._digest = _Digest(read, merge_alike(positions))
        if read > stored.messages:
            store.set(_DIGEST, msgspec.json.encode(self._digest))
