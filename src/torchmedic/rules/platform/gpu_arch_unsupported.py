"""The installed build has no kernels for this GPU.

A torch wheel, and each extension, is compiled for a list of GPU architectures. A card that is
newer or older than all of them fails on its first kernel with "no kernel image is available", or
on ROCm with "invalid device function". Some features have their own floor: FlashAttention 2 and
bfloat16 need compute capability 8.0.

Compare `torch.cuda.get_device_capability()` with `torch.cuda.get_arch_list()`. If the card is not
covered, install a torch built for it. If it is, an extension is at fault: rebuild that with
`TORCH_CUDA_ARCH_LIST` set. Installing another system CUDA toolkit changes nothing, since wheels
bring their own.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis.cuda.error_names import NO_KERNEL
from torchmedic.analysis.cuda.late_errors import LATE_ERROR
from torchmedic.analysis.error_matches import (
    all_lines,
    anchored,
    ended_well,
    quoted,
    raised_matches,
)
from torchmedic.analysis.message_text import first_group
from torchmedic.rules import Claim, Effect, ErrorMatch, Evidence, claim, error_matches, rule

INCOMPATIBLE = r"(?P<gpu>[\w -]{1,60}) with CUDA capability sm_(?P<sm>\d{2,3}) is not compatible"
# This one is also printed for cards that work, so it only adds figures to a failure.
CAPABILITY_WARNING = (
    r"Found GPU\d{1,3} (?P<gpu>[\w -]{1,60}) which is of \w{4,7} capability (?:\(CC\) )?"
    r"(?P<sm>\d{1,2}\.\d)"
)
SUPPORTED = r"install supports CUDA capabilities((?: (?:sm|compute)_\d{2,3}[a-z]?){1,30})"
NO_ROCBLAS_KERNEL = r"rocBLAS error: Cannot read .{0,300}TensileLibrary"
NOT_THE_TOOLKIT = "Another system CUDA toolkit changes nothing: wheels bring their own."
ANCHORS = ("kernel", "device function", "NoBinaryForGpu", "ARCH_MISMATCH", "rocBLAS")


@rule(
    "gpu-arch-unsupported",
    anchors=(
        *("no kernel image", "invalid device function", "hipErrorNoBinaryForGpu", "rocBLAS error"),
        *("with CUDA capability sm_", "supports CUDA capabilities", "which is of c"),
    ),
    refines=("masked-cuda-error", "nccl-transport", "compile-failed"),
    leads_to=(Effect.BREAKS_CUDA,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    warned = next(evidence.lines(INCOMPATIBLE), None)
    failures = error_matches(evidence, *anchored(ANCHORS, NO_KERNEL, NO_ROCBLAS_KERNEL))
    if warned and not failures:
        late_errors = raised_matches(evidence, LATE_ERROR)
        failures = [each for each in late_errors if "out of memory" not in each.text]
    card = warned or next(evidence.lines(CAPABILITY_WARNING), None)
    for_card = _for_known_card(evidence, card[1]) if card and failures else None
    for error in failures:
        on_amd = re.search(r"\bHIP\b|hipError|rocBLAS", error.text)
        yield _on_amd(error) if on_amd else _on_nvidia(error, for_card)
    if warned and not failures and not ended_well(evidence):
        title, explanation, fix = _for_known_card(evidence, warned[1])
        yield claim(
            warned[0],
            title=title,
            explanation=[explanation, "No kernel has failed in this text, but the first one may."],
            fix=fix,
            severity="warning",
            confidence="likely",
        )


def _on_nvidia(error: ErrorMatch, for_card: tuple[str, str, list[str]] | None) -> Claim:
    if for_card:
        title, explanation, fix = for_card
    else:
        title = "torch or one of its extensions has no kernels for this GPU"
        explanation = "It was compiled for other GPU architectures."
        fix = [
            "Compare `torch.cuda.get_device_capability()` with `torch.cuda.get_arch_list()`, and "
            f"install a torch that covers the card. {NOT_THE_TOOLKIT}",
            "If it is covered, rebuild the extension with `TORCH_CUDA_ARCH_LIST` set.",
        ]
    return error.claim(
        title=title,
        explanation=[f"This is not your code. {explanation}".strip()],
        fix=fix,
        confidence="confirmed" if re.search("(?i)no ?kernel|ARCH_", error.match[0]) else "likely",
        quotes=quoted(error.fact),
    )


def _for_known_card(evidence: Evidence, card: re.Match[str]) -> tuple[str, str, list[str]]:
    needed = int(card["sm"].replace(".", ""))
    text = "\n".join(line.text for line in all_lines(evidence, SUPPORTED))
    listing = first_group(SUPPORTED, text)
    built = sorted(map(int, re.findall(r"\d+", listing)))
    if built and needed > built[-1]:
        advice = "Install a newer torch, built for a newer CUDA."
    elif built and needed < built[0]:
        advice = "Install a torch built for an older CUDA, or use a newer GPU."
    else:
        advice = f"Install a torch whose `torch.cuda.get_arch_list()` covers sm_{needed}."
    return (
        f"this torch has no kernels for the {card['gpu'].strip()} (sm_{needed})",
        f"It was built for sm_{built[0]} to sm_{built[-1]}." if built else "",
        [f"{advice} {NOT_THE_TOOLKIT}"],
    )


def _on_amd(error: ErrorMatch) -> Claim:
    target = first_group(r"\b(gfx[0-9a-f]{3,4})\b", error.text)
    return error.claim(
        title=f"this ROCm build has no kernels for this GPU{f' ({target})' if target else ''}",
        explanation=["This is not your code. It was compiled for other `gfx` targets."],
        fix=[
            "Compare `rocminfo | grep gfx` with `torch.cuda.get_arch_list()`, and install a build "
            "that covers the card.",
            "A close relative often works through `HSA_OVERRIDE_GFX_VERSION` (10.3.0 for RX 6000, "
            "11.0.0 for RX 7000). Hide an integrated GPU with `HIP_VISIBLE_DEVICES`.",
        ],
    )
