"""The most recent batches. Frameworks read ahead, so the failing one is seldom the last.

Nothing large is kept alive. Of the job's own memory, only what the default collate function has
just stacked is held. The rest is copied: it may be pinned, and freeing pinned memory after a GPU
has failed aborts the process.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .batch_fields import Path, fields_of, is_plain
from .loader_state import LoaderState
from .session import SessionState

MAX_BATCHES = 128  # Trainer reads as many ahead as it accumulates gradients over
MAX_BYTES = 16 << 20
# Labels and token ids are kept for long, up to so many bytes of one batch.
MAX_INTEGERS, MAX_FLOATS, MAX_BATCH_BYTES = 1 << 18, 1 << 13, 4 << 20
# Features are held briefly, up to so many bytes of one batch. A copy costs time, so less of those.
MAX_HELD_BYTES, MAX_COPIED_BYTES = 1 << 20, 256 << 10
LIGHT_BYTES = 64 << 10  # a flat batch of fresh tensors up to this size is kept as it is
# In batches. On an accelerator a bad batch is noticed a step or two late.
HELD_ON_CPU, HELD_ON_DEVICE = 1, 3
_NOT_KEPT = object()


class Field(NamedTuple):
    """One tensor of a batch."""

    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    kept: Any  # the tensor, or a weak reference to it
    copy: Callable[[], torch.Tensor | None] | None = None  # a weak reference to the probe's copy

    @property
    def tensor(self) -> torch.Tensor | None:
        kept: torch.Tensor | None = self.kept() if type(self.kept) is weakref.ref else self.kept
        return self.copy() if kept is None and self.copy else kept


class BatchRecord:
    """One batch, in ordinary host memory: that can still be read once a GPU has failed."""

    __slots__ = ("_fields", "_light", "_others", "indices", "keys", "loader", "number", "worker")

    def __init__(self, loader: LoaderState, indices: Any, number: int, light: Any = None) -> None:
        """`light` is a flat batch of small fresh tensors, which is taken apart only if needed."""
        self.loader = loader
        self.indices = indices
        self.number = number  # among the batches of its worker
        self.worker = loader.worker
        self.keys: list[str] | None = None
        self._light = light

    def take_apart(self, data: Any) -> tuple[int, list[torch.Tensor]]:
        """Return the bytes that were kept, and the tensors that are to be held briefly."""
        self._light = None
        self._fields: list[Field] = []
        self._others: list[tuple[Path, Any]] = []
        size, held, held_size = 0, [], 0
        for path, item in fields_of(data):
            if type(item) is not torch.Tensor or item.is_nested:
                fits = is_plain(item) and size + (nbytes := _plain_bytes(item)) <= MAX_BATCH_BYTES
                size += nbytes if fits else 0
                self._others.append((path, item if fits else _NOT_KEPT))
                if path == ("__key__",) and isinstance(item, list):
                    self.keys = list(item)
                continue
            kept: Any = weakref.ref(item)
            copy = None
            if item.is_cpu and item.layout == torch.strided and not item.requires_grad:
                nbytes = item.nbytes
                max_elements = MAX_FLOATS if item.is_floating_point() else MAX_INTEGERS
                copies = self.loader.copies or item._base is not None or was_changed(item)
                if item.numel() <= max_elements and size + nbytes <= MAX_BATCH_BYTES:
                    size += nbytes
                    kept = item.clone() if copies else item
                elif held_size + nbytes <= (MAX_COPIED_BYTES if copies else MAX_HELD_BYTES):
                    held_size += nbytes
                    held.append(item.clone() if copies else item)
                    copy = weakref.ref(held[-1])
            self._fields.append(Field(path, item.shape, item.dtype, kept, copy))
        return size, held

    def is_light(self, data: Any, size: int) -> bool:
        flat = type(data) in (list, dict) and all(len(field.path) == 1 for field in self._fields)
        whole = not self._others and all(type(f.kept) is torch.Tensor for f in self._fields)
        return flat and whole and size <= LIGHT_BYTES and not self.loader.copies

    @property
    def fields(self) -> list[Field]:
        if self._light is None:
            return self._fields
        parts = fields_of(self._light)
        return [Field(path, t.shape, t.dtype, t) for path, t in parts if type(t) is torch.Tensor]

    def leaves(self) -> list[tuple[Path, Any]] | None:
        """Return all of the batch as it was delivered, unless a part is gone or has changed."""
        tensors = [(field.path, field.tensor) for field in self.fields]
        rest = self._others if self._light is None else []
        if any(tensor is None or was_changed(tensor) for _, tensor in tensors):
            return None
        return None if any(item is _NOT_KEPT for _, item in rest) else [*tensors, *rest]

    def drop_data(self) -> None:
        if self._light is not None:
            self.take_apart(self._light)
        self._fields = [
            field._replace(kept=weakref.ref(field.kept))
            if type(field.kept) is torch.Tensor
            else field
            for field in self._fields
        ]
        self._others = [(path, _NOT_KEPT) for path, _ in self._others]


def flat_bytes(data: Any) -> int:
    """Count only the dense tensors at the top of a batch, which is quick enough for every step."""
    kind, size = type(data), 0
    for item in (
        data if kind is list or kind is tuple else data.values() if kind is dict else (data,)
    ):
        if type(item) is torch.Tensor and item.layout is torch.strided:
            size += item.nbytes
    return size


def _plain_bytes(item: Any) -> int:
    parts = item if type(item) in (list, tuple) else (item,)
    return sum(map(sys.getsizeof, parts))


def was_changed(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and tensor._version > 0


class RecentBatches(SessionState):
    def __init__(self) -> None:
        self.batches: deque[BatchRecord] = deque(maxlen=MAX_BATCHES)
        self._sizes: deque[tuple[BatchRecord, int]] = deque()
        self._bytes = 0
        self._held: deque[list[torch.Tensor]] = deque()

    def add(self, batch: BatchRecord, size: int, held: list[torch.Tensor]) -> None:
        self.batches.append(batch)
        self._sizes.append((batch, size))
        self._bytes += size
        while len(self._sizes) > (2 if self._bytes > MAX_BYTES else MAX_BATCHES):
            oldest, its_size = self._sizes.popleft()
            self._bytes -= its_size
            if len(self._sizes) < MAX_BATCHES:
                oldest.drop_data()
        self._held.append(held)
        while len(self._held) > (HELD_ON_DEVICE if torch.cuda.is_initialized() else HELD_ON_CPU):
            self._held.popleft()

    def release_held(self) -> None:
        """Let go of the tensors that were held briefly, since their loader has ended."""
        self._held.clear()

    def newest_first(self) -> list[BatchRecord]:
        return list(self.batches)[::-1]
