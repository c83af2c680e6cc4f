"""The ranks never all met, so training did not start.

Every process connects to one store, at `MASTER_ADDR:MASTER_PORT` or the rendezvous endpoint, and
waits there until the stated number have come. That fails when:

- The address is wrong, does not resolve, or is blocked by a firewall, or its host started late.
- `WORLD_SIZE` or `--nnodes` counts more processes than were started, or one of them failed first.
- The script was started with `python` and not by a launcher, so `RANK` is not set.

From a machine that fails, `nc -vz HOST PORT` tests the address while the first one is waiting.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from torchmedic.analysis.claims import Claim, Effect, claim
from torchmedic.analysis.error_matches import ErrorMatch, Known, line_matches, raised_matches
from torchmedic.analysis.hangs import peer_errors
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Line
from torchmedic.rules.rule import rule

ADDRESS = r"\(?(?P<address>[^,()\s]{1,200})(?:, |:)(?P<port>\d{1,5})\)?"
SAME_ADDRESS = "Give every machine the same address and port, those of the machine with rank 0."
COUNT_THEM = (
    "Check that `WORLD_SIZE`, or `--nnodes` times `--nproc-per-node`, is the number of processes "
    "started, and that each has its own rank."
)
READ_THEIRS = "Read the logs of those that did not come: they may have failed first."
UNREACHABLE = (
    "Nothing answered there: the address is wrong or blocked, or its host never started the store."
)
TEST_IT = "Test it from this machine with `nc -vz {address} {port}` while that host is waiting."

NO_LAUNCHER = Known(
    r"(?:environment variable |^KeyError: '(?=(?:LOCAL_RANK|RANK|WORLD_SIZE)'$))(?P<name>\w+)"
    r"(?: expected, but not set|'$)",
    "`{name}` is not set, so this process cannot find the other ranks",
    ("A launcher sets it. This process seems to have been started without one.",),
    (
        "Start the script with `torchrun --standalone --nproc-per-node N`, or set `RANK`, "
        "`WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` yourself.",
    ),
)
STATED = (
    NO_LAUNCHER,
    Known(
        r"Default process group (?:has not been|is not) initialized",
        "a distributed call was made, and no process group exists",
        ("`SyncBatchNorm` and `DistributedSampler` make such calls, also in a single process.",),
        ("Launch with `torchrun` and call `init_process_group` first, or use their plain forms.",),
    ),
    Known(
        r"Timed out after (?P<seconds>\d+) seconds waiting for clients\. "
        r"(?P<came>\d+)/(?P<size>\d+) clients joined",
        "only {came} of {size} processes came to the rendezvous in {seconds} s",
        ("The store was listening, so the others never started or could not reach it.",),
        (COUNT_THEM, READ_THEIRS, SAME_ADDRESS),
    ),
    Known(
        r"store based barrier.{0,200}?world_size=(?P<size>\d+), "
        r"(?:worker_count|num_workers_joined)=(?P<came>\d+), timeout=(?P<time>[\d:]+)",
        "the start-up barrier counted {came} processes for a world size of {size}",
        (
            "It waited {time}. Too few means that some never came; too many, that another job "
            "or an earlier attempt uses the same store.",
        ),
        (COUNT_THEM, READ_THEIRS),
    ),
    Known(
        rf"client socket has timed out after (?P<time>\w+) while trying to connect to {ADDRESS}",
        "the store at {address}:{port} could not be reached in {time}",
        (UNREACHABLE,),
        (SAME_ADDRESS, TEST_IT),
    ),
    Known(
        rf"client socket has failed to connect to any network address of {ADDRESS}",
        "the store at {address}:{port} could not be reached",
        (UNREACHABLE,),
        (SAME_ADDRESS, TEST_IT),
    ),
    Known(
        r"No rendezvous handler for (?P<scheme>\w{0,12})://",
        "this torch cannot start a process group from `{scheme}://`",
        ("The `init_method` is mistyped, or this is an old Windows build, which has only files.",),
        ("Use `env://`, `tcp://host:port` or `file:///path`; on Windows, upgrade torch.",),
    ),
    Known(
        r"Error: connect\(\) timed out",
        "the store could not be reached in time",
        (UNREACHABLE,),
        (SAME_ADDRESS,),
        "likely",
    ),
    Known(
        r"more than one node have assigned same rank",
        "two processes claimed the same rank",
        ("A launcher's rank is ignored, or an earlier job still uses this address.",),
        (COUNT_THEM,),
    ),
    Known(
        r"Gloo connectFullMesh failed|Unable to find (?:address|interface) for"
        r"|unsupported gloo device",
        "gloo could not connect the ranks to each other",
        ("It uses the address that the host name resolves to, which is often a loopback one.",),
        ("Set `GLOO_SOCKET_IFNAME` on each machine to an interface that the others can reach.",),
        "likely",
    ),
)
NOT_ALL_CAME = Known(
    r"RendezvousTimeoutError",
    "not all machines came to the rendezvous in time",
    ("This launcher reached the store, and waited there for the others.",),
    ("Check `--nnodes`, and give all machines the same `--rdzv-id` and endpoint.", READ_THEIRS),
)
STORE_LOST = Known(
    r"Rendezvous(?:Connection|Closed|State)Error",
    "this launcher has no connection to the rendezvous",
    ("The launcher that hosts it has ended or was never reached. Its reason is not in this text.",),
    ("Read the log of the machine named in `--rdzv-endpoint`.", SAME_ADDRESS),
    "possible",
)
NO_ANSWER = Known(
    r"(?i)timed? ?out|Connection (?:refused|reset|closed|was likely)|Broken pipe|unreachable"
    r"|No route to host|service not known|name resolution|Host name lookup|got 0 bytes",
    "the ranks could not meet at the start of the job",
    ("The store did not answer, or not all ranks came to it.",),
    (SAME_ADDRESS, COUNT_THEM, READ_THEIRS),
    "likely",
)
LEFT_WAITING = Known(
    NO_ANSWER.pattern,
    "this machine's ranks finished, and its launcher waited in vain for the others",
    ("That is the launcher's exit barrier. The other machines were still at work, or had failed.",),
    ("Read the other machines' logs. If rank 0 was only still saving, nothing was lost.",),
    "possible",
)
UNRESOLVED = rf"The (?:IPv4 )?network addresses of {ADDRESS} cannot be retrieved"
LOOPBACK = ("localhost", "127.0.0.1", "::1")


@rule(
    "rendezvous-failed",
    anchors=(
        *("client socket has timed out", "to any network address of", "waiting for clients"),
        *("in store based barrier", "RendezvousTimeoutError", "network addresses of ("),
        "connectFullMesh failed",
    ),
    follows=(Effect.ENDS_RANK,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    table = {known.pattern: known for known in (*STATED, NOT_ALL_CAME, STORE_LOST, NO_ANSWER)}
    errors = [
        seen
        for seen in raised_matches(evidence, *table)
        if seen.match.re.pattern != NO_ANSWER.pattern or peer_errors.is_meeting(seen)
    ]
    lines = line_matches(evidence, *(known.pattern for known in (*STATED, NOT_ALL_CAME)))
    if not errors:  # without an error, an attempt that was repeated may have succeeded
        lines = [seen for seen in lines if not _is_warning(seen)]
    every = [*errors, *lines]
    if every:
        seen = min(every, key=lambda seen: list(table).index(seen.match.re.pattern))
        known = LEFT_WAITING if seen.calls("_exit_barrier") else table[seen.match.re.pattern]
        secondhand = known in (STORE_LOST, LEFT_WAITING)
        yield replace(_failed(evidence, known, seen, every), secondhand=secondhand)


def _is_warning(seen: ErrorMatch) -> bool:
    return isinstance(seen.fact, Line) and bool(re.search(r"\[W\d* |Waiting in", seen.fact.text))


def _failed(evidence: Evidence, known: Known, seen: ErrorMatch, every: list[ErrorMatch]) -> Claim:
    follows = () if known is NO_LAUNCHER else None
    known = known.filled(seen)
    unresolved = peer_errors.details(evidence, seen.fact, UNRESOLVED)
    return claim(
        *peer_errors.cited(every),
        title=known.title,
        explanation=[
            *known.explanation,
            f"The name {unresolved['address']} does not resolve here." if unresolved else "",
            "That address is this machine itself, which is right only for a job on one machine."
            if seen.match.groupdict().get("address") in LOOPBACK
            else "",
        ],
        fix=known.fix,
        confidence=known.confidence,
        ranks=(),
        quotes=seen.quotes,
        follows=follows,
    )
