"""Two ranks use the same GPU, which NCCL does not allow.

Either more processes were started on a machine than it has visible GPUs, or the ranks never chose
their own and all use GPU 0. Start one process for each GPU, and before the first collective call
`torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))`.

NCCL names the device by its PCI bus id, not by its CUDA index. To share one GPU between ranks for
a test, use the gloo backend.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis.error_matches import line_matches, raised_matches
from torchmedic.analysis.hangs import peer_errors
from torchmedic.rules import Claim, Evidence, claim, rule

DUPLICATE = (
    r"Duplicate GPU detected ?: rank (?P<a>\d{1,7}) and rank (?P<b>\d{1,7}) both on "
    r"(?:CUDA|HIP) device (?P<bus>\w+)"
)
SAME_GPU = r"Multiple Ranks are using the same GPU"
INVALID_USAGE = r"NCCL error.{0,200}invalid usage|ncclInvalidUsage"
FIX = (
    "Start no more processes on a machine than it has GPUs in `CUDA_VISIBLE_DEVICES`.",
    'Call `torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))` before the first collective, '
    "and move the model to that device.",
)


@rule("duplicate-gpu", anchors=("Duplicate GPU detected", SAME_GPU), refines=("nccl-transport",))
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    errors = raised_matches(evidence, DUPLICATE, SAME_GPU, INVALID_USAGE)
    every = [*errors, *line_matches(evidence, DUPLICATE, SAME_GPU)]
    stated = [seen for seen in every if seen.match.re.pattern != INVALID_USAGE]
    if stated:
        words = stated[0].match.groupdict()
        pair = sorted(int(words[side]) for side in "ab") if words else []
        yield claim(
            *peer_errors.cited_facts(every),
            title=f"ranks {pair[0]} and {pair[1]} both use the GPU at bus id {words['bus']}"
            if pair
            else "two ranks use the same GPU",
            explanation=[
                "NCCL needs one GPU for each rank.",
                _likely_cause(pair[1] - pair[0]) if pair else "",
            ],
            fix=FIX,
            ranks=(),
            quotes=(),
        )
    elif errors and not any(r"Last error:" in seen.text for seen in errors):
        yield claim(
            *peer_errors.cited_facts(errors),
            title='NCCL reports "invalid usage", most often two ranks on one GPU',
            explanation=["It does not give its reason here; a run with `NCCL_DEBUG=WARN` does."],
            fix=FIX,
            confidence="possible",
            ranks=(),
            quotes=errors[0].quotes,
        )


def _likely_cause(distance: int) -> str:
    if distance == 1:
        return "Neighbouring ranks clash when none picks its own GPU, or only one is visible."
    return (
        f"Ranks {distance} apart clash when they wrap around {distance} visible GPUs, or share "
        "GPU 0."
    )
