"""Signs run.json and the sources, so that a relaunch can tell your own runs from a stranger's."""

from __future__ import annotations

import contextlib
import hmac
import os
from pathlib import Path

from torchmedic.model.run_folder import LAUNCH_FILE
from torchmedic.supervisor import folder

KEY_BYTES = 32


def sign(record: Path, name: str = LAUNCH_FILE) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # then `replay` asks first
        digest = _digest((record / name).read_bytes(), _key(create=True))
        folder.save(_signature_of(record, name), digest)


def is_own(record: Path, data: bytes, name: str = LAUNCH_FILE) -> bool:
    """Whether this user signed `data`, the content of that file that is about to be used."""
    try:
        signed = _signature_of(record, name).read_bytes()
        return hmac.compare_digest(signed, _digest(data, _key(create=False)))
    except (OSError, RuntimeError):
        return False


def private_key(purpose: bytes = b"checksums") -> bytes | None:
    """A key that nobody else has, so that nobody can test a guess against a hash made with it."""
    with contextlib.suppress(OSError, RuntimeError):
        return hmac.digest(_key(create=True), purpose, "sha256")
    return None


def _signature_of(record: Path, name: str) -> Path:
    return record / f"{name.partition('.')[0]}.signature"


def _digest(data: bytes, key: bytes) -> bytes:
    return hmac.new(key, data, "sha256").hexdigest().encode()


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "torchmedic")


def _key(create: bool) -> bytes:
    path = state_folder() / "key"
    if create and not path.exists():
        path.parent.mkdir(folder.PRIVATE_FOLDER, parents=True, exist_ok=True)
        # Threads and jobs may get here together, and a link lets only the first key stand.
        folder.write(draft := path.with_name(f"key-{os.urandom(4).hex()}"), os.urandom(KEY_BYTES))
        try:
            os.link(draft, path)
        except OSError:
            if not path.exists():  # this file system has no links
                draft.replace(path)
        draft.unlink(missing_ok=True)
    key = path.read_bytes()
    if len(key) < KEY_BYTES:
        raise OSError(f"{path} is damaged")
    return key
