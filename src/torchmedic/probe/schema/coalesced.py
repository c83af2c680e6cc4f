"""Completes the Flight Recorder's entries for calls that NCCL ran as one coalesced group."""

from __future__ import annotations

from typing import Any


def complete_members(entries: list[dict[str, Any]]) -> None:
    """torch never updates a member's entry, only the `nccl:coalesced` one that closes the group."""
    closing: dict[str, dict[str, Any]] = {}
    for entry in reversed(entries):
        name, group = entry.get("profiling_name", ""), str(entry.get("process_group"))
        if name == "nccl:coalesced":
            closing[group] = entry
        elif group in closing and name.startswith("nccl"):
            last = closing[group]
            untouched = entry.get("state") == "scheduled" and not entry.get("retired")
            if untouched and entry.get("collective_seq_id") == last.get("collective_seq_id"):
                entry.update(state=last.get("state", ""), retired=last.get("retired", False))
            else:
                del closing[group]
