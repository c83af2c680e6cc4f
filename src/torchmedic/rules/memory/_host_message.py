"""Recognises the errors for a failed allocation of main memory, and reads the size asked for."""

from __future__ import annotations

from torchmedic.analysis.memory.sizes import Size, size_in, size_of
from torchmedic.analysis.message_text import first_group

ALLOCATION_FAILED = (
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|\$ Torch: not enough memory"
    r"|(?:^|_Array|Arrow)MemoryError\b|std::bad_alloc|\[Errno 12\] |Cannot allocate memory \(12\)"
    r"|Unable to allocate [\d.]{1,10} \wiB for an array"
    r"|\(-4:Insufficient memory\) Failed to allocate"
)


def bytes_asked(text: str) -> str:
    """Return the size of the request as digits, if the message gives it in bytes."""
    return first_group(r"(?:(?:tried|Failed) to allocate|unable to mmap) (\d{1,24}) bytes", text)


def request_in(text: str) -> Size | None:
    count = bytes_asked(text)
    return size_of(int(count)) if count else size_in(text, "(?:Unable|[Tt]ried) to allocate {}")
