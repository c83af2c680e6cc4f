"""Facts from profiles, whether printed in a log or saved to a file."""

from __future__ import annotations

from typing import Literal

from torchmedic.probe.schema.base import Fact, Frame
from torchmedic.probe.schema.record import Record


class ProfileTable(Record):
    """One profile, from a printed table or a file."""

    number: int  # within its source, from 1
    # functions: cProfile. operators: torch.profiler. phases: Lightning's actions.
    of: Literal["functions", "operators", "phases"]
    seconds: float | None = None  # all that it measured; None if a paste left that out
    section: str = ""  # the one phase that it covers, if it is not of the whole run


class Hotspot(Fact):
    """One row of a profile."""

    profile: ProfileTable
    name: str  # "extract", "{built-in method nt.stat}", "aten::item", "run_training_batch"
    file: str = ""  # with forward slashes; a profile may have stripped the folders
    calls: int = 0
    self_seconds: float = 0.0
    seconds: float = 0.0  # with all that it calls
    caller: Frame | None = None  # the user's function that reaches it, where that is recorded
    text: str = ""  # the row as it was printed


class Recompiled(Fact):
    """torch.compile compiled one function again. `origin.count` says how often."""

    function: Frame | None
    reasons: tuple[str, ...] = ()  # the guards that failed, the latest first
    limit: int | None = None  # set once dynamo has hit its recompile limit
    setting: str = ""  # the limit's name in this version of torch
    text: str = ""
