"""Names the layers of a finding in a sentence."""

from __future__ import annotations

from collections.abc import Sequence

from torchmedic.analysis import error_context
from torchmedic.model import wording
from torchmedic.probe.schema.base import Layer


def names(layers: Sequence[Layer], otherwise: str = "some parameters") -> str:
    return wording.listed(dict.fromkeys(map(error_context.name_of, layers)), 3) or otherwise


def agreeing(layers: Sequence[Layer], one: str, several: str) -> str:
    """Return the word, singular or plural, that agrees with `names(layers)`."""
    return one if len(set(map(error_context.name_of, layers))) == 1 else several


def path_of(layers: Sequence[Layer]) -> str | None:
    return layers[0].path if layers else None
