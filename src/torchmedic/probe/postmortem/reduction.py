"""Names the parameters that DDP's errors refer to by number."""

from __future__ import annotations

import re
from typing import Any

from ..core.modules import Modules
from ..core.own_code import frame_at
from ..core.session import current_session
from ..watchers.replicas.ledger import ledger
from ..watchers.replicas.replica import Replica
from . import Record
from .stack import Stack

MISSING = r"Parameter indices which did not receive grad for rank \d+:((?: \d+)+)"
TWICE = r"Parameter at index (\d+) .*has been marked as ready twice"
MAX_NAMES = 200


def examine(message: str, stack: Stack) -> Record | None:
    replica = _replica(stack)
    wrapper = replica.wrapper() if replica else None
    if replica is None or wrapper is None:
        return None
    managed = [(name, parameter()) for name, parameter in replica.managed]
    if "LightningModule" in message:
        message = _own_words(wrapper)
    numbers = re.search(MISSING, message) or re.search(TWICE, message)
    named = [
        managed[n] for n in map(int, numbers[1].split() if numbers else ()) if n < len(managed)
    ]
    current = dict(wrapper.module.named_parameters(remove_duplicate=False))
    modules = dict(wrapper.module.named_modules())
    return {
        "names": [name for name, _ in named][:MAX_NAMES],
        "managed": len(managed),
        "layers": [
            {
                "path": path,
                "kind": type(layer).__name__,
                "built": frame_at(Modules.current().built.get(layer)),
            }
            for path in _layers({name for name, _ in named}, [name for name, _ in managed])
            if (layer := modules.get(path)) is not None
        ],
        "frozen": bool(named) and all(p is not None and not p.requires_grad for _, p in named),
        "replaced": bool(named) and all(p is None or current.get(n) is not p for n, p in named),
        "wrapped": frame_at(replica.built),
        "finds_unused": bool(wrapper.find_unused_parameters),
    }


def _own_words(wrapper: Any) -> str:
    """Lightning replaces the message. This check raises it again, and talks to no other rank."""
    try:
        wrapper.reducer._check_reducer_finalized()
    except RuntimeError as error:
        return str(error)
    return ""


def _replica(stack: Stack) -> Replica | None:
    """The one being called or, in a backward pass, the only one that can be meant."""
    calls = stack.within("torch.nn.parallel.distributed", "forward", "_pre_forward")
    called: Any = calls[-1].locals.get("self") if calls else None
    if found := ledger.replicas.get(called):
        return found
    living = ledger.replicas.notes()
    active = [
        each for each in living if each.synced_in == current_session().progress.steps
    ] or living
    return active[0] if len(active) == 1 else None


def _layers(named: set[str], every: list[str]) -> list[str]:
    """The largest modules whose parameters are all among those named."""
    others = {name[:at] for name in every if name not in named for at in _dots(name)}
    found = {}
    for name in (name for name in every if name in named):
        whole = (name[:at] for at in _dots(name) if name[:at] not in others)
        found[next(whole, name.rpartition(".")[0])] = True
    return [path for path in found if path][:MAX_NAMES]


def _dots(name: str) -> list[int]:
    return [at for at, character in enumerate(name) if character == "."]
