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

import re
from collections.abc import Iterator, Sequence

from torchmedic.analysis.claims import Claim, Effect, claim
from torchmedic.analysis.cuda.error_names import NO_GPU
from torchmedic.analysis.error_matches import (
    ErrorMatch,
    cited_once,
    error_matches,
    raised_matches,
    survived,
)
from torchmedic.analysis.message_text import found
from torchmedic.model.evidence import Evidence
from torchmedic.probe.schema.errors import Raised
from torchmedic.rules.rule import rule

TOO_OLD = (
    r"NVIDIA driver on your system is too old|driver version is insufficient for CUDA runtime"
    r"|PTX was compiled with an unsupported toolchain|API call is not supported in the installed"
    r"|Triton Error \[CUDA\]: device kernel image is invalid"
)
MIXED = (
    r"Driver/library version mismatch|unsupported display driver / cuda driver combination"
    r"|forward compatibility was attempted on non supported HW|RM has detected an NVML/RM version"
)
NO_FABRIC = r"(?:802\)? ?:|CUDA error:) system not yet initialized"
WEDGED = r"CUDA unknown error - this may be due to|CUDA driver initialization failed"
ABSENT = r"Found no NVIDIA driver|CUDA driver is a stub library|libcuda\.so\.1: cannot open shared"


@rule(
    "driver-mismatch",
    anchors=(
        *("your system is too old", "driver version is insufficient", "unsupported toolchain"),
        *("Driver/library version mismatch", "unsupported display driver", "NVML/RM version"),
        *("forward compatibility was attempted", "system not yet initialized"),
        *("CUDA unknown error", "CUDA driver initialization failed"),
    ),
    refines=("masked-cuda-error", "nccl-transport", "invalid-device-ordinal", "library-mismatch"),
    leads_to=(Effect.BREAKS_CUDA,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    broken = (TOO_OLD, MIXED, NO_FABRIC, WEDGED)
    echoes = [raised for raised, _ in evidence.errors(f"{NO_GPU}|nvmlInit|ncclSystemError")]
    # A machine without a driver is no fault until the job asks for a GPU.
    if every := raised_matches(evidence, *broken, ABSENT):
        yield from map(_claim, every, cited_once(echoes))
    elif every := error_matches(evidence, *broken):
        # `nvidia-smi` in a job script can fail while CUDA itself works.
        only_nvml = every[0].fact.text.startswith("Failed to initialize NVML") and not echoes
        yield _claim(every[0], echoes, fatal=not only_nvml)
    else:
        for pattern in broken:
            for line, match in evidence.lines(pattern):
                if survived(line) and (echoes or "CUDA initialization" in line.text):
                    yield _claim(ErrorMatch(line, match), echoes, fatal=bool(echoes))
                    return


def _claim(seen: ErrorMatch, echoes: Sequence[Raised], fatal: bool = True) -> Claim:
    title, explanation, fix = _wording(seen)
    inferred = seen.match.re.pattern == WEDGED or re.search("Triton|PTX|API call", seen.match[0])
    on_cpu = not fatal and "CUDA initialization" in seen.fact.text
    return claim(
        *seen.cites,
        *echoes,
        title=title,
        explanation=[
            f"This is not your code. {explanation}",
            "torch only warned, so the job probably went on without a GPU." if on_cpu else "",
        ],
        fix=[fix],
        severity="error" if fatal else "warning",
        confidence="likely" if inferred else "confirmed",
        quotes=seen.quotes,
    )


def _wording(seen: ErrorMatch) -> tuple[str, str, str]:
    host = seen.fact.origin.host or "the job's machine"
    kind = seen.match.re.pattern
    if kind == TOO_OLD:
        number = found(r"found version (\d{4,5})\b", seen.text)
        cuda = f"CUDA {int(number) // 1000}.{int(number) % 1000 // 10}" if number else ""
        return (
            f"the NVIDIA driver on {host} is too old for this build of torch",
            f"The driver supports up to {cuda} (version {number}), and the build needs more."
            if number
            else "torch or an extension was built for a newer CUDA than the driver supports.",
            "Update the driver, or install a torch built for "
            f"{cuda or 'the CUDA version that `nvidia-smi` shows'} or older.",
        )
    if kind == MIXED:
        return (
            f"the NVIDIA kernel driver on {host} and its libraries are of different versions",
            "Usually the driver was upgraded without a reboot, or a container brings its own copy.",
            f"Reboot {host}, or report it and run elsewhere. In a container, take CUDA's `compat` "
            "folder off `LD_LIBRARY_PATH`. Reinstalling torch does not help.",
        )
    if kind == NO_FABRIC:
        return (
            f"the GPUs of {host} are not ready (CUDA error 802)",
            "On NVSwitch machines the fabric manager must run, in the driver's own version.",
            "Check `systemctl status nvidia-fabricmanager`, or report the node and run elsewhere.",
        )
    if kind == WEDGED:
        return (
            f"the NVIDIA driver on {host} failed to start CUDA",
            "This is common after a suspend, a driver update or a GPU fault.",
            "Check `nvidia-smi`, then reload the `nvidia_uvm` module or reboot.",
        )
    stub = re.search("stub library", seen.text)
    return (
        f"the job asked for a GPU, and found no NVIDIA driver on {host}",
        "It loaded the toolkit's stub of the driver."
        if stub
        else "The machine has no GPU or no driver, or the container was started without them.",
        "Take the `stubs` folder off `LD_LIBRARY_PATH`."
        if stub
        else "Check `nvidia-smi` where the job runs. Docker needs `--gpus all`, Apptainer `--nv`.",
    )
