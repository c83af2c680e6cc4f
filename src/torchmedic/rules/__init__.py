"""Turns facts into findings. A group's folder holds its rules, their helpers and errors.toml.

The names exported here are all that a plug-in needs; docs/extending.md describes them.
"""

from torchmedic.analysis.claims import Claim, Effect, claim, place
from torchmedic.analysis.error_matches import ErrorMatch, error_matches
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit, Line
from torchmedic.probe.schema.errors import Raised
from torchmedic.rules.declaration import rule

__all__ = [
    "Claim",
    "Effect",
    "ErrorMatch",
    "Evidence",
    "Exit",
    "Line",
    "Raised",
    "claim",
    "error_matches",
    "place",
    "rule",
]
