"""Whoever started the command, for the few things that cannot wait for the report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class User:
    tell: Callable[[str], None] = lambda _text: None
    ask: Callable[[str], bool] = lambda _question: False
    agrees: bool = False  # in advance, to all but running without a sandbox


@dataclass(frozen=True)
class Permissions:
    """What the user has allowed a relaunch in advance."""

    sandboxed: bool = True
    network: bool = False
