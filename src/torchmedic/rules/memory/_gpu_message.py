"""Reads the figures of a GPU out-of-memory error, and decides from them why memory ran out."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from torchmedic.analysis.cuda.error_names import OUT_OF_MEMORY
from torchmedic.analysis.error_matches import anchored
from torchmedic.analysis.memory.sizes import GIB, SIZE, Size, read_size, size_in, size_of
from torchmedic.analysis.message_text import first_group
from torchmedic.analysis.ranks import ranks_of
from torchmedic.model.findings import Confidence
from torchmedic.rules import Claim, ErrorMatch, Evidence, claim, error_matches

CONTEXT_BYTES = GIB  # what a process holds beside PyTorch's pool: the context, cuDNN, NCCL
NAMED_SHARE = 0.15  # of the card; other processes that hold less are rarely the reason
UNNAMED_SHARE = 0.25  # higher where the share is only inferred by subtraction
FRAGMENTED_SHARE = 0.10  # every healthy pool has a few percent of gaps

GPU_NUMBER = r"GPU (\d{1,3})\b"
NCCL_TIMEOUT = "Watchdog caught collective operation timeout"
FIRST_CALLS = ("set_device", "_lazy_init", "mem_get_info")

# An out-of-memory error is the better diagnosis of whatever it was raised in.
RAISED_IN = ("sample-load-error", "compile-failed", "nccl-transport", "checkpoint-mismatch")


class Figures(NamedTuple):
    gpu: str
    request: Size
    total: Size
    free: Size
    allocated: Size
    unused: Size  # reserved by PyTorch, but holding no tensor
    own: Size | None  # all that this process holds
    others: tuple[tuple[str, Size], ...]  # process ids, the largest holder first
    allowed: Size | None

    @property
    def reserved(self) -> Size:
        return size_of(self.allocated.bytes + self.unused.bytes)

    @property
    def outside(self) -> Size:
        """The memory that is in use, but not by this process's PyTorch."""
        return size_of(max(0, self.total.bytes - self.free.bytes - self.reserved.bytes))

    @property
    def held_by_others(self) -> Size:
        return size_of(sum(size.bytes for _, size in self.others))

    @property
    def verdict(self) -> Literal["taken", "fragmented", "full"]:
        """Whether others hold the memory, it is fragmented, or the job's tensors fill it."""
        total, request = self.total.bytes, self.request.bytes
        foreign = self.outside.bytes - CONTEXT_BYTES
        crowded = self.held_by_others.bytes >= NAMED_SHARE * total
        fits_alone = self.allocated.bytes + request < total
        if self.allowed and self.allocated.bytes + request > self.allowed.bytes:
            return "full"
        if fits_alone and (crowded or foreign >= UNNAMED_SHARE * total):
            return "taken"
        if self.unused.bytes >= max(request, FRAGMENTED_SHARE * total):
            return "fragmented"
        return "full"


class Shortage(NamedTuple):
    """A job's out-of-memory errors. The first one with figures stands for all its ranks."""

    seen: ErrorMatch
    figures: Figures | None
    every: list[ErrorMatch]
    ranks: set[int] | None  # at fault; None if they are simply those that printed `seen`

    def claim(
        self,
        title: str,
        explanation: Iterable[str],
        fix: Iterable[str],
        confidence: Confidence = "confirmed",
    ) -> Claim:
        return claim(
            *self.seen.cites,
            *(fact for seen in self.every for fact in seen.cites),
            title=title,
            explanation=explanation,
            fix=fix,
            confidence=confidence,
            ranks=self.ranks,
            quotes=() if self.figures else self.seen.quotes,
        )


def shortage(evidence: Evidence) -> Shortage | None:
    anchors = ("mem", "alloc", "size", "disk", "exhausted")
    every = error_matches(evidence, *anchored(anchors, OUT_OF_MEMORY))
    if not every:
        return None
    ranks = _ranks_at_fault(evidence, every)
    for seen in every:
        if figures := read_figures(seen.fact.text):
            return Shortage(seen, figures, every, ranks)
    return Shortage(every[0], None, every, ranks)


def _ranks_at_fault(evidence: Evidence, every: list[ErrorMatch]) -> set[int] | None:
    ranks = ranks_of(seen.fact for seen in every)
    gpus = {int(gpu) for seen in every if (gpu := first_group(GPU_NUMBER, seen.fact.text))}
    if ranks:
        if len(gpus) > len(ranks):  # others failed too, without a label
            return set()
        return None if ranks == set(every[0].fact.origin.ranks) and len(every) == 1 else ranks
    # An unlabelled error is the rank's that all the others waited for, if the GPU's number agrees.
    waiting = ranks_of(line for line, _ in evidence.lines(NCCL_TIMEOUT))
    absent = set(range(len(waiting) + 1)) - waiting
    return absent if waiting and absent == gpus and len(absent) == 1 else None


def at_start_up(seen: ErrorMatch) -> bool:
    """Whether it was the process's first use of the GPU, before it could hold anything there."""
    frames = seen.last.frames if seen.last else ()
    return bool(frames) and frames[-1].function in FIRST_CALLS and frames[-1].within("torch/cuda/")


def read_figures(message: str) -> Figures | None:
    text = " ".join(message.split())  # consoles wrap the message
    request = size_in(text, "Tried to allocate {}")
    total = size_in(text, "total capaci?ty of {}|; {} total capacity")
    free = size_in(text, "of which {} is free|; {} free")
    allocated = size_in(text, "memory {} is allocated by PyTorch|; {} already allocated")
    if not (request and total and free and allocated):
        return None
    unused = size_in(text, "and {} is reserved by PyTorch but|; {} cached")
    if unused is None:
        reserved = size_in(text, "; {} reserved in total")
        if reserved is None:
            return None
        unused = size_of(max(0, reserved.bytes - allocated.bytes))
    listed = re.findall(rf"Process (\d{{1,10}}) has ({SIZE}) memory in use", text)
    holders = sorted(((pid, read_size(size)) for pid, size in listed), key=lambda p: -p[1].bytes)
    # Under WSL the driver does not know these figures, and prints 16 EiB.
    others = [(pid, size) for pid, size in holders if size.bytes <= total.bytes]
    own = size_in(text, "this process has {} memory")
    if own and own.bytes > total.bytes:
        own = None
    elif own is None:
        # In a container the process is listed under its id on the host, like any other.
        pool = 0.99 * (allocated.bytes + unused.bytes)  # the figures are rounded
        if itself := next((entry for entry in reversed(others) if entry[1].bytes >= pool), None):
            others.remove(itself)
            own = itself[1]
    number = first_group(GPU_NUMBER, text)
    allowed = size_in(text, r"[;.] {} allowed")
    gpu = f"GPU {number}" if number else "the GPU"
    return Figures(gpu, request, total, free, allocated, unused, own, tuple(others), allowed)


def allocator_setting(text: str) -> str:
    """Return the setting against fragmentation, spelt for the torch that wrote this message."""
    named = first_group(r"(PYTORCH_(?:CUDA_|HIP_)?ALLOC_CONF)", text)
    variable = named or "PYTORCH_CUDA_ALLOC_CONF"
    before_expandable_segments = "already allocated" in text
    value = "max_split_size_mb:128" if before_expandable_segments else "expandable_segments:True"
    return f"`{variable}={value}`"
