"""The GPU driver is missing, too old, or at odds with its own libraries.

- Too old: the torch wheel was built for a newer CUDA than the driver supports. Update the driver,
  or install a torch built for the version that `nvidia-smi` shows.
- "Driver/library version mismatch", errors 803 and 804: the driver was upgraded under a running
  system, or a container brings its own copy. Reboot the node.
- Error 802: an NVSwitch machine whose fabric manager is not running.
- No driver: the machine has no GPU, or the container was started without it.

torch often only warns, and then says that CUDA is not available. The job goes on, slowly, on the
CPU, or fails later in other words. torchmedic reports the first as a warning, and ties the second
to its cause.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

from torchmedic.analysis import known_errors
from torchmedic.analysis.cuda.error_names import NO_GPU
from torchmedic.analysis.error_matches import cited_once, survived
from torchmedic.analysis.known_errors import KnownErrors, KnownMatch
from torchmedic.analysis.message_text import first_group
from torchmedic.rules import Claim, Effect, ErrorMatch, Evidence, Line, Raised, rule

ONLY_WARNED = "torch only warned, so the job probably went on without a GPU."


@rule(
    "driver-mismatch",
    anchors=("unsupported toolchain",),
    refines=("masked-cuda-error", "nccl-transport", "invalid-device-ordinal", "library-mismatch"),
    leads_to=(Effect.BREAKS_CUDA,),
    takes_known_errors=True,
)
def diagnose(evidence: Evidence, known: KnownErrors) -> Iterator[Claim]:
    errors = [raised for raised, _ in evidence.errors(f"{NO_GPU}|nvmlInit|ncclSystemError")]
    if matches := known_errors.known_exceptions(evidence, known):
        yield from map(_claim, matches, cited_once(errors))
    elif matches := known_errors.known_lines(evidence, known):
        # `nvidia-smi` in a job script can fail while CUDA itself works.
        only_nvml = matches[0].error.fact.text.startswith("Failed to initialize NVML")
        yield _claim(matches[0], errors, fatal=bool(errors) or not only_nvml)
    elif warning := next(_warnings(evidence, known, bool(errors)), None):
        yield _claim(warning, errors, fatal=bool(errors))


def _warnings(evidence: Evidence, known: KnownErrors, failed: bool) -> Iterator[KnownMatch]:
    """Find the messages that torch only warned of, or that came before a failure."""
    lines = [
        line
        for line in evidence.of(Line)
        if (failed or "CUDA initialization" in line.text) and survived(line)
    ]
    for entry, line in itertools.product(known_errors.for_lines(known), lines):
        if match := re.search(entry.regex, line.text):
            yield entry.fill(ErrorMatch(line, match))


def _claim(match: KnownMatch, consequences: Sequence[Raised], fatal: bool = True) -> Claim:
    if match.entry.tag == "too-old":
        match = _with_driver_version(match)
    if not fatal and "CUDA initialization" in match.error.fact.text:
        match = match._replace(explanation=(*match.explanation, ONLY_WARNED))
    return match.claim(*consequences).amended(severity="error" if fatal else "warning")


def _with_driver_version(match: KnownMatch) -> KnownMatch:
    if not (number := first_group(r"found version (\d{4,5})\b", match.error.text)):
        return match
    cuda = f"CUDA {int(number) // 1000}.{int(number) % 1000 // 10}"
    supports = f"The driver supports up to {cuda} (version {number}), and the build needs more."
    return match._replace(
        explanation=(f"This is not your code. {supports}",),
        fix=(f"Update the driver, or install a torch built for {cuda} or older.",),
    )
