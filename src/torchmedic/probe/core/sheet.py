"""TRANSITION: untyped facts."""

from typing import Any

from .fact_file import FactFile
from .session import current_session


class Sheet(FactFile[Any]):
    def __init__(self, kind: Any) -> None:
        super().__init__(kind)


def call_after(steps: int, guarded: Any) -> None:
    """TRANSITION: use `watcher.after`."""
    session = current_session()
    session.scheduler.call_at(session.progress.steps + steps, guarded)
