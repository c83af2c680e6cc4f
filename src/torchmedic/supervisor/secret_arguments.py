"""Encrypts a command that holds a secret, so that only its own user can relaunch it.

The key is in the state folder and the text in the run folder. So a run that is shared shows no
secret, and one that is deleted leaves none behind.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import re
from dataclasses import replace

import msgspec

from torchmedic.model.errors import TorchmedicError
from torchmedic.model.run_folder import Launch
from torchmedic.probe.core.credentials import secrets_in
from torchmedic.supervisor import signature

TAG_BYTES = 32


def withheld(launch: Launch) -> Launch:
    """With its command redacted, unless there is no key for the whole one."""
    whole = launch.command
    # The job waits for this, so the redaction is loaded only if it may find something.
    if not (secrets_in({}, whole) or re.search(r"[A-Za-z\d]{16}", " ".join(whole))):
        return launch
    from torchmedic.diagnosis.provenance import redacted_command

    shown = replace(launch, command=redacted_command(whole))
    if shown == launch or not (key := signature.private_key(b"commands")):
        return launch
    tag = _tag(key, shown, text := msgspec.json.encode(whole))
    return replace(shown, withheld=(tag + _xor(key, tag, text)).hex())


def restored(launch: Launch) -> Launch:
    if not launch.withheld:
        return launch
    with contextlib.suppress(ValueError):
        stored, key = bytes.fromhex(launch.withheld), signature.private_key(b"commands") or b""
        text = _xor(key, tag := stored[:TAG_BYTES], stored[TAG_BYTES:])
        if key and hmac.compare_digest(tag, _tag(key, launch, text)):
            return replace(launch, command=msgspec.json.decode(text, type=tuple[str, ...]))
    raise TorchmedicError(
        "the command holds a secret, which only the installation that recorded it can read. Record"
        " the run again here, or pass the secret in a variable"
    )


def _tag(key: bytes, shown: Launch, text: bytes) -> bytes:
    """It covers the command that is shown, so no record can show one and run another."""
    return hmac.digest(key, msgspec.json.encode(shown.command) + text, "sha256")


def _xor(key: bytes, tag: bytes, text: bytes) -> bytes:
    """The standard library has no cipher. As in SIV mode, the tag is the key stream's nonce."""
    stream = hashlib.shake_256(key + tag).digest(len(text))
    return bytes(a ^ b for a, b in zip(text, stream, strict=True))
