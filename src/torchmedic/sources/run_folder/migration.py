"""Reads a run folder of format 1 under the names of format 2. The folder is never changed.

No old name occurs in format 2, so a file can be migrated without knowing its folder's format.
"""

from __future__ import annotations

import json
import re

from torchmedic.probe import EXIT_SNAPSHOT_FILE

# The keys in the probe's files. The first eight also name a kind of file.
RENAMED = {
    "squashes": "wrong_loss_inputs",
    "orphans": "params_not_in_optimizer",
    "cut_branches": "detached_branches",
    "live_dropouts": "dropout_in_eval",
    "paces": "rank_timings",
    "footprints": "memory_use",
    "growths": "growing_variables",
    "flaws": "bad_groups",
    "scene": "context",
    "breach": "out_of_range",
    "guilty": "bad_samples",
    "oddity": "difference",
    "retrial": "reloaded",
    "birth": "nan_origin",
    "spoiled": "reached_weights",
    "census": "breakdown",
    "looks": "stack_samples",
    "stretches": "windows",
    "adder": "adding_line",
    "taker": "taken_by",
    "struck": "met_in_training",
    "stands_in": "read_all_parts",
    "meant": "intended",
    "feedable": "can_start_with_batch",
}
_OLD_KEY = re.compile(f'"(?:{"|".join(RENAMED)})":'.encode())
EXIT_SNAPSHOT_FILES = (EXIT_SNAPSHOT_FILE, "farewell.json")


def migrated(data: bytes) -> bytes:
    """The JSON of one of the probe's files, in the current format. Empty if it is damaged."""
    if not _OLD_KEY.search(data):
        return data
    try:
        return json.dumps(json.loads(data, object_hook=_renamed, parse_int=_integer)).encode()
    except (ValueError, RecursionError):
        return b""


def _renamed(fields: dict[str, object]) -> dict[str, object]:
    return {RENAMED.get(key, key): value for key, value in fields.items()}


def _integer(digits: str) -> int | str:
    """A sample's key may be a UUID's number. Format 2 has a key past 64 bits as text."""
    return int(digits) if abs(float(digits)) < 2**63 else digits
