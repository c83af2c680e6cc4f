"""Encrypts a command that holds a secret, so that only its own user can relaunch it.

The key is in the state folder and the text in the run folder. So a run that is shared shows no
secret, and one that is deleted leaves none behind.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import os
import re
from dataclasses import replace

import msgspec

from torchmedic.model.errors import TorchmedicError
from torchmedic.model.run_folder import Launch
from torchmedic.probe.core.credentials import secrets_in
from torchmedic.supervisor import signature

TAG_BYTES = 32
_KEY_OF_THIS_PROCESS = os.urandom(signature.KEY_BYTES)  # enough for `run --replay`


def withheld(launch: Launch) -> Launch:
    whole = launch.command
    # The job waits for this, so the redaction is loaded only if it may find something.
    if not (secrets_in({}, whole) or re.search(r"[A-Za-z\d]{16}", " ".join(whole))):
        return launch
    from torchmedic.diagnosis.provenance import redacted_command

    shown = replace(launch, command=redacted_command(whole))
    if shown == launch:
        return launch
    tag = _tag(key := _key(), shown, text := msgspec.json.encode(whole))
    return replace(shown, withheld=(tag + _xor(key, tag, text)).hex())


def restored(launch: Launch) -> Launch:
    if not launch.withheld:
        return launch
    with contextlib.suppress(ValueError):
        stored, key = bytes.fromhex(launch.withheld), _key()
        text = _xor(key, tag := stored[:TAG_BYTES], stored[TAG_BYTES:])
        if hmac.compare_digest(tag, _tag(key, launch, text)):
            return replace(launch, command=msgspec.json.decode(text, type=tuple[str, ...]))
    raise TorchmedicError(
        "the command holds a secret, and its key is not in this user's state folder. Record the run"
        " again where XDG_STATE_HOME or the home folder can be written, or pass the secret in a"
        " variable"
    )


def _key() -> bytes:
    return signature.private_key(b"commands") or _KEY_OF_THIS_PROCESS


def _tag(key: bytes, shown: Launch, text: bytes) -> bytes:
    """It covers the command that is shown, so no record can show one and run another."""
    return hmac.digest(key, msgspec.json.encode(shown.command) + text, "sha256")


def _xor(key: bytes, tag: bytes, text: bytes) -> bytes:
    """The standard library has no cipher. As in SIV mode, the tag is the key stream's nonce."""
    stream = hashlib.shake_256(key + tag).digest(len(text))
    return bytes(a ^ b for a, b in zip(text, stream, strict=True))
