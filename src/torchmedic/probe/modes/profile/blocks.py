"""One device's blocks of memory: when each lived, and what it turned out to be for."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...core.own_code import Site, frame_at

PARAMETERS, GRADIENTS, OPTIMIZER = "parameters", "gradients", "optimizer"
ACTIVATIONS, INPUTS, OTHER = "activations", "inputs", "other"
# A block that was seen in two roles has the later one here.
_STRENGTH = {
    category: strength
    for strength, category in enumerate(
        (OTHER, INPUTS, ACTIVATIONS, GRADIENTS, OPTIMIZER, PARAMETERS)
    )
}


class Label(NamedTuple):
    category: str = OTHER
    name: str = ""
    module: str | None = None
    site: Site | None = None


EARLIER = Label(OTHER, "tensors made before these steps")


class Block:
    __slots__ = ("address", "born", "died", "hidden", "label", "maker", "size")

    def __init__(self, address: int, size: int, born: int | None, maker: Any = None) -> None:
        self.address, self.size = address, size
        self.born = born  # None if it is older than the recording
        self.died: int | None = None
        self.maker = maker
        self.label = Label()
        self.hidden = False  # it is torchmedic's own

    def seen_as(self, label: Label) -> None:
        mine = self.label
        if _STRENGTH[label.category] >= _STRENGTH[mine.category]:
            site = mine.site if label.category in (INPUTS, OTHER) else None
            self.label = Label(
                label.category, label.name or mine.name, label.module or mine.module, site
            )


class Ledger:
    """It is told of allocations and frees in their order, and can then be asked about any time."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.blocks: list[Block] = []
        self.allocator_peak: int | None = None
        self._changes: list[tuple[int, Block, bool]] = []  # True for an allocation
        self._live: dict[int, Block] = {}
        self._addresses: list[int] = []  # of the live blocks, sorted
        self._history: dict[int, list[Block]] = {}

    def add_older(self, address: int, size: int, label: Label) -> None:
        """One that was there from the start. A made-up address is negative."""
        if address not in self._history and size > 0:
            self._open(Block(address, size, None)).label = label

    def allocate(self, time: int, address: int, size: int, maker: Any) -> None:
        """The profiler misses a free on another thread. It shows when the space is used again."""
        addresses = self._addresses
        first, end = (bisect.bisect_left(addresses, at) for at in (address, address + size))
        if first and 0 < addresses[first - 1] > address - self._live[addresses[first - 1]].size:
            first -= 1
        for overlapped in addresses[first:end]:
            self.free(time, overlapped)
        self._changes.append((time, self._open(Block(address, size, time, maker)), True))

    def free(self, time: int, address: int) -> bool:
        block = self._live.pop(address, None)
        if block:
            block.died = time
            del self._addresses[bisect.bisect_left(self._addresses, address)]
            self._changes.append((time, block, False))
        return block is not None

    def knows(self, address: int) -> bool:
        return address in self._history

    def at(self, time: int, address: int) -> Block | None:
        blocks = self._history.get(address, [])
        number = bisect.bisect_right(blocks, time, key=lambda block: block.born or 0)
        block = blocks[number - 1] if number else None
        return block if block and (block.died is None or block.died >= time) else None

    def as_record(self, start: int, end: int, step_starts: Iterable[int]) -> dict[str, Any]:
        """`model.profiled.Allocations`."""
        labels: dict[Label, int] = {}

        def number(block: Block) -> int:
            return labels.setdefault(block.label, len(labels))

        older = (block for block in self.blocks if block.born is None and not block.hidden)
        return {
            "device": self.device,
            "before": [(block.address, block.size, number(block)) for block in older],
            "events": [
                (max(time - start, 0) / 1e9, block.address, block.size * opens, number(block))
                for time, block, opens in self._changes
                if time <= end and not block.hidden
            ],
            "labels": [{**label._asdict(), "site": frame_at(label.site)} for label in labels],
            "step_starts": [max(time - start, 0) / 1e9 for time in step_starts],
            "allocator_peak_bytes": self.allocator_peak,
        }

    def _open(self, block: Block) -> Block:
        self.blocks.append(block)
        self._live[block.address] = block
        self._history.setdefault(block.address, []).append(block)
        bisect.insort(self._addresses, block.address)
        return block


class Ledgers(dict[str, Ledger]):
    def __missing__(self, device: str) -> Ledger:
        self[device] = Ledger(device)
        return self[device]

    def in_use(self) -> list[Ledger]:
        """The accelerators if any holds memory: the host's tensors are then a side issue."""
        used = [ledger for ledger in self.values() if ledger.blocks]
        return [ledger for ledger in used if ledger.device != "cpu"] or used
