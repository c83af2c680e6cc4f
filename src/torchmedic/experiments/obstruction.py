"""Tells the failures that the sandbox caused from the job's own, so that no rule explains them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from torchmedic.experiments.sandbox import SHARE, Sandbox, trackers
from torchmedic.experiments.sandbox.guard.calls import Target
from torchmedic.model import wording
from torchmedic.model.errors import TorchmedicError
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit, Line
from torchmedic.probe.schema.errors import Raised
from torchmedic.probe.schema.numerics import NonFinite, ReplayTrace
from torchmedic.probe.schema.preflight import ScannedLoader

MAX_NAMED = 3
ANCHORS = ("Permission denied", "Read-only file system")
# Not "connection reset by peer", which is how a rank takes the death of another.
_NO_CONNECTION = (
    r"(?i)connection refused|unreachable|ConnectError|\bConnectionError|EndpointConnectionError"
    r"|(?:not|n't|unable to|failed to) connect|connection (?:to .{1,200})?failed|UNAVAILABLE:"
)
_HUB_OFFLINE = (
    r"OfflineModeIsEnabled|LocalEntryNotFoundError|HF_HUB_OFFLINE|(?i:offline mode is enabled)"
    r"|outgoing traffic has been disabled|couldn't connect to '"
)
_NO_WRITE = r"Read-only file system|Value too large for defined data type"
_NO_WRITE_UNDER_LANDLOCK = r"Permission denied|unable to open database file|readonly database"


class BlockedBySandbox(TorchmedicError):
    """The sandbox made the relaunch fail."""


def denial(targets: Sequence[Target]) -> str:
    """Says what the job was denied, and how to allow it."""
    names = [target.name for target in targets[:MAX_NAMED]]
    names += [f"{len(targets) - MAX_NAMED:,} more"] * (len(targets) > MAX_NAMED)
    if any(target.is_server for target in targets):
        how = "Pass --network to let the job use the network; what it changes there is real"
    else:
        how = f"Name its folder in {SHARE}, or pass --no-sandbox; what the job changes is then real"
    return f"the sandbox kept the job from reaching {wording.listed(names)}. {how}"


def could_not_go_on(targets: Sequence[Target]) -> str:
    return f"the job could not go on, as {denial(targets)}"


def cause(evidence: Evidence, sandbox: Sandbox, denied: Sequence[Target], directory: str) -> str:
    """Says how the sandbox caused this launch's failure, or returns "" if it did not."""
    errors = _errors(evidence)
    text = "\n".join(error.text for error in errors)
    if denied and (re.search(_NO_CONNECTION, text) or any(each.name in text for each in denied)):
        return could_not_go_on(denied)
    if not (sandbox.network or trackers.hub_is_offline()) and re.search(_HUB_OFFLINE, text):
        return (
            "the job needs the network: it asked the Hugging Face hub for something that is not in"
            " the cache, and a relaunch is kept offline. Pass --network to allow the download"
        )
    if denied and not _got_to_train(evidence, errors):
        return f"the job never got to train, perhaps because {denial(denied)}"
    messages = [error.text for error in errors if not error.calls("_execute_child")]
    if not (errors or evidence.steps) and any(end.status in (1, 2) for end in evidence.of(Exit)):
        messages = [line.text for line in evidence.of(Line)]  # a launch script's own commands
    for message in messages:
        if _is_a_denied_write(message, sandbox, directory):
            return (
                f"the job could not go on, as the {sandbox.kind} sandbox can only deny one of its"
                f" writes ({wording.shortened(message, 200)}). Name a folder that it may really"
                f" change in {SHARE}, or pass --no-sandbox"
            )
    return ""


def _errors(evidence: Evidence) -> list[Raised]:
    """Returns the errors that ended the job, and those that `check` met in its scan."""
    groups = (bad for scanned in evidence.of(ScannedLoader) for bad in scanned.bad_groups)
    scanned = (link for bad in groups if bad.error for link in bad.error.chain())
    return [*evidence.failures(), *scanned]


def _got_to_train(evidence: Evidence, errors: Sequence[Raised]) -> bool:
    if evidence.steps or any(isinstance(fact, ReplayTrace | NonFinite) for fact in evidence.facts):
        return True
    return any(error.passes("/torch/nn/", "/torch/autograd/") for error in errors)


def _is_a_denied_write(message: str, sandbox: Sandbox, directory: str) -> bool:
    """Whether the message reports a failed write that would succeed outside the sandbox."""
    patterns = {"overlay": _NO_WRITE, "landlock": f"{_NO_WRITE}|{_NO_WRITE_UNDER_LANDLOCK}"}
    if sandbox.kind == "none" or not re.search(patterns[sandbox.kind], message):
        return False
    named = re.search(r"'([^'\0]{1,4000})'", message)
    path = Path(directory, named[1] if named else "")
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    return os.access(nearest, os.R_OK | os.W_OK)
