"""Keeps track of the job's GradScalers."""

from __future__ import annotations

from torch import Tensor

from ...core.session import SessionState
from ...core.side_table import SideTable


class GradScalers(SessionState):
    def __init__(self) -> None:
        self._built: SideTable[None] = SideTable()

    def note_built(self, scaler: object) -> None:
        self._built.put(scaler, None)

    def scale(self) -> Tensor | None:
        """The factor of the first scaler that has scaled a loss. It may be on a device."""
        scales = (vars(scaler).get("_scale") for scaler in self._built.subjects())
        return next((scale for scale in scales if scale is not None), None)


def is_scaling() -> bool:
    return GradScalers.current().scale() is not None
