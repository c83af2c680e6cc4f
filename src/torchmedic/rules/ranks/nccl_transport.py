"""NCCL could not move data between the GPUs: a fault of the network or of its set-up.

This is rarely the training code. NCCL's own reason is the line after "Last error:", or a line
with "NCCL WARN" when `NCCL_DEBUG=WARN` is set.

- InfiniBand or RoCE error 12 means that a peer stopped answering. If that peer did not crash
  first, report both machines: the scheduler will hand them out again.
- A failed connect usually means that NCCL chose an interface which the others cannot reach, such
  as `docker0`. Set `NCCL_SOCKET_IFNAME`.
- A failed `ibv_reg_mr` or `ibv_create_cq` means that too little memory may be locked.

`NCCL_IB_DISABLE=1` and `NCCL_P2P_DISABLE=1` are good tests and poor fixes: they fall back to a
much slower path.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis import signals
from torchmedic.analysis.claims import Claim, Effect, claim
from torchmedic.analysis.error_matches import ErrorMatch, Known, error_matches
from torchmedic.analysis.hangs import peer_errors
from torchmedic.analysis.message_text import found
from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Quote
from torchmedic.rules.rule import rule

NOT_YOURS = "This is probably not your code."
NO_ANSWER = f"{NOT_YOURS} A link, a switch or the peer stopped answering, or RoCE is misconfigured."
INTERFACE = (
    "Set `NCCL_SOCKET_IFNAME` to an interface that all machines share (`ip addr`), and open the "
    "firewall between them: NCCL uses random ports."
)
REPORT = (
    "Read the peer's log first, since a crashed peer looks the same. If it shows nothing, "
    "report both machines to the cluster's staff and rerun without them."
)
ONLY_A_TEST = "`NCCL_IB_DISABLE=1` is a test, not a fix: it falls back to much slower sockets."
# These end a job even where no exception is shown.
FATAL = (
    Known(
        r"Got completion from peer (?P<peer>[\w.:%-]{1,80})(?:<\d+>)? with (?:error |status=)"
        r"(?:\w+\()?(?P<code>\d+)",
        "an InfiniBand or RoCE transfer to {peer} failed with error {code}",
        (NO_ANSWER,),
        (REPORT, ONLY_A_TEST),
    ),
    Known(
        r"Got completion with error (?P<code>\d+)",
        "an InfiniBand or RoCE transfer failed with error {code}",
        (NO_ANSWER,),
        (REPORT, ONLY_A_TEST),
    ),
    Known(
        r"(?:[Cc]onnect to|connect(?:ion)? to) (?P<peer>[\w.:%-]{1,80})<\d+> "
        r"(?:failed ?: |returned )(?P<why>[A-Z][A-Za-z ]{3,40}[a-z])(?!.*retrying)",
        "NCCL could not connect to {peer}: {why}",
        ("It may have chosen an interface that this machine cannot reach, or the peer had ended.",),
        (INTERFACE,),
        "likely",
    ),
    Known(
        r"no socket interface found|no NCCL_SOCKET_IFNAME interface found|found no interface",
        "NCCL found no network interface to use",
        ("`NCCL_SOCKET_IFNAME` names none that exists here, or the machine has none that is up.",),
        (INTERFACE,),
    ),
)
# NCCL also prints these and goes on, so they count only beside an exception.
DETAILS = (
    Known(
        r"Call to (?P<call>ibv_(?:reg_\w+|create_\w+)) failed",
        "NCCL's call to `{call}` failed, so it cannot use InfiniBand",
        (f"{NOT_YOURS} Usually the job may lock too little memory.",),
        ("Set `ulimit -l unlimited`; in Docker, `--ulimit memlock=-1`.", ONLY_A_TEST),
        "likely",
    ),
    Known(
        r"Call to (?P<call>ibv_\w+) failed|NET/OFI .{0,100}(?:completed with error|failed)",
        "NCCL could not use the fast network between the machines",
        (f"{NOT_YOURS} An adapter is down, or the machines' adapters cannot reach each other.",),
        ("Check `ibstat` or `fi_info`, and name working adapters in `NCCL_IB_HCA`.", ONLY_A_TEST),
        "likely",
    ),
    Known(
        r"peer access is not supported|failed to open CUDA IPC handle|peer mapping resources",
        "NCCL could not open a direct link between two GPUs",
        (f"{NOT_YOURS} The GPUs, the driver or the container do not allow peer access.",),
        (
            "Check `nvidia-smi topo -p2p r`. If these GPUs have no peer access, set "
            "`NCCL_P2P_DISABLE=1`.",
        ),
        "likely",
    ),
    Known(
        r"Proxy Call to rank (?P<peer>\d{1,7}) failed \((?:Connect|Setup)\)",
        "NCCL could not set up a connection for rank {peer}",
        ("A wrong interface, a firewall, a small /dev/shm and a peer that ended all do this.",),
        ('Read the first "NCCL WARN" of each machine, with `NCCL_DEBUG=INFO`.', INTERFACE),
        "possible",
    ),
)
UNEXPLAINED = Known(
    r"ncclSystemError|ncclInternalError|NCCL [Ee]rror.{0,200}(?:unhandled system|internal) error"
    r"|unhandled cuda error|ncclUnhandledCudaError",
    "NCCL failed in a call to the system or to CUDA",
    (
        "The usual causes are a wrong network interface, a small /dev/shm, a full GPU, a driver "
        "that is too old for this NCCL, and a peer that ended.",
    ),
    ('Rerun with `NCCL_DEBUG=INFO`, and read that log: the first "NCCL WARN" is the reason.',),
    "possible",
)
ANY_FAILURE = r"NCCL [Ee]rror|nccl\w+Error|NCCL communicator was aborted|WARN Proxy Call to"
ELSEWHERE = r"/dev/shm|shared memory|closed by remote peer|Call to (?:recv|send) |Duplicate GPU"
MEANINGS = {"12": "retries ran out", "5": "it was flushed after an earlier error"}


@rule(
    "nccl-transport",
    anchors=(
        *("Got completion ", "> failed : ", "exceeded error retry count", "interface found"),
        *("Call to ibv_", "NCCL WARN NET/OFI", "peer access is not", "CUDA IPC handle"),
        *("ncclSystemError", "ncclInternalError", "ncclUnhandledCudaError", "WARN Proxy Call to"),
    ),
    refines=("native-crash", "collective-timeout"),
    follows=(Effect.ENDS_RANK,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    errors = error_matches(evidence, ANY_FAILURE)
    for known in (*FATAL, *(DETAILS if errors else ())):
        every = error_matches(evidence, known.pattern)
        if every := [seen for seen in every if seen.last or "NCCL INFO" not in seen.text]:
            yield _failed(evidence, known, every[0], [*every, *errors])
            return
    vague = [
        seen
        for seen in errors
        if re.search(UNEXPLAINED.pattern, seen.text) and not re.search(ELSEWHERE, seen.text)
    ]
    if vague:
        yield _failed(evidence, UNEXPLAINED, vague[0], vague)


def _failed(evidence: Evidence, known: Known, seen: ErrorMatch, every: list[ErrorMatch]) -> Claim:
    meaning = MEANINGS.get(seen.match.groupdict("").get("code", ""))
    last_error = found(r"Last error:\s*(\S.*)", seen.text) if known is UNEXPLAINED else ""
    known, origin = known.filled(seen), seen.fact.origin
    return claim(
        *peer_errors.cited(every),
        *signals.exits_by(evidence, "SIGABRT"),
        title=known.title + (f": {meaning}" if meaning else ""),
        explanation=[
            f"Its last error was: {wording.shortened(last_error, 150)}" if last_error else "",
            *known.explanation,
            f"It was seen from {origin.host}." if origin.host else "",
        ],
        fix=known.fix,
        confidence=known.confidence,
        label="it surfaced here",
        ranks=(),
        quotes=[Quote(text=seen.match[0], source=origin.source, line=origin.line)],
    )
