"""Denies this process and its children every write outside the given folders."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence

from .kernel import call

_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_REFER, _TRUNCATE = 1 << 13, 1 << 14
_RIGHTS_SINCE_ABI = {1: _WRITE_FILE | _REMOVE_AND_MAKE, 2: _REFER, 3: _TRUNCATE}
_ASK_VERSION = 1
_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38


def abi() -> int:
    """Returns the kernel's Landlock version, or 0 if it has none."""
    try:
        return call("landlock_create_ruleset", None, 0, _ASK_VERSION)
    except OSError:
        return 0


def confine(scratch: str, writable: Sequence[str], command: Sequence[str]) -> None:
    version = abi()
    if not version:
        raise OSError("this kernel has no Landlock")
    rights = sum(added for since, added in _RIGHTS_SINCE_ABI.items() if since <= version)
    handled = struct.pack("=Q", rights)
    ruleset = call("landlock_create_ruleset", handled, len(handled), 0)
    for folder in (*writable, "/proc"):  # CUDA names its threads by writing to /proc
        descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        rule = struct.pack("=Qi", rights, descriptor)
        call("landlock_add_rule", ruleset, _PATH_BENEATH, rule, 0)
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("landlock_restrict_self", ruleset, 0)
