"""What holds a job's memory."""

from __future__ import annotations

from typing import Literal

from .base import Fact, Frame
from .record import Record

HOST = "cpu"
# chain: a tensor whose graph holds its own earlier values. tensor: one that is made longer.
GrowthForm = Literal["container", "hooks", "chain", "tensor"]


class GrowingVariable(Fact, file="growing_variables"):
    """A variable that held more at each scan. Its step is that of the last rise."""

    name: str  # the shortest path to it: "trainer.callbacks[0].outputs"
    function: str = ""  # whose variable that path starts from; empty for a global
    owner: str = ""  # the class that it is an attribute of
    form: GrowthForm = "container"
    device: str = HOST  # where most of it is
    bytes: int = 0
    items: int = 0  # a chain's are steps, and a tensor's are bytes
    steps: int = 1  # over which it was seen to grow
    rises: int = 0  # the scans at which it had grown
    step_bytes: float = 0.0
    step_items: float = 0.0
    step_nodes: float = 0.0  # of autograd graphs
    step_saved_bytes: float = 0.0  # what those nodes keep for a backward pass
    step_seconds: float = 0.0
    recent_share: float = 1.0  # its latest rate, as a share of its mean rate
    epochs: Literal["one", "more", "unknown"] = "unknown"  # those in which it grew
    released: bool = False  # the job let go of it later
    capped: bool = False  # a deque with a `maxlen`
    keyed: bool = False  # a dict or a set
    final: bool = False  # the process has ended
    adding_line: Frame | None = None  # the line that adds to it
    written: str = ""  # how that line spells it: "self.outputs"
    sums: bool = False  # that line is arithmetic, and no call of a model
    via: Frame | None = None  # the call that leads there, or that is handed the variable
    retains: Frame | None = None  # a backward pass with `retain_graph=True`
    bound: Literal["", "cap", "reset"] = ""  # the source has code that limits or empties it


class Variable(Record):
    name: str
    function: str = ""
    bytes: int = 0
    items: int = 0  # if it is a container
    graphs: bool = False  # most of it is what autograd keeps for a backward pass


class MemoryBreakdown(Record):
    step: int = 0
    at_failure: bool = False  # taken at an out-of-memory error
    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    variables: tuple[Variable, ...] = ()  # the largest first


class MemoryLimit(Record):
    free: int
    limit: int
    kind: str  # "ram", "cgroup", "address-space" or "device"
    sharers: int = 1  # the ranks that draw on it


class MemoryUse(Fact, file="memory_use"):
    """One process's memory on one device, when it was last read."""

    device: str = HOST
    used: int = 0  # 0 if it cannot be read
    history: tuple[tuple[int, int], ...] = ()  # steps, and the bytes in use at each
    room: MemoryLimit | None = None
    workers: tuple[int, ...] = ()  # each loader worker's, with what it shares with its parent
    breakdown: MemoryBreakdown | None = None
