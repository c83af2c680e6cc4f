"""Reports the samples that kill the worker which loads them, as `check` finds by trying each."""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis import bad_samples, error_context
from torchmedic.model import wording
from torchmedic.probe.schema.base import deepest_own
from torchmedic.probe.schema.error_context import LoadFailure
from torchmedic.rules import Claim, Evidence, Raised

SIGKILL = 9


def fatal_samples(evidence: Evidence) -> Iterator[Claim]:
    deaths = [raised for raised in evidence.of(Raised) if raised.fatal and _is_worker_death(raised)]
    return bad_samples.scan_claims(evidence, ("fatal",), _scanned, (), deaths)


def _is_worker_death(raised: Raised) -> bool:
    loadings = (link.context.loading for link in raised.chain() if link.context)
    return "DataLoader worker (pid" in raised.message or any(
        loading and loading.worker_died for loading in loadings
    )


def _scanned(bad: bad_samples.BadSamples) -> bad_samples.Description:
    loading = bad.context.loading or LoadFailure(stage="sample")
    status, frame = loading.exit_status or 0, deepest_own(loading.frames)
    how = wording.signal_name(-status) if status < 0 else f"exit status {status}"
    fix = "Fix or remove these samples, or upgrade the library that crashes on them."
    if status == -SIGKILL:
        fix = "Remove these samples, or limit the memory and time that the dataset takes for one."
    return bad_samples.Description(
        f"{bad.subject('kills', 'kill')} the loader's worker ({how})",
        ["Each was tried twice, and killed both workers." * bool(bad.group.samples), bad.extent()],
        [fix, "`num_workers=0` would only move the crash into the main process."],
        [] if frame else [error_context.data_place(bad.context)],
        at=frame,
    )
