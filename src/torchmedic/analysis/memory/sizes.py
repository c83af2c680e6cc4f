"""Reads amounts of memory from error messages, and keeps each with its printed form."""

from __future__ import annotations

import re
from typing import NamedTuple

from torchmedic.model.units import torch_size

GIB = 2**30
UNITS = "KMGTPE"
SIZE = r"\d{1,20}(?:\.\d{1,6})? ?(?:[KMGTPE]i?B|bytes)"


class Size(NamedTuple):
    bytes: float
    text: str  # as the log printed it, so that the user can find it there

    def __str__(self) -> str:
        return self.text


def size_in(text: str, context: str) -> Size | None:
    """Find the amount that stands where the `context` pattern has `{}`."""
    match = re.search(context.replace("{}", f"({SIZE})"), text)
    return read_size(next(filter(None, match.groups()))) if match else None


def read_size(text: str) -> Size:
    number = text.rstrip(f"{UNITS}iBbytes ")
    unit = text[len(number) :].strip()[0]
    return Size(float(number) * 1024 ** (UNITS.find(unit) + 1), text)


def size_of(amount: float) -> Size:
    return Size(amount, torch_size(amount))
