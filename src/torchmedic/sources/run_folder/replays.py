"""What a replay adds to the facts of the run that it reproduced."""

from __future__ import annotations

from pathlib import Path

from msgspec.structs import replace

from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Fact
from torchmedic.model.numerics import Capsule, NonFinite, Trace
from torchmedic.model.raised import Raised
from torchmedic.model.record import REPLAY_PREFIX, REPRODUCED_FILE, numbered


def latest_reproduction(record: Path) -> Path | None:
    found = (path for _, path in reversed(numbered(record, REPLAY_PREFIX)))
    return next((each for each in found if (each / REPRODUCED_FILE).is_file()), None)


def replayed_facts(replay: Evidence, first: list[Fact]) -> list[Fact]:
    """What the replay found, at the first run's step."""
    errors = [raised for raised in replay.of(Raised) if raised.fatal and raised.origin.live]
    if any(isinstance(fact, NonFinite) for fact in first):
        errors = []  # such as a peer's, when the traced rank left
    fed = any(trace.fed for trace in replay.of(Trace))
    step = next((fact.origin.step for fact in first if not isinstance(fact, Capsule)), None)
    facts: list[Fact] = [*errors, *replay.of(Trace)]
    return [replace(f, origin=replace(f.origin, step=step)) for f in facts] if fed else facts
