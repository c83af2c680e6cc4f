"""Formats a diagnosis as report.json."""

from __future__ import annotations

import json

import msgspec

from torchmedic.model.findings import Diagnosis
from torchmedic.reports.redaction import redacted


def as_json(diagnosis: Diagnosis) -> str:
    # ASCII only, so that no control character from a log can act on a terminal that shows it.
    return json.dumps(msgspec.to_builtins(redacted(diagnosis)), indent=2) + "\n"
